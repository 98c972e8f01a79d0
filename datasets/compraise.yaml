title: compRAISE
credit: Kwon, Nam, Yu, Lee and Kim, 2022, from RAISE photos.
terms: CC BY 4.0, and RAISE's terms for the photos.
download: https://www.kaggle.com/datasets/qsii24/compraise
# Not checked on real files: the layout follows published descriptions and lists of file names.
# Authentic images only: single and double JPEG compressions of 8,154 photos.
authentic:
  count: 24462
  images: '(?P<photo>r[0-9a-f]{8}t)_Q\d+[^/]*'
  sources: [raise/$photo]
