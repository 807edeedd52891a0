executable(
  'interfaces',
  files('interfaces.c', 'link.c'),
  include_directories: top_include,
  dependencies: [ibverbs, rdmacm, cmocka, threads],
)
# Linked to the drop-in, since the system's librdmacm may be older than what it calls.
executable(
  'newer',
  files('link.c', 'newer.c'),
  include_directories: top_include,
  link_with: [dropin_ibverbs, dropin_rdmacm],
  dependencies: [ibverbs_headers, cmocka],
)
