verbsctl_sources = files(
  'command.c',
  'describe.c',
  'devices.c',
  'file_tree.c',
  'kick.c',
  'main.c',
  'metrics.c',
  'output.c',
  'ports.c',
  'reload.c',
  'run.c',
  'run_keeper.c',
  'run_paths.c',
  'run_sysfs.c',
  'run_view.c',
  'run_watch.c',
  'selftest.c',
  'selftest_client.c',
  'session.c',
  'status.c',
  'tree.c',
  'watch.c',
)

# verbsctl run finds the drop-in relative to itself, so that an installed tree can be moved.
dropin_from_bindir = run_command(
  'realpath',
  '--canonicalize-missing',
  '--no-symlinks',
  '--relative-to',
  get_option('prefix') / get_option('bindir'),
  get_option('prefix') / dropin_install_dir,
  check: true,
).stdout().strip()

verbsctl = executable(
  'verbsctl',
  verbsctl_sources,
  c_args: [
    '-DINSTALLED_DROPIN_DIR="@0@"'.format(dropin_from_bindir),
    '-DBUILT_DROPIN_DIRS="../../@0@"'.format(':../../'.join(dropin_build_dirs)),
  ],
  dependencies: [libverbsd_internal, dependency('smartcols'), dependency('jansson')],
  install: true,
)
