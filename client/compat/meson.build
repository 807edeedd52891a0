subdir('adopt')
subdir('ibverbs')
subdir('rdmacm')
subdir('view')
