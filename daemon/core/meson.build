core_dependencies = [base, config, memory, proto, soft_device, roce_device, ibverbs_device, cm_device]
core_lib = static_library(
  'core',
  files(
    'account.c',
    'activity.c',
    'cascade.c',
    'client.c',
    'context.c',
    'devices.c',
    'event_stream.c',
    'memory.c',
    'object.c',
    'settings.c',
    'window.c',
  ),
  dependencies: core_dependencies,
)
core = declare_dependency(link_with: core_lib, dependencies: core_dependencies)
