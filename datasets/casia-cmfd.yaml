title: CASIA-CMFD
credit: "Images: Dong, Wang and Tan, 2013. Masks: Wu, Abd-Almageed and Natarajan, 2018."
terms: For research use; not to be redistributed.
download: https://github.com/isi-vista/BusterNet
forgeries:
  count: 1313
  images_from: casia2
  images: 'Tp_[DS]_[^/]+_(?P<name>\d{5})'
  masks: 'GT_Mask/Tp_[DS]_[a-z]+_[a-z]_[a-z]_(?P<a>[a-z]+)0?(?P<host>\d{4,})_(?P<b>[a-z]+)0?(?P<donor>\d{4,})_(?P<name>\d{5})'
  forged: not-blue  # red is the target, and green the source
  attributes:
    kind: copy-move
  sources: [casia/$a$host, casia/$b$donor]
