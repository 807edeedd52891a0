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
    if (decoy->mw)
        ibv_dealloc_mw(decoy->mw);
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
static struct ibv_ah *get_ah(struct ibverbs_context *context)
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

/* An invalidation waits for all earlier work, and then fails, as its window is of type 1. */
static bool make_patient_decoy(struct ibverbs_decoy *decoy, struct ibv_send_wr *request)
{
    if (!decoy->mw)
        decoy->mw = ibv_alloc_mw(decoy->pd, IBV_MW_TYPE_1);
    if (!decoy->mw)
        return false;
    request->opcode = IBV_WR_LOCAL_INV;
    request->invalidate_rkey = decoy->mw->rkey;
    return true;
}

bool ibverbs_decoy_send(struct ibverbs_qp *qp, struct ibv_send_wr *request, struct ibv_sge *sge)
{
    struct ibverbs_context *context = context_of(qp->base.context);
    enum ibv_qp_type type = qp->object.qp->qp_type;

    *request = (struct ibv_send_wr){
        .wr_id = request->wr_id,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = sge,
    };
    if (type == IBV_QPT_RC && context->driver->hasty_errors &&
        make_patient_decoy(&context->decoy, request))
        return true;
    *sge = ibverbs_decoy_sge(context, 1);
    request->num_sge = 1;
    if (type != IBV_QPT_UD)
        return true;
    request->wr.ud.ah = get_ah(context);
    return request->wr.ud.ah != NULL;
}
