/* The card's CQs and completion channels. */
#include "tests/double/card.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

struct channel {
    struct ibv_comp_channel verbs;
    struct list notified;
};

struct cq {
    union {
        struct ibv_cq plain;
        struct ibv_cq_ex extended;
    };
    struct list completions, notified_link;
    bool armed;
    _Atomic unsigned unacknowledged;
    struct ibv_wc current; /* of an extended poll */
};

#define cq_of(verbs) ((struct cq *)(verbs))

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *channel = card_create("create_comp_channel", sizeof(*channel));

    if (!channel)
        return NULL;
    channel->verbs = (struct ibv_comp_channel){context, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), 0};
    list_init(&channel->notified);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    struct list *notified = &((struct channel *)channel)->notified;
    eventfd_t count;

    CARD_LOCKED;
    if (list_is_empty(notified)) {
        eventfd_read(channel->fd, &count);
        errno = EAGAIN;
        return -1;
    }
    *cq = &container_of(list_shift(notified), struct cq, notified_link)->plain;
    *cq_context = (*cq)->cq_context;
    cq_of(*cq)->unacknowledged++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    cq_of(cq)->unacknowledged -= count;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    struct cq *cq = card_create("create_cq", sizeof(*cq));

    if (!cq)
        return NULL;
    cq->plain.context = context;
    cq->plain.channel = channel;
    cq->plain.cq_context = cq_context;
    cq->plain.cqe = cqe;
    list_init(&cq->completions);
    return &cq->plain;
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
    return card_call("resize_cq");
}

static void empty(struct cq *cq)
{
    CARD_LOCKED;
    list_remove(&cq->notified_link);
    card_free_work(&cq->completions);
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    int result = card_call("destroy_cq");

    if (result != 0)
        return result;
    empty(cq_of(cq));
    while (cq_of(cq)->unacknowledged > 0)
        sched_yield();
    free(cq);
    return 0;
}

void card_complete(struct ibv_cq *verbs, struct card_work *work)
{
    struct cq *cq = cq_of(verbs);

    list_append(&cq->completions, &work->link);
    if (!cq->armed)
        return;
    cq->armed = false;
    list_remove(&cq->notified_link);
    list_append(&((struct channel *)verbs->channel)->notified, &cq->notified_link);
    eventfd_write(verbs->channel->fd, 1);
}

void card_discard_completions(struct ibv_cq *cq, uint32_t qp_num)
{
    if (!cq)
        return;
    list_for_each_safe (work, &cq_of(cq)->completions, struct card_work, link) {
        if (work->wc.qp_num == qp_num) {
            list_remove(&work->link);
            free(work);
        }
    }
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    CARD_LOCKED;
    cq_of(cq)->armed = true;
    return 0;
}

/* Writes just the fields that the providers do. */
static void fill(struct ibv_wc *wc, const struct ibv_wc *all)
{
    bool mlx4 = card_is_mlx4();

    wc->wr_id = all->wr_id;
    wc->status = all->status;
    wc->qp_num = all->qp_num;
    if (!mlx4)
        wc->wc_flags = 0;
    if (all->status != IBV_WC_SUCCESS) {
        wc->vendor_err = all->vendor_err;
        return;
    }
    wc->opcode = all->opcode;
    if (mlx4 && (all->wc_flags & IBV_WC_WITH_INV))
        wc->wc_flags |= all->wc_flags; /* on top of whatever was there */
    else
        wc->wc_flags = all->wc_flags;
    if (all->opcode == IBV_WC_RDMA_READ || all->opcode == IBV_WC_COMP_SWAP ||
        all->opcode == IBV_WC_FETCH_ADD || (all->opcode & IBV_WC_RECV))
        wc->byte_len = all->byte_len;
    if (!(all->opcode & IBV_WC_RECV))
        return;
    if (all->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))
        wc->imm_data = all->imm_data;
    wc->src_qp = all->src_qp;
    wc->slid = all->slid;
    wc->sl = wc->dlid_path_bits = 0;
    wc->pkey_index = 0;
}

static bool take(struct cq *cq, struct ibv_wc *wc)
{
    struct card_work *work;

    CARD_LOCKED;
    if (list_is_empty(&cq->completions))
        return false;
    work = container_of(list_shift(&cq->completions), struct card_work, link);
    *wc = work->wc;
    free(work);
    return true;
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *completions)
{
    struct ibv_wc all;
    int found = 0;

    while (found < count && take(cq_of(cq), &all))
        fill(&completions[found++], &all);
    return found;
}

/* A reader gives whatever the card's entry holds, even where the field does not apply. */
static int next_poll(struct ibv_cq_ex *verbs)
{
    struct ibv_wc all, *current = &cq_of(verbs)->current;

    if (!take(cq_of(verbs), &all))
        return ENOENT;
    *current = (struct ibv_wc){.vendor_err = ~0U, .byte_len = ~0U, .imm_data = ~0U, .src_qp = ~0U};
    fill(current, &all);
    verbs->wr_id = all.wr_id;
    verbs->status = all.status;
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    return next_poll(cq);
}

static void end_poll(struct ibv_cq_ex *cq)
{
}

#define READER(type, field)                                                                        \
    static type read_##field(struct ibv_cq_ex *cq)                                                 \
    {                                                                                              \
        return cq_of(cq)->current.field;                                                           \
    }
READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, vendor_err)
READER(unsigned, wc_flags)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint8_t, dlid_path_bits)

static uint64_t read_clock(struct ibv_cq_ex *cq)
{
    return (uint64_t)time(NULL);
}

/* mlx4 keeps the timestamp where the SLID and the SL would be, and has no wall clock. */
static bool mlx4_refuses(uint64_t fields)
{
    return (fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK) ||
           ((fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) &&
            (fields & (IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL)));
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct ibv_cq_ex *cq;

    if (card_is_mlx4() && mlx4_refuses(attr->wc_flags)) {
        errno = ENOTSUP;
        return NULL;
    }
    cq = (void *)ibv_create_cq(context, (int)attr->cqe, attr->cq_context, attr->channel, 0);
    if (!cq)
        return NULL;
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    cq->read_opcode = read_opcode;
    cq->read_vendor_err = read_vendor_err;
    cq->read_wc_flags = read_wc_flags;
#define IF_ASKED(field, reader) (attr->wc_flags & IBV_WC_EX_WITH_##field ? (reader) : NULL)
    cq->read_byte_len = IF_ASKED(BYTE_LEN, read_byte_len);
    cq->read_imm_data = IF_ASKED(IMM, read_imm_data);
    cq->read_qp_num = IF_ASKED(QP_NUM, read_qp_num);
    cq->read_src_qp = IF_ASKED(SRC_QP, read_src_qp);
    cq->read_slid = IF_ASKED(SLID, read_slid);
    cq->read_sl = IF_ASKED(SL, read_sl);
    cq->read_dlid_path_bits = IF_ASKED(DLID_PATH_BITS, read_dlid_path_bits);
    cq->read_completion_ts = IF_ASKED(COMPLETION_TIMESTAMP, read_clock);
    cq->read_completion_wallclock_ns = IF_ASKED(COMPLETION_TIMESTAMP_WALLCLOCK, read_clock);
    return cq;
}

void card_set_cq_operations(struct verbs_context *context)
{
    context->create_cq_ex = create_cq_ex;
    context->context.ops.poll_cq = poll_cq;
    context->context.ops.req_notify_cq = req_notify_cq;
}
