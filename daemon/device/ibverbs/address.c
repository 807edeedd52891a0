/* Ports, address handles and multicast groups. */
#include "daemon/device/ibverbs/backend.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SERVICE_LEVEL 15
#define MAX_FLOW_LABEL 0xfffffU

int ibverbs_check_port(const struct ibverbs_context *context, uint8_t port, struct error *error)
{
    unsigned count = context->attributes.orig_attr.phys_port_cnt;

    if (port < 1 || port > count)
        return refuse(error, EINVAL, "%s has no port %u; its ports are 1 to %u",
                      context->base.device->name, port, count);
    return 0;
}

/* Providers shift these into place beside other fields, unmasked. */
int ibverbs_check_address(const struct ibverbs_context *context, const struct ibv_ah_attr *attr,
                          struct error *error)
{
    if (attr->sl > MAX_SERVICE_LEVEL)
        return refuse(error, EINVAL, "service level %u is above %u", attr->sl, MAX_SERVICE_LEVEL);
    if (attr->is_global && attr->grh.flow_label > MAX_FLOW_LABEL)
        return refuse(error, EINVAL, "flow label %#x has more than 20 bits", attr->grh.flow_label);
    return ibverbs_check_port(context, attr->port_num, error);
}

int ibverbs_explain_address(const struct ibverbs_context *context, const struct ibv_ah_attr *attr,
                            struct error *error)
{
    const char *name = context->base.device->name;
    struct ibv_port_attr port;
    struct ibv_gid_entry entry;

    if (attr->is_global) {
        if (ibv_query_gid_ex(context->verbs, attr->port_num, attr->grh.sgid_index, &entry, 0) != 0)
            return refuse(error, EINVAL, "port %u of %s has no GID at sgid_index %u",
                          attr->port_num, name, attr->grh.sgid_index);
    } else if (ibv_query_port(context->verbs, attr->port_num, &port) == 0 &&
               port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        return refuse(error, EINVAL,
                      "port %u of %s is Ethernet, so an address needs is_global and a GID",
                      attr->port_num, name);
    }
    return 0;
}

int ibverbs_create_ah(struct device_pd *pd, const struct ibv_ah_attr *attr, struct device_ah **made,
                      struct error *error)
{
    struct ibverbs_context *context = context_of(pd->context);
    struct ibv_ah_attr copy = *attr;
    struct ibverbs_ah *ah;
    int result = ibverbs_check_address(context, attr, error);

    if (result < 0)
        return result;
    ah = calloc(1, sizeof(*ah));
    if (!ah)
        return refuse_no_memory(error);
    result = verbs_create(ah->object.ah, ibv_create_ah(pd_of(pd)->object.pd, &copy));
    if (result < 0) {
        free(ah);
        if (result != -EIO && ibverbs_explain_address(context, attr, error) < 0)
            return result;
        return ibverbs_explain(pd->context->device, result, error, "create the address handle");
    }
    ibverbs_object_add(context, &ah->object, KIND_AH);
    ah->base.context = pd->context;
    *made = &ah->base;
    return 0;
}

int ibverbs_destroy_ah(struct device_ah *ah, struct error *error)
{
    /* The batch may point to it. */
    ibverbs_submit_batch(context_of(ah->context));
    return ibverbs_object_destroy(ah->context, &ah_of(ah)->object, error);
}

/* RoCE names IPv4 groups by mapped addresses. */
static bool is_multicast(const union ibv_gid *gid)
{
    struct in6_addr address;

    memcpy(&address, gid->raw, sizeof(address));
    return IN6_IS_ADDR_MULTICAST(&address) ||
           (IN6_IS_ADDR_V4MAPPED(&address) && IN_MULTICAST(ntohl(address.s6_addr32[3])));
}

int ibverbs_attach_mcast(struct device_qp *qp, const union ibv_gid *gid, uint16_t lid,
                         struct error *error)
{
    struct ibv_qp *verbs = qp_of(qp)->object.qp;

    if (!is_multicast(gid))
        return refuse(error, EINVAL,
                      "a multicast GID starts with ff, or maps an IPv4 multicast address");
    return ibverbs_explain(qp->context->device, verbs_status(ibv_attach_mcast(verbs, gid, lid)),
                           error, "attach QP %u to the multicast group with LID %#x", qp->qp_num,
                           lid);
}

int ibverbs_detach_mcast(struct device_qp *qp, const union ibv_gid *gid, uint16_t lid,
                         struct error *error)
{
    int result = verbs_status(ibv_detach_mcast(qp_of(qp)->object.qp, gid, lid));

    if (result == -EIO) /* it left the group when the device went */
        return 0;
    return ibverbs_explain(qp->context->device, result, error,
                           "detach QP %u from the multicast group with LID %#x", qp->qp_num, lid);
}
