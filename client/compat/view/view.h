/*
 * The host view: what `verbsctl run`, the library that it preloads and the drop-in agree on.
 * verbsctl writes a folder that stands in for the paths below, and the library leads calls there.
 */
#pragma once

#include <verbsd.h>

#define VIEW_LIBRARY "libverbsd-view.so"
/* Holds the folder. */
#define VIEW_VARIABLE "VERBSD_HOST_VIEW"
/* Holds what verbsctl added to LD_PRELOAD. */
#define VIEW_PRELOAD_VARIABLE "VERBSD_PRELOAD"
/* Lets a program start although its libasan comes after the preloaded libraries. */
#define VIEW_ASAN_OPTION "verify_asan_link_order=0"

#define VIEW_NODES "/dev/infiniband"
#define VIEW_DEVICES "/sys/class/infiniband"
#define VIEW_VERBS "/sys/class/infiniband_verbs"
/* In the folder if the kernel does not know every device, and so cannot answer on netlink. */
#define VIEW_NETLINK_MARK "/netlink"

/* Followed by a device's number, it is the name of its node. */
#define VIEW_NODE_PREFIX "uverbs"
/* Far above the indexes that a kernel hands out. */
#define VIEW_FIRST_SOFTWARE_NUMBER 100000

/* The number of devices[position], which is also its index on netlink. */
static inline unsigned view_device_number(const struct verbsd_device *devices, int position)
{
    unsigned number = VIEW_FIRST_SOFTWARE_NUMBER;

    if (devices[position].kernel_index >= 0)
        return devices[position].kernel_index;
    for (int i = 0; i < position; i++)
        number += devices[i].kernel_index < 0;
    return number;
}
