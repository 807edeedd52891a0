subdir('soft')
subdir('ibverbs')
subdir('cm')
