title: IMD2020
credit: Novozamsky, Mahdian and Saic, 2020.
terms: For research use; not to be redistributed.
download: https://staff.utia.cas.cz/novozada/db/
forgeries:
  count: 2010
  images: '(?P<name>(?P<photo>[^/]+)/[^/]+)'
  masks: '(?P<name>[^/]+/[^/]+)_mask'
  sources: [imd2020/$photo]
  repairs:
    z14/00030_fake: set-aside  # its mask has another size, and its alignment is unknown
authentic:
  images: '(?P<name>(?P<photo>[^/]+)/[^/]+)_orig'
  sources: [imd2020/$photo]
