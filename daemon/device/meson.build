subdir('soft')
subdir('ibverbs')
