title: CASIA v2
credit: "Images: Dong, Wang and Tan, 2013. Masks: Pham, Lee, Kwon and Park, 2019."
terms: For research use; not to be redistributed.
download: https://github.com/namtpham/casia2groundtruth
forgeries:
  count: 5123
  # The serial number is the name, since copies differ in the rest of 141 names.
  images: 'Tp_[DS]_[^/]+_(?P<name>\d{5})'
  # For those, kind, host and donor come from corrected-names/casia2.yaml.
  # Some copies have a mask that ends in _gt3.
  # v2's ani00018 is v1's ani0018, so a leading zero is dropped.
  masks: 'Tp_(?P<kind>[DS])_[a-z]+_[a-z]_[a-z]_(?P<a>[a-z]+)0?(?P<host>\d{4,})_(?P<b>[a-z]+)0?(?P<donor>\d{4,})_(?P<name>\d{5})_gt\d?'
  attributes:
    kind: {D: splicing, S: copy-move}
  sources: [casia/$a$host, casia/$b$donor]
  repairs:  # for masks of the wrong size; a corrected one is used as it is
    # Size differs by at most 2.4%, or the aspect ratio matches the image's.
    '00751': resize
    '01602': resize
    '01654': resize
    '01719': resize
    '01778': resize
    '01883': resize
    '01971': resize
    '01980': resize
    '02316': resize
    '20010': resize
    # Rotated, or with another aspect ratio.
    '10508': set-aside
    '11227': set-aside
    '11230': set-aside
    '11524': set-aside
    '11912': set-aside
    '11913': set-aside
    '12437': set-aside
authentic:
  count: 7491
  images: 'Au_(?P<scene>[a-z]+)_0?(?P<number>\d{4,})'
  sources: [casia/$scene$number]
