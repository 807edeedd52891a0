/* A seccomp filter may kill a process for a system call, rather than fail the call. */
#pragma once

#include <stdbool.h>

/* Whether ptrace() and userfaultfd() can be tried without that risk. */
bool filter_tolerates_ptrace(void);
bool filter_tolerates_userfaultfd(void);
