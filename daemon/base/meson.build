base_lib = static_library(
  'base',
  files('error.c', 'keymap.c'),
  include_directories: top_include,
)
base = declare_dependency(link_with: base_lib, include_directories: top_include)
