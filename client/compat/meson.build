subdir('adopt')
subdir('ibverbs')
subdir('rdmacm')
