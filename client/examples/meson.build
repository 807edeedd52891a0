executable('two_processes', 'two_processes.c', dependencies: libverbsd)
