#include "daemon/device/software/multicast.h"

#include <arpa/inet.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_MULTICAST_LID 0xc000
#define LAST_MULTICAST_LID 0xfffe

struct soft_group {
    union ibv_gid gid; /* first, so that a group serves as its own key */
    struct list members;
    unsigned member_count;
    void *membership; /* the link's */
};

struct gid_text {
    char text[INET6_ADDRSTRLEN];
};

static const char *format_gid(const union ibv_gid *gid, struct gid_text *buffer)
{
    return inet_ntop(AF_INET6, gid->raw, buffer->text, sizeof(buffer->text));
}

static int compare_gids(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(union ibv_gid));
}

static struct soft_group *find_group(struct soft_device *device, const union ibv_gid *gid)
{
    struct soft_group **found = tfind(gid, &device->groups, compare_gids);

    return found ? *found : NULL;
}

static void free_group(struct soft_device *device, struct soft_group *group)
{
    if (group->membership)
        device->link->leave_group(group->membership);
    tdelete(group, &device->groups, compare_gids);
    free(group);
}

static int add_group(struct soft_device *device, const union ibv_gid *gid,
                     struct soft_group **added, struct error *error)
{
    struct soft_group *group = calloc(1, sizeof(*group));
    int result = 0;

    if (!group)
        return refuse_no_memory(error);
    group->gid = *gid;
    list_init(&group->members);
    if (!tsearch(group, &device->groups, compare_gids))
        result = refuse_no_memory(error);
    else if (device->link->join_group)
        result = device->link->join_group(device, gid, &group->membership, error);
    if (result < 0)
        free_group(device, group);
    else
        *added = group;
    return result;
}

static struct soft_attachment *find_attachment(struct soft_group *group, const struct soft_qp *qp)
{
    if (!group)
        return NULL;
    list_for_each (attachment, &group->members, struct soft_attachment, group_link) {
        if (attachment->qp == qp)
            return attachment;
    }
    return NULL;
}

static int check_group(const union ibv_gid *gid, uint16_t lid, struct error *error)
{
    struct gid_text buffer;

    if (gid->raw[0] != 0xff)
        return refuse(error, EINVAL, "GID %s is not a multicast GID, which starts with ff",
                      format_gid(gid, &buffer));
    if (lid < FIRST_MULTICAST_LID || lid > LAST_MULTICAST_LID)
        return refuse(error, EINVAL, "LID 0x%x is not a multicast LID, from 0x%x to 0x%x", lid,
                      FIRST_MULTICAST_LID, LAST_MULTICAST_LID);
    return 0;
}

static int check_room(const struct soft_qp *qp, const struct soft_group *group, struct error *error)
{
    if (group && group->member_count == SOFT_MAX_GROUP_MEMBERS)
        return refuse(error, ENOMEM, "the group already has its maximum of %d QPs",
                      SOFT_MAX_GROUP_MEMBERS);
    if (qp->device->attachment_count == SOFT_MAX_ATTACHMENTS)
        return refuse(error, ENOMEM, "%s already has its maximum of %d multicast attachments",
                      qp->device->base.name, SOFT_MAX_ATTACHMENTS);
    return 0;
}

int soft_attach_mcast(struct device_qp *qp, const union ibv_gid *gid, uint16_t lid,
                      struct error *error)
{
    struct soft_qp *pair = soft_qp_of(qp);
    struct soft_group *group = find_group(pair->device, gid);

    if (!pair->device->link->join_group && check_group(gid, lid, error) < 0)
        return -EINVAL;
    if (find_attachment(group, pair))
        return 0;
    if (check_room(pair, group, error) < 0)
        return -ENOMEM;

    struct soft_attachment *attachment = malloc(sizeof(*attachment));
    int result = attachment ? 0 : refuse_no_memory(error);

    if (result == 0 && !group)
        result = add_group(pair->device, gid, &group, error);
    if (result < 0) {
        free(attachment);
        return result;
    }
    *attachment = (struct soft_attachment){.qp = pair, .group = group, .lid = lid};
    list_append(&group->members, &attachment->group_link);
    list_append(&pair->attachments, &attachment->qp_link);
    group->member_count++;
    pair->device->attachment_count++;
    return 0;
}

static void detach(struct soft_attachment *attachment)
{
    struct soft_group *group = attachment->group;
    struct soft_device *device = attachment->qp->device;

    list_remove(&attachment->group_link);
    list_remove(&attachment->qp_link);
    device->attachment_count--;
    free(attachment);
    if (--group->member_count == 0)
        free_group(device, group);
}

int soft_detach_mcast(struct device_qp *qp, const union ibv_gid *gid, uint16_t lid,
                      struct error *error)
{
    struct soft_qp *pair = soft_qp_of(qp);
    struct soft_attachment *attachment = find_attachment(find_group(pair->device, gid), pair);
    struct gid_text buffer;

    if (!attachment || attachment->lid != lid)
        return refuse(error, EINVAL, "QP %u is not attached to group %s with LID 0x%x",
                      pair->number, format_gid(gid, &buffer), lid);
    detach(attachment);
    return 0;
}

void soft_detach_all(struct soft_qp *qp)
{
    list_for_each_safe (attachment, &qp->attachments, struct soft_attachment, qp_link)
        detach(attachment);
}

struct list *soft_group_members(struct soft_device *device, const union ibv_gid *gid)
{
    struct soft_group *group = find_group(device, gid);

    return group ? &group->members : NULL;
}
