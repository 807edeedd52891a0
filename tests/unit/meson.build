executable('test-config', 'test-config.c', dependencies: [config, cmocka])
subdir('soft')
subdir('ibverbs')
subdir('remap')
