cmocka = dependency('cmocka')

subdir('unit')
subdir('conformance')
subdir('compat')
subdir('library')
subdir('faults')
subdir('cm')
subdir('bench')
subdir('system')
if get_option('fuzz')
  subdir('fuzz')
endif
subdir('load')
