title: COVERAGE
credit: Wen and others, 2016.
terms: For research use; not to be redistributed.
download: https://github.com/wenbihan/coverage
forgeries:
  count: 100
  images: 'image/(?P<name>\d+)t'
  masks: 'mask/(?P<name>\d+)forged'
  copy_source: 'mask/(?P<name>\d+)copy'
  attributes:
    kind: copy-move
  sources: [coverage/$name]
  repairs:  # these masks are larger than their images
    '41': crop 0
    '48': crop 1
    '55': resize
    '56': resize
    '57': crop 0
    '58': crop 0
    '59': crop 1
    '61': crop 0.6  # the offset at which its outline aligns with the letters' edges
    '95': resize
authentic:
  count: 100
  images: 'image/(?P<name>\d+)'
  sources: [coverage/$name]
