configure_file(
  input: 'verbsd.service.in',
  output: 'verbsd.service',
  configuration: {'bindir': get_option('prefix') / get_option('bindir')},
  install_dir: get_option('unit_dir'),
)
install_data('verbsd.socket', install_dir: get_option('unit_dir'))
install_data('verbsd.sysusers', rename: 'verbsd.conf', install_dir: 'lib/sysusers.d')

# Not in /etc, where it would overwrite the administrator's. Packages put it there.
install_data('verbsd.conf', install_dir: get_option('datadir') / 'doc/verbsd/examples')
