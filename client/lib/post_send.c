/* Posting to send queues. */
#include "client/lib/post.h"
#include "client/lib/sized.h"
#include "proto/names.h"
#include "proto/work.h"

/* One call's progress through its list. */
struct posting {
    struct verbsd *connection;
    const struct verbsd_send_wr *next; /* the first request that is not in the ring */
    enum ibv_mw_type window_type;      /* the type that this call binds */
    bool is_all_or_none, has_binds;
    /* A handle that has no slot. Finding out why must wait until the queue is unlocked. */
    uint64_t missing_id;
    enum kind missing_kind;
};

static struct slot *require(struct posting *posting, uint64_t id, enum kind kind)
{
    struct slot *slot = table_peek(&posting->connection->table, id, kind);

    if (!slot) {
        posting->missing_id = id;
        posting->missing_kind = kind;
    }
    return slot;
}

static int build_bind(struct posting *posting, struct ring_send *entry)
{
    const struct verbsd_mw_bind *bind = posting->next->bind;
    struct slot *window;
    int error;

    if (!bind)
        return fail(EINVAL, "IBV_WR_BIND_MW needs `bind`");
    error = sized_check(bind, sizeof(*bind), "struct verbsd_mw_bind");
    if (!error)
        error = sized_check_reserved(bind->reserved, "struct verbsd_mw_bind");
    if (error)
        return error;
    window = require(posting, bind->mw.id, KIND_MW);
    if (!window || ((bind->mr.id || bind->length) && !require(posting, bind->mr.id, KIND_MR)))
        return -ESTALE;
    if (atomic_load_explicit(&window->type, memory_order_relaxed) != posting->window_type)
        return fail(EINVAL, "%s",
                    posting->window_type == IBV_MW_TYPE_1
                        ? "a type 2 window is bound by posting IBV_WR_BIND_MW"
                        : "a type 1 window is bound by verbsd_bind_mw(), not by posting");
    entry->bind.mw = bind->mw.id;
    entry->bind.mr = bind->mr.id;
    entry->bind.addr = bind->addr;
    entry->bind.length = bind->length;
    entry->bind.rkey = posting->next->rkey;
    entry->bind.access = bind->access;
    posting->has_binds = true;
    return 0;
}

static int build_target(struct posting *posting, enum ibv_qp_type type, struct ring_send *entry)
{
    const struct verbsd_send_wr *request = posting->next;

    if (request->opcode == IBV_WR_BIND_MW)
        return build_bind(posting, entry);
    if (type == IBV_QPT_UD) {
        if (!require(posting, request->ah.id, KIND_AH))
            return -ESTALE;
        entry->ud.ah = request->ah.id;
        entry->ud.remote_qpn = request->remote_qpn;
        entry->ud.remote_qkey = request->remote_qkey;
        return 0;
    }
    entry->remote.addr = request->remote_addr;
    entry->remote.rkey = request->rkey;
    entry->remote.reserved = 0;
    entry->remote.compare_add = request->compare_add;
    entry->remote.swap = request->swap;
    return 0;
}

static uint64_t inline_length(const struct ibv_sge *sges, uint32_t count)
{
    uint64_t length = 0;

    for (uint32_t index = 0; index < count; index++)
        length += sges[index].length;
    return length;
}

static void copy_inline(char *to, const struct ibv_sge *sges, uint32_t count)
{
    for (uint32_t index = 0; index < count; to += sges[index++].length) {
        if (sges[index].length)
            memcpy(to, (const void *)(uintptr_t)sges[index].addr, sges[index].length);
    }
}

__attribute__((cold)) static int refuse(const struct object *qp,
                                        const struct verbsd_send_wr *request, uint64_t count)
{
    char text[ERROR_TEXT_SIZE];
    int error = work_send_fault(qp->type, &qp->queues->qp.cap, request->opcode, request->send_flags,
                                count, text, sizeof(text));

    return fail(error == -EOPNOTSUPP ? EOPNOTSUPP : EINVAL, "%s", text);
}

