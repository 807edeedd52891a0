executable(
  'calls',
  'calls.c',
  include_directories: top_include,
  implicit_include_directories: false,
  link_with: library_fixture,
  dependencies: [libverbsd, cmocka, threads],
)
