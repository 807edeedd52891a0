host_sources = files('compose.c', 'host.c', 'scene.c')
# The simulated card keeps its stand-in for sysfs there.
card_folder = '-DCARD_FOLDER="@0@"'.format(meson.current_build_dir())

if not get_option('fuzz')
  # Never built: it tells clang-tidy how to read these files.
  static_library(
    'fuzz-lint',
    host_sources,
    files('fuzz-config.c', 'fuzz-requests.c', 'fuzz-rings.c', 'fuzz-roce.c'),
    c_args: [card_folder, '-DON_CARD=0'],
    dependencies: [server, cmocka],
    build_by_default: false,
  )
  subdir_done()
endif

# Only the daemon's branches guide the fuzzers, and count as coverage.
unguided = '-fno-sanitize=fuzzer-no-link'
hooked = ['address_space_check_file', 'card_new_number', 'clock_gettime', 'uv_queue_work']

fuzzers = [
  executable(
    'fuzz-config',
    'fuzz-config.c',
    c_args: unguided,
    link_args: '-fsanitize=fuzzer',
    dependencies: config,
  ),
]
foreach prefix, on_card : {'': '0', 'card-': '1'}
  foreach name : ['requests', 'rings']
    fuzzers += executable(
      'fuzz-' + prefix + name,
      'fuzz-@0@.c'.format(name),
      host_sources,
      c_args: [unguided, card_folder, '-DON_CARD=' + on_card],
      link_args: ['-fsanitize=fuzzer', '-Wl,--wrap=' + ',--wrap='.join(hooked)],
      dependencies: [faulty_card, server],
    )
  endforeach
endforeach
roce_hooked = ['arc4random', 'arc4random_buf', 'arc4random_uniform', 'recvmmsg']
fuzzers += executable(
  'fuzz-roce',
  'fuzz-roce.c',
  c_args: unguided,
  link_args: ['-fsanitize=fuzzer', '-Wl,--wrap=' + ',--wrap='.join(roce_hooked)],
  dependencies: roce_rig,
)
alias_target('fuzzers', fuzzers)
