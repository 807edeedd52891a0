config_lib = static_library(
  'config',
  files(
    'config.c',
    'keys.c',
    'parse.c',
    'print.c',
    'resource.c',
    'section.c',
    'value.c',
    'warnings.c',
  ),
  dependencies: base,
)
config = declare_dependency(link_with: config_lib, dependencies: base)
