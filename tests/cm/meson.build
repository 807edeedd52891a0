executable(
  'calls',
  'calls.c',
  include_directories: top_include,
  implicit_include_directories: false,
  link_with: library_fixture,
  dependencies: [libverbsd, cmocka, threads],
)

roce_rig_hooked = [
  'clock_gettime',
  'cm_find_source',
  'roce_find_interface',
  'roce_socket_open',
  'sendmsg',
  'soft_device_new',
]
roce_rig = declare_dependency(
  sources: files('roce_rig.c'),
  link_args: '-Wl,--wrap=' + ',--wrap='.join(roce_rig_hooked),
  link_with: soft_rig,
  dependencies: [roce_device, cmocka],
)
executable('timeouts', 'timeouts.c', dependencies: roce_rig)
