/* Names and values of constants. Scripts match this text, so it is what libibverbs gives. */
#include "util/macros.h"

#include <infiniband/verbs.h>

#define NAME_IN(names, value)                                                                      \
    ((size_t)(value) < ARRAY_SIZE(names) && (names)[value] ? (names)[value] : "unknown")

const char *ibv_node_type_str(enum ibv_node_type node_type)
{
    /* In the enum's order, as in the lists below. */
    static const char *const names[] = {
        [IBV_NODE_CA] = "InfiniBand channel adapter",
        "InfiniBand switch",
        "InfiniBand router",
        "iWARP NIC",
        "usNIC",
        "usNIC UDP",
        "unspecified",
    };

    return NAME_IN(names, node_type);
}

const char *ibv_port_state_str(enum ibv_port_state port_state)
{
    static const char *const names[] = {
        "no state change (NOP)", "down", "init", "armed", "active", "active defer",
    };

    return NAME_IN(names, port_state);
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
    static const char *const names[] = {
        "CQ error",
        "local work queue catastrophic error",
        "invalid request local work queue error",
        "local access violation work queue error",
        "communication established",
        "send queue drained",
        "path migrated",
        "path migration request error",
        "local catastrophic error",
        "port active",
        "port error",
        "LID change",
        "P_Key change",
        "SM change",
        "SRQ catastrophic error",
        "SRQ limit reached",
        "last WQE reached",
        "client reregistration",
        "GID table change",
        "WQ fatal",
        "Device link speed change",
    };

    return NAME_IN(names, event);
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const names[] = {
        "success",
        "local length error",
        "local QP operation error",
        "local EE context operation error",
        "local protection error",
        "Work Request Flushed Error",
        "memory management operation error",
        "bad response error",
        "local access error",
        "remote invalid request error",
        "remote access error",
        "remote operation error",
        "transport retry counter exceeded",
        "RNR retry counter exceeded",
        "local RDD violation error",
        "remote invalid RD request",
        "aborted error",
        "invalid EE context number",
        "invalid EE context state",
        "fatal error",
        "response timeout error",
        "general error",
        "TM error",
        "TM software rendezvous",
    };

    return NAME_IN(names, status);
}

/* Only newer headers declare it. It names all of libibverbs' opcodes, offered here or not. */
const char *wr_opcode_str(enum ibv_wr_opcode opcode) __asm__("ibv_wr_opcode_str");

const char *wr_opcode_str(enum ibv_wr_opcode opcode)
{
    static const char *const names[] = {
        "rdma-write",
        "rdma-write-with-imm",
        "send",
        "send-with-imm",
        "rdma-read",
        "atomic-cmp-and-swp",
        "atomic-fetch-and-add",
        "local-inv",
        "bind-mw",
        "send-with-inv",
        "tso",
        "driver1",
        [IBV_WR_ATOMIC_WRITE - 1] = "flush",
        "atomic-write",
    };

    return NAME_IN(names, opcode);
}

enum rate_unit {
    MULTIPLE, /* of 2.5 Gb/s */
    MBPS,
};

/* 0 where a rate has no value in that unit. */
static const int rates[][2] = {
    [IBV_RATE_2_5_GBPS] = {1, 2500},       [IBV_RATE_5_GBPS] = {2, 5000},
    [IBV_RATE_10_GBPS] = {4, 10000},       [IBV_RATE_14_GBPS] = {0, 14062},
    [IBV_RATE_20_GBPS] = {8, 20000},       [IBV_RATE_25_GBPS] = {0, 25781},
    [IBV_RATE_28_GBPS] = {11, 28125},      [IBV_RATE_30_GBPS] = {12, 30000},
    [IBV_RATE_40_GBPS] = {16, 40000},      [IBV_RATE_50_GBPS] = {20, 53125},
    [IBV_RATE_56_GBPS] = {0, 56250},       [IBV_RATE_60_GBPS] = {24, 60000},
    [IBV_RATE_80_GBPS] = {32, 80000},      [IBV_RATE_100_GBPS] = {0, 103125},
    [IBV_RATE_112_GBPS] = {0, 112500},     [IBV_RATE_120_GBPS] = {48, 120000},
    [IBV_RATE_168_GBPS] = {0, 168750},     [IBV_RATE_200_GBPS] = {0, 206250},
    [IBV_RATE_300_GBPS] = {0, 309375},     [IBV_RATE_400_GBPS] = {160, 425000},
    [IBV_RATE_600_GBPS] = {240, 637500},   [IBV_RATE_800_GBPS] = {320, 850000},
    [IBV_RATE_1200_GBPS] = {480, 1275000},
};

static int rate_in(enum rate_unit unit, size_t rate)
{
    return rate < ARRAY_SIZE(rates) && rates[rate][unit] ? rates[rate][unit] : -1;
}

static enum ibv_rate rate_from(enum rate_unit unit, int value)
{
    for (size_t rate = 0; rate < ARRAY_SIZE(rates); rate++)
        if (rates[rate][unit] == value)
            return rate;
    return IBV_RATE_MAX;
}

int ibv_rate_to_mult(enum ibv_rate rate)
{
    return rate_in(MULTIPLE, rate);
}

int ibv_rate_to_mbps(enum ibv_rate rate)
{
    return rate_in(MBPS, rate);
}

enum ibv_rate mult_to_ibv_rate(int mult)
{
    return rate_from(MULTIPLE, mult);
}

enum ibv_rate mbps_to_ibv_rate(int mbps)
{
    return rate_from(MBPS, mbps);
}
