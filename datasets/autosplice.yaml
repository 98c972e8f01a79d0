title: AutoSplice
credit: Jia and others, 2023.
terms: For non-commercial research use; not to be redistributed.
download: https://github.com/shanface33/AutoSplice_Dataset
# Not checked on real files: the layout follows published descriptions and lists of file names.
forgeries:
  count: 3621
  # The authentic images have quality 75 too, so that compression does not reveal the class.
  images: 'Forged_JPEG75/(?P<name>(?P<photo>[^/]+)_\d+)'
  variants: 'Forged_(?P<variant>JPEG(90|100))/(?P<name>[^/]+)'
  masks: 'Mask/(?P<name>[^/]+)_mask'
  mask_name:
    '_\d+$': ''  # the forgeries of one photo share its mask
  forged: not-black
  attributes:
    kind: inpainting
  sources: [autosplice/$photo]
authentic:
  count: 2273
  images: 'Authentic/(?P<photo>[^/]+)'
  sources: [autosplice/$photo]
