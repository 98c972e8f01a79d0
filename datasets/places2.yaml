title: Places2
credit: Zhou and others, 2017.
terms: For research use; not to be redistributed.
download: http://places2.csail.mit.edu/
# Photos only, for the generators. The 256×256 JPEGs may be in one directory or in one per category.
authentic:
  images: '(?P<name>.+)'
  sources: [places2/$name]
