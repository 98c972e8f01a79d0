title: In-the-Wild
credit: Huh, Liu, Owens and Efros, 2018.
terms: For research use; not to be redistributed.
download: https://minyoungg.github.io/selfconsistency/
# Not checked on real files: the layout follows published descriptions and lists of file names.
# The splices were collected from the web, and their source photos are unknown, so 'sources' is unset.
forgeries:
  count: 201
  images: 'images/(?P<name>[^/]+)'
  masks: 'masks/(?P<name>[^/]+)'
  forged: not-black
  attributes:
    kind: splicing
