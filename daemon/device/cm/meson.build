cm_device_lib = static_library(
  'cm_device',
  files('local.c', 'rdmacm.c', 'rdmacm_devices.c', 'soft.c', 'soft_ports.c'),
  dependencies: [base, proto, rdmacm, soft_device],
)
cm_device = declare_dependency(
  link_with: cm_device_lib,
  dependencies: [base, proto, ibverbs, rdmacm, soft_device, threads],
)
