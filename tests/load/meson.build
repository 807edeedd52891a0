executable(
  'load',
  files('load.c', 'pair.c'),
  include_directories: top_include,
  dependencies: libverbsd,
)
