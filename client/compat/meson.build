subdir('adopt')
subdir('ibverbs')
