#include "daemon/device/soft/ready.h"

void soft_make_ready(struct soft_qp *qp)
{
    if (!qp->owner || list_is_linked(&qp->ready_link))
        return;
    list_append(&qp->owner->ready_qps, &qp->ready_link);
    if (!list_is_linked(&qp->owner->ready_link))
        list_append(&qp->device->ready_owners, &qp->owner->ready_link);
}

void soft_make_idle(struct soft_qp *qp)
{
    if (!list_is_linked(&qp->ready_link))
        return;
    list_remove(&qp->ready_link);
    if (list_is_empty(&qp->owner->ready_qps))
        list_remove(&qp->owner->ready_link);
}

void soft_wake_peer(const struct soft_qp *qp)
{
    struct soft_qp *peer = numbers_find(&qp->device->qps, qp->attr.dest_qp_num);

    if (peer && peer->wait != SOFT_NOT_WAITING && peer->attr.dest_qp_num == qp->number)
        soft_make_ready(peer);
}

void soft_wake_srq_waiters(struct soft_srq *srq, unsigned count)
{
    for (; count > 0 && !list_is_empty(&srq->waiters); count--)
        soft_make_ready(container_of(list_shift(&srq->waiters), struct soft_qp, waiter_link));
    if (list_is_empty(&srq->waiters))
        list_remove(&srq->stocked_link);
}

bool soft_keep_waiting(struct soft_qp *qp, enum soft_wait wait, uint64_t patience_ns)
{
    struct soft_device *device = qp->device;

    if (qp->wait != wait) {
        soft_stop_waiting(qp);
        qp->wait = wait;
        qp->give_up.deadline_ns = UINT64_MAX;
        if (patience_ns != UINT64_MAX)
            timer_start(&device->timers, &qp->give_up, device->now_ns + patience_ns);
    }
    return device->now_ns < qp->give_up.deadline_ns;
}

void soft_stop_waiting(struct soft_qp *qp)
{
    if (qp->wait == SOFT_NOT_WAITING)
        return;
    qp->wait = SOFT_NOT_WAITING;
    timer_stop(&qp->device->timers, &qp->give_up);
    list_remove(&qp->waiter_link);
}
