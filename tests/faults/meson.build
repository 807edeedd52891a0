hooked = [
  'calloc',
  'epoll_ctl',
  'malloc',
  'mmap64',
  'realloc',
  'reallocarray',
  'soft_cm_ops',
  'soft_device_new',
  'strdup',
  'tsearch',
  'uv_poll_init',
]
executable(
  'verbsd-faulty',
  daemon_sources,
  files('allocation_hooks.c', 'control.c', 'device_hooks.c'),
  link_args: '-Wl,--wrap=' + ',--wrap='.join(hooked),
  dependencies: server,
)
