/*
 * A client's memory, reached by address through the /proc/PID/mem that it passed. That file works
 * across users and namespaces and stays tied to the address space, where a process id can be used
 * again. An access takes the client's page faults, and so can block without bound: see copy.h.
 */
#pragma once

#include "daemon/base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct address_space {
    int fd;
    pid_t pid; /* if not 0, bulk goes through process_vm_*(), which is twice as fast */
    struct copy_queue *queue; /* NULL if the loop may take its faults */
    /* On the loop: tells its owner of an access that succeeded without touching all its bytes. */
    void (*report)(struct address_space *space, const char *text);
    uintptr_t last_reported;
};

/* Where bytes are. */
struct location {
    char *address;
    struct address_space *space; /* NULL for memory that the daemon has mapped */
    bool on_demand;              /* an unmapped page is an error, and is not passed over */
};

enum access_status {
    ACCESS_DONE,
    ACCESS_UNMAPPED, /* some pages were passed over: they read as zeros, and take no writes */
    ACCESS_EXITED,   /* the process has exited, or runs another program */
};

/* Slow. Whether `fd` is the memory file of a process, open for reading and writing. */
int address_space_check_file(int fd, struct error *error);
/* Whether that file is of process `pid`. */
bool address_space_is_of(int fd, pid_t pid);

enum access_status address_space_read(const struct location *from, void *bytes, size_t length);
/* The last `tail` bytes land after the others. */
enum access_status address_space_write(const struct location *to, const void *bytes, size_t length,
                                       size_t tail);
