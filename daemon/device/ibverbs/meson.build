# The unit tests link this with a stand-in for libibverbs, so the library itself is named only below.
ibverbs_device_lib = static_library(
  'ibverbs_device',
  files(
    'address.c',
    'completion.c',
    'device.c',
    'driver.c',
    'events.c',
    'memory.c',
    'object.c',
    'post.c',
    'qp.c',
    'tracking.c',
    'window.c',
  ),
  dependencies: [base, proto, threads],
)
ibverbs_device = declare_dependency(
  link_with: ibverbs_device_lib,
  dependencies: [base, ibverbs, threads],
)
