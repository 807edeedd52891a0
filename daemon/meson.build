# Each folder uses only those above it here, and proto/.
subdir('base')
subdir('config')
subdir('memory')
subdir('device')
subdir('core')
subdir('datapath')
subdir('verbs')
subdir('cm')
subdir('server')

daemon_sources = files('changes.c', 'main.c', 'options.c', 'reload.c', 'service.c', 'warnings.c')
verbsd = executable(
  'verbsd',
  daemon_sources,
  dependencies: server,
  install: true,
)
