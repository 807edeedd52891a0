dropin_build_dirs += 'client/compat/rdmacm'

dropin_rdmacm = shared_library(
  'rdmacm',
  files(
    'addrinfo.c',
    'connect.c',
    'event.c',
    'id.c',
    'qp.c',
    'shared.c',
    'unsupported.c',
  ),
  # The same reasons as for libibverbs.
  link_args: [
    '-Wl,--version-script=' + meson.current_source_dir() / 'librdmacm.map',
    '-Wl,-Bsymbolic-functions',
    '-Wl,-z,nodelete',
  ],
  link_depends: 'librdmacm.map',
  link_with: dropin_ibverbs,
  include_directories: top_include,
  dependencies: [libverbsd, threads],
  implicit_include_directories: false,
  soversion: 1,
  install: true,
  install_dir: dropin_install_dir,
  install_rpath: '$ORIGIN:$ORIGIN/..',
)
