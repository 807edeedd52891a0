# The tests build it with pkg-config alone. Here it gets the warnings and clang-tidy.
executable('outside', 'outside.c', dependencies: libverbsd)
