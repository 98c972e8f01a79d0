title: TGIF
credit: Mareen and others, 2024, from COCO photos.
terms: CC BY-SA 4.0.
download: https://github.com/IDLabMedia/tgif-dataset
# Not checked on real files: the layout follows published descriptions and lists of file names.
# The parts sd2-sp and ps-sp paste the edit into the original. In sd2-fr and sdxl-fr every pixel is
# regenerated and the mask marks only the intended edit, so score the two kinds separately, with 'where'.
forgeries:
  count: 74976
  images: '(?P<name>(?P<split>training|validation|testing)/[^/]+/(?P<photo>\d+)_mask_(?P<shape>bbox|segm)\.png_(?P<part>ps_mask\.png_sd2|ps|sd2-512|sdxl-1024)_\d)'
  masks: '(?P<name>(training|validation|testing)/[^/]+/\d+_mask_(bbox|segm)(\.png_ps_mask|_512|_1024))'
  mask_name:
    '\.png_ps(_mask\.png_sd2)?_\d$': .png_ps_mask
    '\.png_sd(?:2|xl)-(\d+)_\d$': '_\1'  # inferred from the crop sizes
  attributes:
    kind: inpainting
    part: {ps_mask.png_sd2: sd2-sp, ps: ps-sp, sd2-512: sd2-fr, sdxl-1024: sdxl-fr}
    shape: $shape
    split: $split
  sources: [coco/$photo]
authentic:
  count: 3124
  images: '(?P<name>(?P<split>training|validation|testing)/[^/]+/(?P<photo>\d+)_orig)'  # without the crops
  attributes:
    split: $split
  sources: [coco/$photo]
