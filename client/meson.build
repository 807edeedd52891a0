subdir('lib')
subdir('compat')
subdir('cli')
subdir('examples')

install_data(
  ['cli/completion.bash', 'cli/completion.bash'],
  rename: ['verbsctl', 'verbsd'],
  install_dir: get_option('datadir') / 'bash-completion/completions',
)
