title: FantasticReality
credit: Kniaz, Knyaz and Remondino, 2019.
terms: For research use; not to be redistributed.
download: https://github.com/mjkwon2021/CAT-Net/issues/51
# Not checked on real files: the layout follows published descriptions and lists of file names.
forgeries:
  count: 19423
  images: 'ColorFakeImages/(?P<name>IMG_(?P<first>\d+)_IMG_(?P<second>\d+))'
  masks: 'SegmentationFake/(?P<name>[^/]+)'  # NumPy archives
  forged: not-black
  attributes:
    kind: splicing
  sources: [fantastic-reality/$first, fantastic-reality/$second]  # which one is the host is not documented
authentic:
  count: 16592
  images: 'ColorRealImages/IMG_(?P<photo>\d+)'
  sources: [fantastic-reality/$photo]
