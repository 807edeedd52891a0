cmocka = dependency('cmocka')

subdir('unit')
subdir('conformance')
subdir('compat')
subdir('library')
subdir('bench')
subdir('system')
