/*
 * The path between two connected QPs, and the retries of the reliable ones. Nothing is lost on this
 * path, so a requester does not repeat itself: it sleeps until its peer changes or gets a receive,
 * and gives up when hardware would have used up its retries.
 */
#include "daemon/device/soft/message.h"
#include "daemon/device/soft/port.h"
#include "daemon/device/soft/ready.h"
#include "proto/names.h"

#define ENDLESS_RNR_RETRY 7
#define TIMEOUT_UNIT_NS UINT64_C(4096)
#define RNR_TIMER_UNIT_NS UINT64_C(10000)

static enum ibv_qp_type responder_type(const struct soft_qp *requester)
{
    return requester->type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : requester->type;
}

/* A QP hears only the one that it names itself, so a stranger cannot reach it. */
static bool answers(const struct soft_qp *peer, const struct soft_qp *requester)
{
    return requester->route_arrives && peer && peer->attr.dest_qp_num == requester->number &&
           peer->type == responder_type(requester) && soft_qp_can_receive(peer) &&
           (peer->route_arrives || !soft_qp_is_reliable(requester));
}

static void explain_silence(const struct soft_qp *peer, const struct soft_qp *requester,
                            struct error *why)
{
    if (!requester->route_arrives)
        soft_explain_route(&requester->attr.ah_attr, why);
    else if (!peer)
        error_format(why, "it does not exist, or was destroyed");
    else if (peer->owner != requester->owner && peer->attr.dest_qp_num != requester->number)
        error_format(why, "it is not connected to this QP");
    else if (peer->type != responder_type(requester))
        error_format(why, "its type is %s, not %s", qp_type_name(peer->type),
                     qp_type_name(responder_type(requester)));
    else if (!soft_qp_can_receive(peer))
        error_format(why, "it is in %s", qp_state_name(peer->state));
    else if (peer->attr.dest_qp_num != requester->number)
        error_format(why, "it is connected to QP %u", peer->attr.dest_qp_num);
    else
        error_format(why, "its own ah_attr has a wrong LID or GID, so its answers are lost");
}

static double milliseconds(uint64_t ns)
{
    return (double)ns / (double)NS_PER_MS;
}

static enum soft_outcome await_answer(const struct soft_qp *peer, struct soft_message *message)
{
    struct soft_qp *qp = message->requester;
    uint64_t period_ns = TIMEOUT_UNIT_NS << qp->attr.timeout;
    unsigned tries = qp->attr.retry_cnt + 1U;
    struct error why;

    if (soft_keep_waiting(qp, SOFT_WAITING_FOR_ANSWER,
                          qp->attr.timeout == 0 ? UINT64_MAX : tries * period_ns))
        return SOFT_BLOCKED;
    explain_silence(peer, qp, &why);
    return soft_fail_message(message, IBV_WC_RETRY_EXC_ERR,
                             "QP %u did not answer QP %u in %u x %.3f ms: %s", qp->attr.dest_qp_num,
                             qp->number, tries, milliseconds(period_ns), why.text);
}

/* Codes 1 to 31 stand for 1, 2, 3, 4, 6, 8, 12, ... units; 0 continues the series as 32. */
static uint64_t rnr_delay_ns(unsigned code)
{
    if (code == 1)
        return RNR_TIMER_UNIT_NS;
    if (code == 0)
        code = 32;
    return (2 + code % 2) * RNR_TIMER_UNIT_NS << (code / 2 - 1);
}

static enum soft_outcome await_receive(const struct soft_qp *peer, struct soft_srq *srq,
                                       struct soft_message *message)
{
    struct soft_qp *qp = message->requester;
    uint64_t delay_ns = rnr_delay_ns(peer->attr.min_rnr_timer);
    unsigned retries = qp->attr.rnr_retry;

    if (!soft_keep_waiting(qp, SOFT_WAITING_FOR_RECEIVE,
                           retries == ENDLESS_RNR_RETRY ? UINT64_MAX : retries * delay_ns))
        return soft_fail_message(message, IBV_WC_RNR_RETRY_EXC_ERR,
                                 "QP %u had no receive posted%s for %s from QP %u, whose rnr_retry "
                                 "of %u lasts %u x %.2f ms",
                                 peer->number, srq ? " to its SRQ" : "",
                                 wr_opcode_name(message->send->opcode), qp->number, retries,
                                 retries, milliseconds(delay_ns));
    list_remove(&qp->waiter_link);
    if (srq)
        list_append(&srq->waiters, &qp->waiter_link);
    return SOFT_BLOCKED;
}

enum soft_outcome soft_send_connected(struct soft_message *message)
{
    struct soft_qp *qp = message->requester;
    struct soft_qp *peer = numbers_find(&qp->device->qps, qp->attr.dest_qp_num);
    struct soft_srq *empty_srq = NULL;

    if (!answers(peer, qp))
        return soft_qp_is_reliable(qp) ? await_answer(peer, message) : SOFT_DONE;

    enum soft_outcome outcome = soft_respond(peer, message, &empty_srq);

    /* An unreliable requester never hears what became of its message. */
    if (!soft_qp_is_reliable(qp))
        return outcome == SOFT_PARTLY_DONE || outcome == SOFT_COPYING || message->failed_locally
                   ? outcome
                   : SOFT_DONE;
    return outcome == SOFT_BLOCKED ? await_receive(peer, empty_srq, message) : outcome;
}
