title: Columbia
credit: Hsu and Chang, 2006.
terms: For research use; not to be redistributed.
download: https://www.ee.columbia.edu/ln/dvmm/downloads/authsplcuncmp/
# Most images share a host photo with another, but the names do not identify it, so 'sources' is unset.
forgeries:
  count: 180
  images: '4cam_splc/(?P<name>[^/]+)'
  masks: 'edgemask/(?P<name>[^/]+)_edgemask'
  forged: green
  attributes:
    kind: splicing
authentic:
  count: 183
  images: '4cam_auth/[^/]+'
