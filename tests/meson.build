cmocka = dependency('cmocka')

subdir('unit')
subdir('conformance')
subdir('compat')
subdir('library')
subdir('cm')
subdir('bench')
subdir('system')
