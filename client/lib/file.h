/* Which file a descriptor or an address of this process stands for. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* All zero for none. */
struct file_identity {
    dev_t device;
    ino_t inode;
};

static inline bool file_is_same(struct file_identity first, struct file_identity second)
{
    return first.inode && first.inode == second.inode && first.device == second.device;
}

struct file_identity file_identify(int fd);
/* The file of which the whole range is a shared mapping, in order, from `*offset` on. */
struct file_identity file_mapped_at(const void *address, size_t length, uint64_t *offset);
