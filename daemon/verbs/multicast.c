/* The groups that a QP is attached to, which it must leave before it can be destroyed. */
#include "daemon/verbs/qp.h"
#include "daemon/verbs/verbs.h"
#include "proto/convert.h"

#include <stdlib.h>
#include <string.h>

/* They are all detached in one step of a cascade. */
#define MAX_GROUPS_PER_QP 256

struct group {
    struct list link;
    union ibv_gid gid;
    uint16_t lid;
    bool detached;
};

static void forget(struct qp *qp, struct group *group)
{
    list_remove(&group->link);
    account_refund(qp->object.client->account, RESOURCE_MULTICAST_GROUPS, 1);
    free(group);
}

static int detach(struct qp *qp, struct group *group, struct error *error)
{
    int result = qp->object.context->ops->detach_mcast(qp->hw, &group->gid, group->lid, error);

    group->detached = result == 0;
    return result;
}

bool multicast_is_attached(const struct qp *qp)
{
    return !list_is_empty(&qp->groups);
}

int multicast_detach_all(struct qp *qp, struct error *error)
{
    list_for_each_safe (group, &qp->groups, struct group, link) {
        int result = detach(qp, group, error);

        if (result < 0)
            return result;
    }
    return 0;
}

void multicast_forget_detached(struct qp *qp)
{
    list_for_each_safe (group, &qp->groups, struct group, link)
        if (group->detached)
            forget(qp, group);
}

void multicast_forget_all(struct qp *qp)
{
    list_for_each_safe (group, &qp->groups, struct group, link)
        forget(qp, group);
}

struct membership {
    struct qp *qp;
    struct group wanted, *found;
    size_t count;
};

static int find_membership(struct call *call, const Verbsd__Multicast *request,
                           struct membership *membership)
{
    int result = call_find(call, request->qp, KIND_QP, &membership->qp);

    if (result < 0)
        return result;
    if (!gid_from_bytes(request->gid, &membership->wanted.gid) || request->lid > UINT16_MAX)
        return refuse(&call->error, EINVAL, "a group has a GID of 16 bytes and a LID of 16 bits");
    if (membership->qp->type != IBV_QPT_UD)
        return refuse(&call->error, EINVAL, "only UD QPs can join multicast groups");
    membership->wanted.lid = request->lid;
    list_for_each (group, &membership->qp->groups, struct group, link) {
        membership->count++;
        if (group->lid == request->lid &&
            memcmp(group->gid.raw, membership->wanted.gid.raw, sizeof(group->gid.raw)) == 0)
            membership->found = group;
    }
    return 0;
}

static int attach_on_device(struct call *call)
{
    struct qp *qp = call->subject;
    struct group *group = call->saved.group;
    int result =
        qp->object.context->ops->attach_mcast(qp->hw, &group->gid, group->lid, &call->error);

    group->detached = result < 0;
    return result;
}

static int detach_on_device(struct call *call)
{
    return detach(call->subject, call->saved.group, &call->error);
}

static int note_membership(struct call *call, int result)
{
    multicast_forget_detached(call->subject);
    return result;
}

static int change_membership(struct call *call, struct qp *qp, struct group *group, call_work *work)
{
    call->subject = qp;
    call->saved.group = group;
    return call_run_paused(call, qp->object.context, NULL, work, note_membership);
}

int serve_attach_mcast(struct call *call, const Verbsd__Multicast *request)
{
    struct membership membership = {0};
    int result = find_membership(call, request, &membership);
    struct qp *qp = membership.qp;
    struct group *group;

    if (result < 0 || membership.found)
        return result;
    if (membership.count >= MAX_GROUPS_PER_QP)
        return refuse(&call->error, ENOMEM, "a QP can join at most %d multicast groups",
                      MAX_GROUPS_PER_QP);
    group = malloc(sizeof(*group));
    if (!group)
        return refuse_no_memory(&call->error);
    result = client_charge(call->client, RESOURCE_MULTICAST_GROUPS, 1, &call->error);
    if (result < 0) {
        free(group);
        return result;
    }
    *group = membership.wanted;
    list_append(&qp->groups, &group->link);
    return change_membership(call, qp, group, attach_on_device);
}

int serve_detach_mcast(struct call *call, const Verbsd__Multicast *request)
{
    struct membership membership = {0};
    int result = find_membership(call, request, &membership);

    if (result < 0)
        return result;
    if (!membership.found)
        return refuse(&call->error, EINVAL, "the QP is not attached to that multicast group");
    return change_membership(call, membership.qp, membership.found, detach_on_device);
}
