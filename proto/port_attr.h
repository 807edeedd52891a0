/* struct ibv_port_attr as recent rdma-core has it, whichever version's headers are in use. */
#pragma once

#include <infiniband/verbs.h>

union whole_port_attr {
    struct ibv_port_attr verbs;
    struct {
        char earlier_fields[offsetof(struct ibv_port_attr, port_cap_flags2) + sizeof(uint16_t)];
        uint32_t active_speed_ex;
    };
};
