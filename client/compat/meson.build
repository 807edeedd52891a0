subdir('remap')
subdir('ibverbs')
subdir('rdmacm')
subdir('view')
