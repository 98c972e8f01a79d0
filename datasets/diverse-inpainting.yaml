title: Diverse Inpainting
credit: Wu and Zhou, 2022.
terms: For research use; not to be redistributed.
download: https://github.com/HighwayWu/InpaintingForensics
# Numbers repeat across the methods' directories, but may not identify one photo, so 'sources' is unset.
forgeries:
  count: 10000
  images: '(?P<name>(?P<inpainter>CA|SH|EC|GC|LB|LR|RN|TE|NS|PM|SG)/\d+)'
  masks: '(?P<name>(CA|SH|EC|GC|LB|LR|RN|TE|NS|PM|SG)/\d+)_mask'
  attributes:
    kind: inpainting
    inpainter: {CA: CA, SH: SH, EC: EC, GC: GC, LB: LB, LR: LR, RN: RN, TE: TE, NS: NS, PM: PM, SG: SG}
