/*
 * The makings of a request that is sure to fail. No number is an invalid key on every device, but
 * every device must refuse a key from another PD; and if one did not, the region is a byte that
 * means nothing and cannot be written.
 */
#include "daemon/device/ibverbs/backend.h"

#define FIRST_MULTICAST_LID 0xc000

static unsigned char unused_byte;

int ibverbs_decoy_init(struct ibverbs_context *context, struct error *error)
{
    struct ibverbs_decoy *decoy = &context->decoy;
    int result = verbs_create(decoy->pd, ibv_alloc_pd(context->verbs));

    if (result < 0)
        return ibverbs_explain(context->base.device, result, error, "allocate a PD");
    result = verbs_create(decoy->mr,
                          ibv_reg_mr_iova2(decoy->pd, &unused_byte, 1, (uintptr_t)&unused_byte, 0));
    return ibverbs_explain_registration(context->base.device, result, 1, error);
}

void ibverbs_decoy_deinit(struct ibverbs_decoy *decoy)
{
    if (decoy->ah)
        ibv_destroy_ah(decoy->ah);
    if (decoy->mr)
        ibv_dereg_mr(decoy->mr);
    if (decoy->pd)
        ibv_dealloc_pd(decoy->pd);
}

struct ibv_sge ibverbs_decoy_sge(const struct ibverbs_context *context, uint32_t length)
{
    return (struct ibv_sge){
        .addr = (uintptr_t)&unused_byte,
        .length = length,
        .lkey = context->decoy.mr->lkey,
    };
}

/*
 * Providers follow the AH of every request on a UD QP. Nothing is ever sent to this one; it is a
 * multicast address because those need no neighbour lookup, so the loop can make it.
 */
struct ibv_ah *ibverbs_decoy_ah(struct ibverbs_context *context)
{
    struct ibverbs_decoy *decoy = &context->decoy;
    struct ibv_ah_attr attr = {
        .grh.dgid.raw = {0xff, 0x02, [15] = 1},
        .dlid = FIRST_MULTICAST_LID,
        .is_global = 1,
    };

    while (!decoy->ah && attr.port_num < context->attributes.orig_attr.phys_port_cnt) {
        attr.port_num++;
        decoy->ah = ibv_create_ah(decoy->pd, &attr);
    }
    return decoy->ah;
}