/* Writes the next request at `index`, all but its stamp. */
static int build(struct posting *posting, struct slot *slot, uint32_t index)
{
    struct object *qp = slot->object;
    const struct verbsd_send_wr *request = posting->next;
    struct queue *queue = &qp->queues->sides[SIDE_SEND];
    struct ring_send *entry = ring_entry(&queue->ring, index);
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    uint32_t sge_count = work_is(request->opcode, WORK_LOCAL) ? 0 : request->num_sge;
    uint64_t count;
    int error = sized_check(request, sizeof(*request), "struct verbsd_send_wr");

    if (!error)
        error = sized_check_reserved(request->reserved, "struct verbsd_send_wr");
    if (error)
        return error;
    if (request->num_sge < 0)
        return fail(EINVAL, "the request has %d SGEs", request->num_sge);
    count = is_inline ? inline_length(request->sg_list, sge_count) : sge_count;
    if (!work_send_is_valid(qp->type, &qp->queues->qp.cap, request->opcode, request->send_flags,
                            count))
        return refuse(qp, request, count);
    if (!room_is_free(slot, SIDE_SEND, index))
        return fail(ENOMEM, "the send queue is full at %u requests; only completions make room",
                    queue->depth);
    error = build_target(posting, qp->type, entry);
    if (error)
        return error;

    entry->opcode = request->opcode;
    entry->flags = request->send_flags;
    entry->count = count;
    entry->wr_id = request->wr_id;
    entry->immediate =
        request->opcode == IBV_WR_SEND_WITH_INV || request->opcode == IBV_WR_LOCAL_INV
            ? request->invalidate_rkey
            : request->imm_data;
    entry->remote_srqn = request->remote_srqn;
    if (is_inline)
        copy_inline((char *)(entry + 1), request->sg_list, sge_count);
    else
        post_copy_sges(entry + 1, request->sg_list, sge_count);
    return 0;
}

/* Tells the mirror which MR each window of [first, end) now hangs on. */
static void note_binds(struct verbsd *connection, const struct verbsd_send_wr *first,
                       const struct verbsd_send_wr *end)
{
    connection_lock(connection);
    for (const struct verbsd_send_wr *request = first; request != end; request = request->next) {
        struct object *window = request->opcode == IBV_WR_BIND_MW
                                    ? table_find(&connection->table, request->bind->mw.id)
                                    : NULL;

        if (window) {
            struct use *binding = &window->uses[WINDOW_BINDING];

            list_remove(&binding->link);
            binding->id = request->bind->length ? request->bind->mr.id : 0;
            object_link(connection, binding);
        }
    }
    connection_unlock(connection);
}

static int post(struct posting *posting, verbsd_qp qp)
{
    const struct verbsd_send_wr *first = posting->next;
    struct verbsd *connection = posting->connection;
    struct queue *queue;
    struct slot *slot;
    uint32_t state, count = 0;
    int error = post_lock(connection, qp.id, KIND_QP, SIDE_SEND,
                          "an XRC target QP has no send queue", &slot);

    if (error)
        return error;
    queue = &slot->object->queues->sides[SIDE_SEND];
    state = post_qp_state(queue);
    if (!work_state_takes_sends(state))
        error = fail(EINVAL, "a QP in %s takes no sends; it must reach RTS first",
                     qp_state_name(state));
    while (posting->next && !error) {
        error = build(posting, slot, queue->index + count);
        if (!error) {
            posting->next = posting->next->next;
            count++;
        }
    }
    if (error && posting->is_all_or_none)
        count = 0;
    post_commit(connection, slot, SIDE_SEND, count);

    if (count && posting->has_binds)
        note_binds(connection, first, posting->next);
    if (posting->missing_kind)
        return object_fault(connection, posting->missing_id, posting->missing_kind);
    return error;
}

int verbsd_post_send(struct verbsd *connection, verbsd_qp qp, const struct verbsd_send_wr *requests,
                     const struct verbsd_send_wr **bad)
{
    struct posting posting = {
        .connection = connection, .next = requests, .window_type = IBV_MW_TYPE_2};
    int error = post(&posting, qp);

    if (error && bad)
        *bad = posting.next;
    return error;
}

int verbsd_post_send_all(struct verbsd *connection, verbsd_qp qp,
                         const struct verbsd_send_wr *requests)
{
    struct posting posting = {.connection = connection,
                              .next = requests,
                              .window_type = IBV_MW_TYPE_2,
                              .is_all_or_none = true};

    return post(&posting, qp);
}

int verbsd_bind_mw(struct verbsd *connection, verbsd_qp qp, struct verbsd_mw_bind *bind,
                   uint64_t wr_id, unsigned send_flags)
{
    struct verbsd_send_wr request = {.wr_id = wr_id,
                                     .opcode = IBV_WR_BIND_MW,
                                     .send_flags = send_flags,
                                     .rkey = ibv_inc_rkey(bind->mw.rkey),
                                     .bind = bind};
    struct posting posting = {
        .connection = connection, .next = &request, .window_type = IBV_MW_TYPE_1};
    int error = post(&posting, qp);

    if (!error)
        bind->mw.rkey = request.rkey;
    return error;
}
