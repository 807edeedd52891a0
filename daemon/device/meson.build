device_cm_source = files('cm.c')
subdir('software')
subdir('roce')
subdir('ibverbs')

cm_device = declare_dependency(
  link_with: static_library('rdmacm_device', 'rdmacm.c', dependencies: [base, proto, rdmacm]),
  dependencies: [base, proto, ibverbs, rdmacm, soft_device, threads],
)
