adopt_library = static_library(
  'adopt',
  files('adopt.c'),
  include_directories: top_include,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)

# Its signal and fork handlers must outlive dlclose(), and must never wait for lazy binding.
adopt = declare_dependency(
  link_with: adopt_library,
  include_directories: top_include,
  link_args: ['-Wl,-z,nodelete', '-Wl,-z,now'],
)
