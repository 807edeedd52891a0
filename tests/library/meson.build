library_fixture = static_library(
  'library-fixture',
  'fixture.c',
  include_directories: top_include,
  dependencies: [libverbsd, cmocka],
)

foreach name : [
  'busy',
  'cleanup',
  'daemon_loss',
  'event_order',
  'forking',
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
