# The backend, with a double in place of libibverbs.
ibverbs_rig = static_library(
  'ibverbs_rig',
  files('double.c', 'double-queues.c', 'rig.c'),
  dependencies: [base, cmocka, ibverbs_headers],
)

foreach name : ['devices', 'objects', 'slots', 'work', 'windows']
  executable(
    'test-ibverbs-' + name,
    'test-' + name + '.c',
    link_whole: ibverbs_rig,
    link_with: ibverbs_device_lib,
    dependencies: [base, cmocka, ibverbs_headers, threads],
  )
endforeach
