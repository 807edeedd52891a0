#include "client/compat/ibverbs/batch.h"

#include "client/compat/ibverbs/bind.h"

#include <stdlib.h>
#include <string.h>

/* Entries are made as the longest batch needs them, and kept. */
struct entry {
    struct entry *next;
    struct verbsd_send_wr request;
    struct verbsd_mw_bind bind;
    /* The scatter list; or one element, and behind it the inline data that it points to. */
    struct ibv_sge list[];
};

struct batch {
    pthread_mutex_t lock; /* held from ibv_wr_start() to the batch's end */
    struct entry *first;
    struct entry *current; /* NULL before the batch's first request */
    uint32_t length;
    int error;
    struct verbsd_send_wr discarded; /* takes what is built after an error */
};

static struct qp *qp_of(struct ibv_qp_ex *extended)
{
    return container_of(extended, struct qp, extended);
}

static struct verbsd_send_wr *spoil(struct batch *batch, int error)
{
    if (!batch->error)
        batch->error = error;
    return &batch->discarded;
}

static struct entry *new_entry(const struct ibv_qp_cap *cap)
{
    size_t list_size = cap->max_send_sge * sizeof(struct ibv_sge);

    return calloc(1, sizeof(struct entry) + sizeof(struct ibv_sge) +
                         MAX(list_size, cap->max_inline_data));
}

static struct verbsd_send_wr *begin(struct ibv_qp_ex *extended, enum ibv_wr_opcode opcode)
{
    struct qp *qp = qp_of(extended);
    struct batch *batch = qp->batch;
    struct entry **slot = batch->current ? &batch->current->next : &batch->first;

    if (batch->error || batch->length == qp->cap.max_send_wr)
        return spoil(batch, ENOMEM);
    if (!*slot)
        *slot = new_entry(&qp->cap);
    if (!*slot)
        return spoil(batch, ENOMEM);
    if (batch->current)
        batch->current->request.next = &(*slot)->request;
    batch->current = *slot;
    batch->length++;
    batch->current->request = (struct verbsd_send_wr){
        .wr_id = extended->wr_id,
        .sg_list = batch->current->list,
        .opcode = opcode,
        /* The call that gives the data decides whether it is inline. */
        .send_flags = extended->wr_flags & ~IBV_SEND_INLINE,
    };
    return &batch->current->request;
}

/* The entry that a setter works on, if there is one and the setter's arguments fit. */
static struct entry *current_entry(struct ibv_qp_ex *extended, bool fits)
{
    struct batch *batch = qp_of(extended)->batch;

    if (!batch->current || !fits)
        spoil(batch, EINVAL);
    return batch->error ? NULL : batch->current;
}

static struct verbsd_send_wr *begin_remote(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode,
                                           uint32_t rkey, uint64_t address)
{
    struct verbsd_send_wr *request = begin(qp, opcode);

    request->rkey = rkey;
    request->remote_addr = address;
    return request;
}

static void compare_and_swap(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
                             uint64_t compare, uint64_t swap)
{
    struct verbsd_send_wr *request = begin_remote(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address);

    request->compare_add = compare;
    request->swap = swap;
}

static void fetch_and_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, uint64_t add)
{
    begin_remote(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address)->compare_add = add;
}

static void rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
    begin_remote(qp, IBV_WR_RDMA_READ, rkey, address);
}

static void rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
    begin_remote(qp, IBV_WR_RDMA_WRITE, rkey, address);
}

static void rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, __be32 immediate)
{
    begin_remote(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address)->imm_data = immediate;
}

static void send_plain(struct ibv_qp_ex *qp)
{
    begin(qp, IBV_WR_SEND);
}

static void send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
    begin(qp, IBV_WR_SEND_WITH_IMM)->imm_data = immediate;
}

static void send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    begin(qp, IBV_WR_SEND_WITH_INV)->invalidate_rkey = rkey;
}

static void local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    begin(qp, IBV_WR_LOCAL_INV)->invalidate_rkey = rkey;
}

static void bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey,
                    const struct ibv_mw_bind_info *info)
{
    struct entry *entry;

    begin(qp, IBV_WR_BIND_MW)->rkey = rkey;
    entry = current_entry(qp, true);
    if (!entry)
        return;
    entry->bind = describe_bind(mw, info);
    entry->request.bind = &entry->bind;
}

static void send_tso(struct ibv_qp_ex *qp, void *header, uint16_t header_size, uint16_t mss)
{
    spoil(qp_of(qp)->batch, EOPNOTSUPP);
}

/* It stands for ibv_wr_atomic_write(), ibv_wr_flush() and those to come, whatever else they pass.
 */
static void refuse_operation(struct ibv_qp_ex *qp)
{
    spoil(qp_of(qp)->batch, EOPNOTSUPP);
}

