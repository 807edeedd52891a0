executable(
  'ordinary-memory',
  files('../loopback.c', 'ordinary-memory.c'),
  include_directories: top_include,
  dependencies: [ibverbs, cmocka, threads],
)
