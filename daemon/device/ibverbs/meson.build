# The unit tests link this with a stand-in for libibverbs, so the library itself is named only below.
ibverbs_device_lib = static_library(
  'ibverbs_device',
  files(
    'completion.c',
    'context.c',
    'datagram.c',
    'decoy.c',
    'device.c',
    'driver.c',
    'errors.c',
    'events.c',
    'memory.c',
    'note.c',
    'object.c',
    'qp.c',
    'receive.c',
    'send.c',
    'srq.c',
    'window.c',
  ),
  dependencies: [base, ibverbs_headers, threads],
)
ibverbs_device = declare_dependency(
  link_with: ibverbs_device_lib,
  dependencies: [base, ibverbs, threads],
)
