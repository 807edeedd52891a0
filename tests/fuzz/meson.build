host_sources = files('compose.c', 'host.c', 'scene.c')

if not get_option('fuzz')
  # Never built: it tells clang-tidy how to read these files.
  static_library(
    'fuzz-lint',
    host_sources,
    files('fuzz-config.c', 'fuzz-requests.c', 'fuzz-rings.c'),
    dependencies: server,
    build_by_default: false,
  )
  subdir_done()
endif

# Only the daemon's branches guide the fuzzers, and count as coverage.
unguided = '-fno-sanitize=fuzzer-no-link'

fuzz_host = static_library(
  'fuzz-host',
  host_sources,
  c_args: unguided,
  dependencies: server,
)
fuzz_server = declare_dependency(
  link_whole: fuzz_host,
  link_args: '-Wl,--wrap=clock_gettime,--wrap=uv_queue_work',
  dependencies: server,
)

foreach name, subject : {'config': config, 'requests': fuzz_server, 'rings': fuzz_server}
  executable(
    'fuzz-' + name,
    'fuzz-@0@.c'.format(name),
    c_args: unguided,
    link_args: '-fsanitize=fuzzer',
    dependencies: subject,
  )
endforeach
