/* The kernel's answers on RDMA netlink about devices and ports, made from the view's files. */
#pragma once

#include <linux/netlink.h>
#include <stdint.h>

/* Gives `deliver` each message of the answer. `request` has as many bytes as it says. */
void nldev_answer(const struct nlmsghdr *request,
                  void (*deliver)(struct nlmsghdr *message, void *context), void *context);
