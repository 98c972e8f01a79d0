title: CASIA v1
credit: "Images: Dong, Wang and Tan, 2013. Masks: Pham, Lee, Kwon and Park, 2019."
terms: For research use; not to be redistributed.
download: https://github.com/namtpham/casia1groundtruth
forgeries:
  count: 920
  images: '(?P<name>Sp_[DS]_[^/]+[._](?P<serial>\d{4}))'
  # The masks carry corrected names, so kind, host and donor come from them.
  masks: '(?P<name>Sp_(?P<kind>[DS])_[a-z]+_[a-z]_(?P<host>[a-z]+\d+)_(?P<donor>[a-z]+\d+)[._](?P<serial>\d{4}))_gt'
  pair_by: [name, serial]  # 106 names differ; serials alone are not unique
  attributes:
    kind: {D: splicing, S: copy-move}
  sources: [casia/$host, casia/$donor]
  leave_out: ['0542']  # the one image of this serial number has no mask
  repairs:
    Sp_D_CNN_A_sec0012_ani0007_0275: turn-left
    Sp_D_NNN_A_cha0039_nat0019_0320: mostly-forged
authentic:
  count: 800
  images: 'Au_(?P<scene>[a-z]+)_(?P<number>\d{4})'
  sources: [casia/$scene$number]
