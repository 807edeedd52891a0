/* One step of a request on its way from a requester to a responder. */
#pragma once

#include "daemon/device/soft/queues.h"
#include "daemon/device/soft/spans.h"

struct soft_message {
    struct soft_qp *requester;
    const struct soft_send *send;
    uint64_t length;
    struct soft_spans local; /* the requester's memory; empty if a read's lkey is bad */

    /* What came of it. */
    uint64_t bytes_copied;
    unsigned spans_touched;    /* on the responder's side */
    enum ibv_wc_status status; /* for the requester; with SOFT_FAILED, like `fault` */
    struct soft_fault fault;
    bool failed_locally; /* for its own memory, of which even an unreliable requester hears */
};

enum soft_outcome {
    SOFT_DONE,
    SOFT_PARTLY_DONE,
    SOFT_COPYING, /* a worker has a slice, and the QP is woken afterwards */
    SOFT_BLOCKED,
    SOFT_FAILED,
};

#define SOFT_UNMAPPED_TEXT "nothing is mapped at that part of the on-demand region"

/* Fills in the status and a public reason, and evaluates to SOFT_FAILED. */
#define soft_fail_message(message, wc_status, ...)                                                 \
    ((message)->status = (wc_status), (void)soft_fault_public(&(message)->fault, __VA_ARGS__),     \
     SOFT_FAILED)

/* What a slice that is not done means for its requester, if it is for that one's memory. */
static inline enum soft_outcome soft_local_outcome(struct soft_message *message,
                                                   enum copy_status status)
{
    if (status == COPY_PENDING)
        return SOFT_COPYING;
    message->failed_locally = true;
    if (status == COPY_NO_MEMORY)
        return soft_fail_message(message, IBV_WC_GENERAL_ERR, "the daemon is out of memory");
    if (status == COPY_EXITED)
        return soft_fail_message(message, IBV_WC_WR_FLUSH_ERR, "its process has exited");
    return soft_fail_message(message, IBV_WC_LOC_PROT_ERR, SOFT_UNMAPPED_TEXT);
}

/* Carries a message of an RC, UC or XRC QP to its peer, with the retries that its type has. */
enum soft_outcome soft_send_connected(struct soft_message *message);

/* Carries a message of a UD QP to one QP or to a group, or loses it. */
enum soft_outcome soft_send_datagram(struct soft_message *message);

/*
 * Acts on a message at a responder that is connected to its requester. SOFT_BLOCKED means that it
 * has no receive, and then `*srq` is the SRQ that is empty, or NULL.
 */
enum soft_outcome soft_respond(struct soft_qp *responder, struct soft_message *message,
                               struct soft_srq **srq);
