memory_lib = static_library(
  'memory',
  files('address_space.c', 'copy.c'),
  dependencies: base,
)
memory = declare_dependency(link_with: memory_lib, dependencies: base)
