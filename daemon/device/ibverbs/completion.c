/* Completion queues, and what happens to a completion on its way to the daemon. */
#include "daemon/device/ibverbs/backend.h"

#include <stdlib.h>
#include <string.h>

#define TIMESTAMP_FLAGS                                                                            \
    (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
/* mlx4 keeps a timestamp where these would be, and refuses a CQ that asks for both. */
#define DISPLACED_FLAGS (IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL)
#define OFFERED_RESULT_FLAGS (IBV_WC_GRH | IBV_WC_WITH_IMM | IBV_WC_WITH_INV)

/* Room for the completions of window work that the client did not signal. */
#define SPARE_ENTRIES 64U
#define POLL_CHUNK 16U

/* Returns how many spare entries fit beside `cqe`. */
static int check_size(const struct ibverbs_context *context, uint32_t cqe, struct error *error)
{
    uint32_t most = (uint32_t)context->attributes.orig_attr.max_cqe;

    if (cqe < 1 || cqe > most)
        return refuse(error, EINVAL, "a CQ on %s has 1 to %u entries, not %u",
                      context->base.device->name, most, cqe);
    return (int)MIN(SPARE_ENTRIES, most - cqe);
}

static int check_features(const struct ibverbs_context *context, const struct device_cq_attr *attr,
                          struct error *error)
{
    const char *name = context->base.device->name;

    if ((attr->wc_flags & TIMESTAMP_FLAGS) && !context->attributes.completion_timestamp_mask)
        return refuse(error, EOPNOTSUPP, "%s has no completion timestamps", name);
    if (attr->comp_vector >= (uint32_t)context->verbs->num_comp_vectors)
        return refuse(error, EINVAL, "%s has %d completion vectors, so none is number %u", name,
                      context->verbs->num_comp_vectors, attr->comp_vector);
    return 0;
}

/* A plain CQ has every standard field, so the extended verbs are used only when they add one. */
static struct ibv_cq *create_verbs_cq(const struct ibverbs_context *context, struct ibverbs_cq *cq,
                                      const struct device_cq_attr *attr)
{
    struct ibv_cq_init_attr_ex init = {
        .cqe = attr->cqe + cq->spare,
        .cq_context = cq,
        .channel = context->channel,
        .comp_vector = attr->comp_vector,
        .wc_flags = IBV_WC_STANDARD_FLAGS | cq->fields,
    };
    struct ibv_cq_ex *extended;

    if (!cq->fields)
        return ibv_create_cq(context->verbs, (int)init.cqe, cq, init.channel,
                             (int)init.comp_vector);
    extended = ibv_create_cq_ex(context->verbs, &init);
    if (!extended && errno == EOPNOTSUPP && !(attr->wc_flags & DISPLACED_FLAGS)) {
        init.wc_flags &= ~(uint64_t)DISPLACED_FLAGS;
        extended = ibv_create_cq_ex(context->verbs, &init);
    }
    cq->fields = init.wc_flags;
    return extended ? ibv_cq_ex_to_cq(extended) : NULL;
}

int ibverbs_create_cq(struct device_context *base, const struct device_cq_attr *attr, void *user,
                      struct device_cq **made, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    struct ibverbs_cq *cq;
    int result = check_features(context, attr, error);

    if (result == 0)
        result = check_size(context, attr->cqe, error);
    if (result < 0)
        return result;
    cq = calloc(1, sizeof(*cq));
    if (!cq)
        return refuse_no_memory(error);
    cq->spare = (unsigned)result;
    cq->fields = attr->wc_flags & TIMESTAMP_FLAGS;
    result = verbs_create(cq->object.cq, create_verbs_cq(context, cq, attr));
    if (result < 0) {
        free(cq);
        return ibverbs_explain(base->device, result, error,
                               "create a CQ of %u entries with fields %#jx", attr->cqe,
                               (uintmax_t)attr->wc_flags);
    }
    cq->base = (struct device_cq){base, user};
    list_init(&cq->refused);
    list_init(&cq->reported);
    ibverbs_object_add(context, &cq->object, KIND_CQ);
    *made = &cq->base;
    return 0;
}

int ibverbs_resize_cq(struct device_cq *base, uint32_t cqe, struct error *error)
{
    struct ibverbs_cq *cq = cq_of(base);
    int spare = check_size(context_of(base->context), cqe, error), result;

    if (spare < 0)
        return spare;
    result = verbs_status(ibv_resize_cq(cq->object.cq, (int)cqe + spare));
    if (result == 0)
        cq->spare = (unsigned)spare;
    return ibverbs_explain(base->context->device, result, error, "resize the CQ to %u entries",
                           cqe);
}

int ibverbs_destroy_cq(struct device_cq *base, struct error *error)
{
    struct ibverbs_cq *cq = cq_of(base);
    int result = ibverbs_object_release(context_of(base->context), &cq->object, error);

    if (result < 0)
        return result;
    ibverbs_tracked_free_all(&cq->refused);
    ibverbs_tracked_free_all(&cq->reported);
    ibverbs_object_free(&cq->object);
    return 0;
}

int ibverbs_req_notify_cq(struct device_cq *base, bool solicited_only)
{
    cq_of(base)->armed = true;
    return verbs_status(ibv_req_notify_cq(cq_of(base)->object.cq, solicited_only));
}

void ibverbs_complete_refused(struct ibverbs_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                              const char *reason)
{
    struct device_context *context = qp->base.context;
    struct ibverbs_tracked *tracked = ibverbs_tracked_new(wr_id, status, reason);

    if (!tracked) {
        struct device_event event = {
            .type = IBV_EVENT_QP_FATAL,
            .user = qp->base.user,
            .reason = "a completion was lost because the daemon is out of memory",
        };

        context->callbacks->async_event(context->user, &event);
        return;
    }
    tracked->qp_num = qp->base.qp_num;
    list_append(&qp->send_cq->refused, &tracked->link);
    if (qp->send_cq->armed)
        ibverbs_cq_notified(qp->send_cq);
}

static int read_plain(struct ibverbs_cq *cq, unsigned count, struct device_wc *completions)
{
    struct ibv_wc found[POLL_CHUNK];
    int result;

    /* Providers write only the fields that apply, and mlx4 may add to wc_flags as it finds it. */
    memset(found, 0, count * sizeof(*found));
    result = ibv_poll_cq(cq->object.cq, (int)count, found);
    for (int i = 0; i < result; i++)
        completions[i] = (struct device_wc){.wc = found[i]};
    return result < 0 ? -EIO : result;
}

static bool has_length(enum ibv_wc_opcode opcode)
{
    for (size_t i = 0; i < ARRAY_SIZE(work_opcodes); i++)
        if (work_opcodes[i].completion == opcode && work_is(i, WORK_READS))
            return true;
    return opcode & IBV_WC_RECV;
}

/* A reader gives what the device's entry holds, even where its field does not apply. */
static struct device_wc read_current(struct ibv_cq_ex *cq, uint64_t fields)
{
    struct device_wc completion = {.wc = {.wr_id = cq->wr_id, .status = cq->status}};
    struct ibv_wc *wc = &completion.wc;

    wc->qp_num = ibv_wc_read_qp_num(cq);
    if (wc->status != IBV_WC_SUCCESS) {
        wc->vendor_err = ibv_wc_read_vendor_err(cq);
        return completion;
    }
    wc->opcode = ibv_wc_read_opcode(cq);
    wc->wc_flags = ibv_wc_read_wc_flags(cq);
    if (has_length(wc->opcode))
        wc->byte_len = ibv_wc_read_byte_len(cq);
    if (wc->opcode & IBV_WC_RECV) {
        if (wc->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))
            wc->imm_data = ibv_wc_read_imm_data(cq);
        if (fields & DISPLACED_FLAGS) {
            wc->slid = (uint16_t)ibv_wc_read_slid(cq);
            wc->sl = ibv_wc_read_sl(cq);
        }
        wc->src_qp = ibv_wc_read_src_qp(cq);
        wc->dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
    }
    if (fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
        completion.timestamp = ibv_wc_read_completion_ts(cq);
    if (fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
        completion.wallclock_ns = ibv_wc_read_completion_wallclock_ns(cq);
    return completion;
}

static int read_timed(struct ibverbs_cq *cq, unsigned count, struct device_wc *completions)
{
    struct ibv_cq_ex *extended = (struct ibv_cq_ex *)cq->object.cq;
    struct ibv_poll_cq_attr attr = {0};
    unsigned found = 0;
    int result = ibv_start_poll(extended, &attr);

    if (result != 0)
        return result == ENOENT ? 0 : -EIO;
    do
        completions[found++] = read_current(extended, cq->fields);
    while (found < count && ibv_next_poll(extended) == 0);
    ibv_end_poll(extended);
    return (int)found;
}

/* Keeps the record until the next poll, as the completion points to its reason. */
static void report(struct ibverbs_cq *cq, struct ibverbs_tracked *tracked,
                   struct device_wc *completion)
{
    completion->wc.status = tracked->status;
    completion->reason = tracked->reason[0] ? tracked->reason : NULL;
    list_append(&cq->reported, &tracked->link);
}

/* False if the completion is not for the client. */
static bool finish_tracked(struct ibverbs_cq *cq, struct device_wc *completion)
{
    struct ibverbs_context *context = context_of(cq->base.context);
    struct ibverbs_tracked *tracked = ibverbs_untrack(context, completion->wc.wr_id);
    bool succeeded = completion->wc.status == IBV_WC_SUCCESS, hidden;

    if (!tracked)
        return true;
    /* A substitute can be flushed, and a substitute receive succeeds if nothing is written to it.
     */
    if (tracked->status != IBV_WC_SUCCESS && !succeeded &&
        completion->wc.status != IBV_WC_WR_FLUSH_ERR) {
        completion->wc.vendor_err = 0;
        report(cq, tracked, completion);
        return true;
    }
    ibverbs_window_work_completed(tracked, succeeded);
    hidden = tracked->hidden_in && succeeded;
    free(tracked);
    return !hidden;
}

static struct ibverbs_qp *find_qp(struct ibverbs_context *context, uint32_t qp_num)
{
    uint32_t *key = keymap_find(&context->qps, qp_num);

    return key ? container_of(key, struct ibverbs_qp, base.qp_num) : NULL;
}

static void inspect_success(struct ibverbs_context *context, struct ibv_wc *wc)
{
    if (context->driver->kernel_invalidate_flag && (wc->wc_flags & IBV_WC_IP_CSUM_OK))
        wc->wc_flags |= IBV_WC_WITH_INV;
    wc->wc_flags &= OFFERED_RESULT_FLAGS;
    if (!(wc->opcode & IBV_WC_RECV))
        return;
    if (wc->wc_flags & IBV_WC_WITH_INV)
        ibverbs_window_invalidated(context, wc->invalidated_rkey);
    if (context->driver->lazy_flush) {
        struct ibverbs_qp *qp = find_qp(context, wc->qp_num);

        if (qp && qp->receives > 0)
            qp->receives--;
    }
}

static void inspect_failure(struct ibverbs_context *context, struct device_wc *completion)
{
    struct ibv_wc *wc = &completion->wc;
    struct ibverbs_qp *qp = find_qp(context, wc->qp_num);

    *wc = (struct ibv_wc){
        .wr_id = wc->wr_id,
        .status = wc->status,
        .vendor_err = wc->vendor_err,
        .qp_num = wc->qp_num,
    };
    if (!qp)
        return;
    qp->receives = 0;
    ibverbs_qp_check_state(qp, completion->reason ?: ibv_wc_status_str(wc->status));
}

/* Returns how many are left for the client, at the front. */
static unsigned inspect(struct ibverbs_cq *cq, unsigned count, struct device_wc *completions)
{
    struct ibverbs_context *context = context_of(cq->base.context);
    unsigned kept = 0;

    for (struct device_wc *next = completions; next < completions + count; next++) {
        if (context->tracked && !finish_tracked(cq, next))
            continue;
        if (next->wc.status == IBV_WC_SUCCESS)
            inspect_success(context, &next->wc);
        else
            inspect_failure(context, next);
        if (next != &completions[kept])
            completions[kept] = *next;
        kept++;
    }
    return kept;
}

int ibverbs_poll_cq(struct device_cq *base, unsigned count, struct device_wc *completions)
{
    struct ibverbs_cq *cq = cq_of(base);
    unsigned filled = 0;

    ibverbs_tracked_free_all(&cq->reported);
    while (filled < count) {
        unsigned wanted = MIN(count - filled, POLL_CHUNK);
        int found = (cq->fields ? read_timed : read_plain)(cq, wanted, completions + filled);

        if (found < 0)
            return filled > 0 ? (int)filled : found;
        filled += inspect(cq, (unsigned)found, completions + filled);
        if ((unsigned)found < wanted)
            break;
    }
    while (filled < count && !list_is_empty(&cq->refused)) {
        struct ibverbs_tracked *tracked =
            container_of(list_shift(&cq->refused), struct ibverbs_tracked, link);

        completions[filled] =
            (struct device_wc){.wc = {.wr_id = tracked->wr_id, .qp_num = tracked->qp_num}};
        report(cq, tracked, &completions[filled++]);
    }
    return (int)filled;
}
