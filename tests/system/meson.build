# The tests build it with pkg-config alone. Here it gets the warnings and clang-tidy.
executable('outside', 'outside.c', dependencies: libverbsd)

executable(
  'verbsd-one-card',
  daemon_sources,
  'one_card.c',
  link_args: '-Wl,--wrap=ibverbs_scan',
  dependencies: server,
)
