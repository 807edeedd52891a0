verbsctl_sources = files(
  'command.c',
  'describe.c',
  'devices.c',
  'kick.c',
  'main.c',
  'metrics.c',
  'output.c',
  'ports.c',
  'selftest.c',
  'selftest_client.c',
  'session.c',
  'status.c',
  'tree.c',
  'watch.c',
)

verbsctl = executable(
  'verbsctl',
  verbsctl_sources,
  dependencies: [libverbsd_internal, dependency('smartcols'), dependency('jansson')],
  install: true,
)
