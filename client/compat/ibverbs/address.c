/* Address handles. */
#include "client/compat/ibverbs/object.h"

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct ah *ah = object_new(pd->context, sizeof(*ah));
    verbsd_ah handle;
    int result;

    if (!ah)
        return NULL;
    result = verbsd_create_ah(ah->object.verbsd, handle_of(pd, pd), attr, &handle);
    if (result < 0)
        return object_refused(&ah->object, result);
    ah->ibv = (struct ibv_ah){
        .context = pd->context,
        .pd = pd,
        .handle = object_bind(&ah->object, handle.id),
    };
    object_set_domain(&ah->object, pd);
    return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return object_destroy(&wrapper_of(ah, ah)->object);
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port_num, struct ibv_wc *wc,
                        struct ibv_grh *grh, struct ibv_ah_attr *ah_attr)
{
    return as_minus_one(verbsd_ah_attr_from_wc(verbsd_of(context), context_of(context)->handle,
                                               port_num, wc, grh, ah_attr));
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
                                     uint8_t port_num)
{
    struct ibv_ah_attr attr;

    if (ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attr) < 0)
        return NULL;
    return ibv_create_ah(pd, &attr);
}
