# A program that is linked with this gets a simulated card in place of libibverbs. See card.h.
verbs_double = declare_dependency(
  link_whole: static_library(
    'verbs_double',
    files('control.c', 'cq.c', 'device.c', 'qp.c', 'work.c'),
    dependencies: [base, ibverbs_headers, threads],
  ),
  dependencies: [base, ibverbs_headers, threads],
)
executable('verbsd-double', daemon_sources, dependencies: [verbs_double, server])

if meson.get_compiler('c').has_header('valgrind/memcheck.h')
  executable(
    'verbsd-memcheck',
    daemon_sources,
    'definedness.c',
    link_args: '-Wl,--wrap=cq_ring_put,--wrap=munmap',
    dependencies: [verbs_double, server],
  )
endif
