/* Valid sequences of requests, which take a client to states that chance would seldom reach. */
#pragma once

#include "tests/fuzz/compose.h"

#include <infiniband/verbs.h>

/* A byte of input holds these. */
enum scene_flag {
    SCENE_TYPE_MASK = 3, /* RC, UC, UD or XRC */
    SCENE_SRQ = 1 << 2,
    SCENE_SIGNAL_ALL = 1 << 3,
    SCENE_TYPE_1_WINDOW = 1 << 4,
    SCENE_PATIENT = 1 << 5, /* it retries for ever */
    SCENE_MULTICAST = 1 << 6,
    SCENE_RINGS = 1 << 7,
};

enum ibv_qp_type scene_qp_type(uint8_t flags);
/* Connects and says hello, unless it is connected. */
void scene_greet(struct peer *peer);
/* Makes all that a QP needs, and the QP. Each of these says whether all went well. */
bool scene_furnish(struct peer *peer, uint8_t flags);
/* Takes the latest QP through RESET to RTS. */
bool scene_connect(struct peer *peer, uint8_t flags, uint32_t remote_qp);
/* A region that is reached by address becomes the latest; it may take the keys of the one before.
 */
void scene_register_range(struct peer *peer, struct input *input);
/* The first `steps` of connecting two new ids. */
void scene_handshake(struct peer *server, struct peer *client, bool is_datagram, unsigned steps);
