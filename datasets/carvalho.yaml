title: Carvalho
credit: DSO-1, by Carvalho and others, 2013.
terms: For research use; not to be redistributed.
download: https://recodbr.wordpress.com/code-n-data/
forgeries:
  count: 100
  images: 'DSO-1/(?P<name>splicing-\d+)'
  masks: 'DSO-1-Fake-Images-Masks/(?P<name>splicing-\d+)'
  forged: black
  attributes:
    kind: splicing
authentic:
  count: 100
  images: 'DSO-1/normal-\d+'
