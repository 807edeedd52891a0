verbsctl_sources = files(
  'command.c',
  'main.c',
)

verbsctl = executable(
  'verbsctl',
  verbsctl_sources,
  dependencies: [proto, dependency('smartcols'), dependency('jansson')],
  install: true,
)
