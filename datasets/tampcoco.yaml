title: tampCOCO
credit: Kwon, Nam, Yu, Lee and Kim, 2022, from COCO photos.
terms: CC BY 4.0, and COCO's terms for the photos.
download: https://www.kaggle.com/datasets/qsii24/tampcoco
# Not checked on real files: the layout follows published descriptions and lists of file names.
# Each part has about 200,000 images. The published lists repeat some, so 'count' is unset.
forgeries:
  images: '(?P<name>(?P<kind>sp|cm|bcm|bcmc)_images/\d+_0*(?P<first>\d+)[a-z_\d]*\.jpg_0*(?P<second>\d+)[^/]*)'
  masks: '(?P<name>(sp|cm|bcm)_masks/[^/]+)'
  mask_name:
    'c?_images/': _masks/  # bcmc is bcm with further JPEG compression, and uses its masks
    '(_aligned_Q\d+)?\.jpg': .png
    '_aligned_Q\d+$': ''
  skip_empty_files: true
  forged: not-black
  attributes:
    kind: {sp: splicing, cm: copy-move, bcm: copy-move, bcmc: copy-move}
    part: $kind
  sources: [coco/$first, coco/$second]
