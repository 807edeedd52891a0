executable(
  'bench-measure',
  files('baselines.c', 'client.c', 'measure.c', 'requests.c', 'samples.c', 'transfers.c'),
  include_directories: top_include,
  dependencies: libverbsd,
)
executable(
  'bench-loopback',
  files('loopback.c', 'samples.c'),
  include_directories: top_include,
  dependencies: ibverbs,
)
