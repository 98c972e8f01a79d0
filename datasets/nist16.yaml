title: NIST16
credit: NIST Nimble Challenge 2016.
terms: For research use, after registration; not to be redistributed.
download: https://mfc.nist.gov/
forgeries:
  count: 564
  images: 'probe/(?P<name>[^/]+)'
  masks: 'manipulation/mask/[^/]+'
  # Its rows that have no mask are the authentic images.
  table: {file: NC2016-manipulation-ref.csv, image: ProbeFileName, mask: ProbeMaskFileName}
  forged: black
  attributes:  # each y or n
    splicing: $ismanipulationtypesplice
    copy-move: $ismanipulationtypecopyclone
    removal: $ismanipulationtyperemoval
  sources: [nist16/$basefilename]
