executable(
  'interfaces',
  files('interfaces.c', 'link.c'),
  include_directories: top_include,
  dependencies: [ibverbs, rdmacm, cmocka, threads],
)
