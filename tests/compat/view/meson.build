executable('path-calls', 'path-calls.c', dependencies: cmocka)
