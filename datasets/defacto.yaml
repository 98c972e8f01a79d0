title: DEFACTO
credit: Mahfoudi and others, 2019, from COCO photos.
terms: For research use; not to be redistributed.
download: https://www.kaggle.com/defactodataset
# Not checked on real files: the layout follows published descriptions and lists of file names.
forgeries:
  images: '(?P<name>(?P<kind>copymove|inpainting|splicing)(_\d)?_img/img/\d+_0*(?P<photo>\d+))'
  masks: '(?P<name>[^/]+_annotations/probe_mask/[^/]+)'  # the target only; donor_mask marks the source
  mask_name:
    _img/img/: _annotations/probe_mask/
  attributes:
    kind: {copymove: copy-move, inpainting: inpainting, splicing: splicing}
  sources: [coco/$photo]  # the names do not identify a splice's second photo
  repairs:
    '*': resize  # some masks differ in size from their image; no list of them is published
