subdir('lib')
subdir('compat')
subdir('cli')
subdir('examples')
