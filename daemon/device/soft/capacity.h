/* The sizes and counts that soft0 offers. docs/soft0.md lists them for users. */
#pragma once

#include <stdint.h>

#define SOFT_MAX_MESSAGE (UINT64_C(1) << 31)
#define SOFT_MTU_BYTES 4096
#define SOFT_MAX_SGE 32
#define SOFT_MAX_INLINE 1024
#define SOFT_MAX_WR 32768
#define SOFT_MAX_CQE ((1 << 22) - 1)
#define SOFT_MAX_RD_ATOMIC 16
#define SOFT_COMP_VECTORS 1

/* Over all contexts. Those that have numbers stay well below the 2^24 of a table. */
#define SOFT_MAX_PD (1 << 24)
#define SOFT_MAX_MR (1 << 22)
#define SOFT_MAX_MW (1 << 22)
#define SOFT_MAX_AH (1 << 24)
#define SOFT_MAX_CQ (1 << 22)
#define SOFT_MAX_QP (1 << 20)
#define SOFT_MAX_SRQ (1 << 20)
#define SOFT_MAX_XRCD (1 << 20)

/* The first two bound the time of one multicast send, and of destroying one QP. */
#define SOFT_MAX_GROUP_MEMBERS 128
#define SOFT_MAX_GROUPS_PER_QP 1024
#define SOFT_MAX_ATTACHMENTS (1 << 20)
