title: CoMoFoD
credit: Tralic, Zupancic, Grgic and Grgic, 2013.
terms: For research use; not to be redistributed.
download: https://www.vcl.fer.hr/comofod/
# The forgeries come from a few dozen host photos, which the names do not identify, so 'sources' is unset.
forgeries:
  count: 200
  images: '(?P<name>\d{3})_F'
  masks: '(?P<name>\d{3})_B'  # source and target; _M contains image content and is not a mask
  variants: '(?P<name>\d{3})_F_(?P<variant>(BC|CA|CR|IB|JC|NA)\d)'
  attributes:
    kind: copy-move
authentic:
  count: 200
  images: '\d{3}_O'