static void set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey)
{
    struct entry *entry = current_entry(qp, true);

    if (!entry)
        return;
    entry->request.ah = handle_of(ah, ah);
    entry->request.remote_qpn = qp_num;
    entry->request.remote_qkey = qkey;
}

static void set_xrc_srqn(struct ibv_qp_ex *qp, uint32_t srq_num)
{
    struct entry *entry = current_entry(qp, true);

    if (entry)
        entry->request.remote_srqn = srq_num;
}

static void set_inline_data_list(struct ibv_qp_ex *qp, size_t count,
                                 const struct ibv_data_buf *buffers)
{
    size_t room = qp_of(qp)->cap.max_inline_data, length = 0;
    struct entry *entry = current_entry(qp, true);
    char *data;

    if (!entry)
        return;
    data = (char *)&entry->list[1];
    for (size_t i = 0; i < count; i++) {
        if (buffers[i].length > room - length) {
            spoil(qp_of(qp)->batch, EINVAL);
            return;
        }
        if (buffers[i].length)
            memcpy(data + length, buffers[i].addr, buffers[i].length);
        length += buffers[i].length;
    }
    entry->list[0] = (struct ibv_sge){.addr = (uintptr_t)data, .length = length};
    entry->request.num_sge = 1;
    entry->request.send_flags |= IBV_SEND_INLINE;
}

static void set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length)
{
    set_inline_data_list(qp, 1, &(struct ibv_data_buf){.addr = address, .length = length});
}

static void set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
    struct entry *entry = current_entry(qp, count <= qp_of(qp)->cap.max_send_sge);

    if (!entry)
        return;
    for (size_t i = 0; i < count; i++)
        entry->list[i] = list[i];
    entry->request.num_sge = (int)count;
}

static void set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
    set_sge_list(qp, 1, &(struct ibv_sge){.addr = address, .length = length, .lkey = lkey});
}

static void start_batch(struct ibv_qp_ex *qp)
{
    struct batch *batch = qp_of(qp)->batch;

    pthread_mutex_lock(&batch->lock);
    batch->current = NULL;
    batch->length = 0;
    batch->error = 0;
}

static void end_batch(struct ibv_qp_ex *qp)
{
    pthread_mutex_unlock(&qp_of(qp)->batch->lock);
}

static int complete_batch(struct ibv_qp_ex *extended)
{
    struct qp *qp = qp_of(extended);
    int result = -qp->batch->error;

    if (result == 0 && qp->batch->current) {
        adopt_synchronize();
        result = verbsd_post_send_all(qp->object.verbsd, (verbsd_qp){qp->object.id, qp->ibv.qp_num},
                                      &qp->batch->first->request);
    }
    end_batch(extended);
    return as_errno(result);
}

static const struct ibv_qp_ex extended_operations = {
    .wr_atomic_cmp_swp = compare_and_swap,
    .wr_atomic_fetch_add = fetch_and_add,
    .wr_bind_mw = bind_mw,
    .wr_local_inv = local_inv,
    .wr_rdma_read = rdma_read,
    .wr_rdma_write = rdma_write,
    .wr_rdma_write_imm = rdma_write_imm,
    .wr_send = send_plain,
    .wr_send_imm = send_imm,
    .wr_send_inv = send_inv,
    .wr_send_tso = send_tso,
    .wr_set_ud_addr = set_ud_addr,
    .wr_set_xrc_srqn = set_xrc_srqn,
    .wr_set_inline_data = set_inline_data,
    .wr_set_inline_data_list = set_inline_data_list,
    .wr_set_sge = set_sge,
    .wr_set_sge_list = set_sge_list,
    .wr_start = start_batch,
    .wr_complete = complete_batch,
    .wr_abort = end_batch,
};

uint64_t batch_operations(enum ibv_qp_type type)
{
    const uint64_t datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const uint64_t connected = datagram | IBV_QP_EX_WITH_RDMA_WRITE |
                               IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_LOCAL_INV |
                               IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV;

    if (type == IBV_QPT_UD)
        return datagram;
    if (type == IBV_QPT_UC)
        return connected;
    return connected | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
           IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
}

int batch_attach(struct qp *qp)
{
    qp->batch = calloc(1, sizeof(*qp->batch));
    if (!qp->batch)
        return -ENOMEM;
    pthread_mutex_init(&qp->batch->lock, NULL);
    qp->extended = extended_operations;
    for (size_t i = 0; i < ARRAY_SIZE(qp->unsupported); i++)
        qp->unsupported[i] = refuse_operation;
    return 0;
}

void batch_free(struct batch *batch)
{
    if (!batch)
        return;
    while (batch->first) {
        struct entry *entry = batch->first;

        batch->first = entry->next;
        free(entry);
    }
    free(batch);
}
