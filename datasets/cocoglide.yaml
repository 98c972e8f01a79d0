title: CocoGlide
credit: Guillaro, Cozzolino, Sud, Dufour and Verdoliva, 2023, from COCO photos.
terms: For research use; not to be redistributed.
download: https://www.grip.unina.it/download/prog/TruFor/CocoGlide.zip
forgeries:
  count: 512
  images: 'fake/(?P<name>[^/]+)'
  masks: 'mask/(?P<name>[^/]+_(?P<photo>\d+))_mask'
  table: {file: table.csv, image: fake, mask: mask}
  attributes:
    kind: inpainting
  sources: [coco/$photo]
authentic:
  count: 512
  images: 'real/[^/]+_(?P<photo>\d+)'
  sources: [coco/$photo]
