adopt_sources = files(
  'adopt.c',
  'discard.c',
  'files.c',
  'filter.c',
  'fork.c',
  'kinds.c',
  'loan.c',
  'maps.c',
  'pages.c',
  'parking.c',
  'quiet.c',
  'shortcut.c',
  'snapshot.c',
  'store.c',
  'threads.c',
  'watcher.c',
)

adopt_library = static_library(
  'adopt',
  adopt_sources,
  include_directories: top_include,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)

# Its fork handlers must outlive dlclose(), and lazy binding would write to pages while they move.
adopt = declare_dependency(
  link_with: adopt_library,
  include_directories: top_include,
  link_args: ['-Wl,-z,nodelete', '-Wl,-z,now'],
)
