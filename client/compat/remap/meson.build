remap_sources = files(
  'discard.c',
  'fork.c',
  'maps.c',
  'pages.c',
  'pause.c',
  'remap.c',
  'store.c',
  'system.c',
  'threads.c',
)

remap_library = static_library(
  'remap',
  remap_sources,
  include_directories: top_include,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)

# Its fork handlers must outlive dlclose(), and lazy binding would write to pages while they move.
remap = declare_dependency(
  link_with: remap_library,
  include_directories: top_include,
  link_args: ['-Wl,-z,nodelete', '-Wl,-z,now'],
)
