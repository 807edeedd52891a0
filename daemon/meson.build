subdir('base')
subdir('config')
subdir('device')
