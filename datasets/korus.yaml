title: Realistic Tampering
credit: Korus and Huang, 2017.
terms: For education and research only.
download: https://github.com/pkorus/multiscale-prnu
forgeries:
  count: 220
  images: '(?P<camera>[^/]+)/tampered-realistic/(?P<name>[^/]+)'
  masks: 'ground-truth/(?P<name>[^/]+)'
  forged: not-black  # grey marks changed pixels that keep their content; the authors count them as forged
  attributes:
    camera: $camera
  sources: [raise/$name]  # the Nikon photos have their RAISE names, as in compraise
authentic:
  count: 220
  images: '(?P<camera>[^/]+)/pristine/(?P<name>[^/]+)'
  attributes:
    camera: $camera
  sources: [raise/$name]
