# The simulated card and its connection manager, whose calls ask fault_strikes().
faulty_card = declare_dependency(
  sources: files('card_hooks.c', 'rdmacm_double.c'),
  link_args: '-Wl,--wrap=card_call,--wrap=card_call_with,--wrap=card_create,--wrap=card_destroy',
  dependencies: verbs_double,
)

hooked = [
  'calloc',
  'epoll_ctl',
  'ibverbs_scan',
  'malloc',
  'mmap64',
  'realloc',
  'reallocarray',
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
  dependencies: [faulty_card, server],
)
