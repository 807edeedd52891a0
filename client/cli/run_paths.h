/* Where verbsctl finds its companions: relative to itself, installed or in the build tree. */
#pragma once

#include <stdbool.h>

struct run_paths {
    char *daemon;    /* may not exist */
    char *libraries; /* the folders of the drop-in libraries, joined by colons */
};

/* Prints why if it fails. Clear `paths` either way. */
bool run_paths_find(struct run_paths *paths);
void run_paths_clear(struct run_paths *paths);

/* Set this process's environment so that programs load the drop-in, or so that they do not. */
void run_paths_select_libraries(const struct run_paths *paths);
void run_paths_deselect_libraries(const struct run_paths *paths);

/* A string to free. Exits if memory ran out. */
__attribute__((format(printf, 1, 2))) char *run_format(const char *format, ...);
