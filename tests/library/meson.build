library_fixture = static_library(
  'library-fixture',
  'fixture.c',
  include_directories: top_include,
  dependencies: [libverbsd, cmocka],
)

foreach name : [
  'buffers',
  'busy',
  'cleanup',
  'daemon_loss',
  'event_order',
  'forking',
  'manners',
  'room',
  'scripted',
  'stalls',
  'string_forms',
  'submitting',
  'threads',
]
  executable(
    name,
    name + '.c',
    include_directories: top_include,
    implicit_include_directories: false,
    link_with: library_fixture,
    dependencies: [libverbsd, cmocka, threads],
  )
endforeach

executable(
  'held_tenant',
  'fixture.c',
  'held_tenant.c',
  include_directories: [top_include, public_include],
  implicit_include_directories: false,
  link_with: libverbsd_static,
  link_args: '-Wl,--wrap=verbsd_query_port,--wrap=verbsd_query_pkey,--wrap=verbsd_modify_qp',
  dependencies: [proto, cmocka, threads],
)
