#include "client/cli/selftest/client.h"

#include "util/macros.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>
#include <verbsd_cm.h>

/* Shorter than the parent's wait, so that the report can say what was late. */
#define TIMEOUT_MS 20000
#define QUEUE_DEPTH 4

struct memory {
    uint8_t offered[SELFTEST_MESSAGE_SIZE];
    uint8_t received[SELFTEST_MESSAGE_SIZE];
    uint8_t written[SELFTEST_MESSAGE_SIZE];
    uint8_t read[SELFTEST_MESSAGE_SIZE];
};

struct client {
    const char *socket_path, *device;
    struct verbsd *connection;
    verbsd_context context;
    verbsd_buffer buffer;
    verbsd_pd pd;
    verbsd_mr mr;
    verbsd_channel channel;
    verbsd_cq cq;
    verbsd_qp qp;
    verbsd_mw mw;
    verbsd_xrcd xrcd;
    verbsd_ah ah;
    verbsd_srq srq;
    verbsd_cm_channel cm_channel;
    verbsd_cm_id cm_id;
    struct memory *memory;
    struct selftest_info peer;
    struct selftest_report report;
};

static bool done(struct client *client, int result)
{
    if (result < 0)
        snprintf(client->report.error, sizeof(client->report.error), "%s", verbsd_last_error());
    return result >= 0;
}

/* Differs from place to place and between the clients, so that misplaced bytes show. */
static uint8_t pattern(uint32_t seed, size_t offset)
{
    return ((seed << 16) + offset) * UINT64_C(0x9e3779b97f4a7c15) >> 56;
}

static bool holds_peers_bytes(struct client *client, const uint8_t *bytes)
{
    for (size_t i = 0; i < SELFTEST_MESSAGE_SIZE; i++) {
        uint8_t expected = pattern(client->peer.seed, i);

        if (bytes[i] != expected) {
            snprintf(client->report.error, sizeof(client->report.error),
                     "byte %zu is 0x%02x, but should be 0x%02x", i, bytes[i], expected);
            return false;
        }
    }
    return true;
}

static struct ibv_sge sge_of(const struct client *client, const uint8_t *bytes)
{
    return (struct ibv_sge){(uintptr_t)bytes, SELFTEST_MESSAGE_SIZE, client->mr.lkey};
}

static bool open_device(struct client *client)
{
    return done(client, verbsd_connect(client->socket_path, &client->connection)) &&
           done(client, verbsd_set_timeout(client->connection, TIMEOUT_MS)) &&
           done(client, verbsd_open_device(client->connection, client->device, &client->context));
}

static bool create_memory(struct client *client)
{
    unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    struct verbsd *connection = client->connection;

    if (!done(client, verbsd_alloc_buffer(connection, sizeof(struct memory), &client->buffer)))
        return false;
    client->memory = client->buffer.addr;
    for (size_t i = 0; i < SELFTEST_MESSAGE_SIZE; i++)
        client->memory->offered[i] = pattern(client->report.info.seed, i);
    return done(client, verbsd_alloc_pd(connection, client->context, &client->pd)) &&
           done(client, verbsd_reg_mr(connection, client->pd, client->memory, sizeof(struct memory),
                                      access, &client->mr));
}

static bool create_queues(struct client *client)
{
    struct verbsd *connection = client->connection;
    struct verbsd_cq_attr cq_attr = {0};
    struct verbsd_qp_attr qp_attr = {
        .type = IBV_QPT_RC,
        .pd = client->pd,
        .cap = {QUEUE_DEPTH, QUEUE_DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
    };

    if (!done(client, verbsd_create_channel(connection, client->context, &client->channel)))
        return false;
    cq_attr.channel = client->channel;
    if (!done(client, verbsd_create_cq(connection, client->context, 2 * QUEUE_DEPTH, &cq_attr,
                                       &client->cq)))
        return false;
    qp_attr.send_cq = qp_attr.recv_cq = client->cq;
    return done(client, verbsd_create_qp(connection, &qp_attr, &client->qp)) &&
           done(client, verbsd_prepare_qp(connection, client->qp, &client->report.info.address));
}

static bool connect_qp(struct client *client)
{
    struct ibv_sge sge = sge_of(client, client->memory->received);
    struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1};

    return done(client, verbsd_post_recv(client->connection, client->qp, &request, NULL)) &&
           done(client, verbsd_connect_qp(client->connection, client->qp, &client->peer.address));
}

static bool await_completion(struct client *client)
{
    return done(client, verbsd_wait_cq(client->connection, client->cq, TIMEOUT_MS, NULL));
}

static bool transfer(struct client *client, enum ibv_wr_opcode opcode, const uint8_t *local,
                     size_t remote_offset)
{
    struct ibv_sge sge = sge_of(client, local);
    struct verbsd_send_wr request = {
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = &sge,
        .num_sge = 1,
        .remote_addr = client->peer.memory + remote_offset,
        .rkey = client->peer.rkey,
    };

    return done(client, verbsd_post_send(client->connection, client->qp, &request, NULL)) &&
           await_completion(client);
}

static bool done_unless_lacking(struct client *client, enum kind kind, int result)
{
    if (result == -EOPNOTSUPP)
        client->report.info.lacking |= 1U << kind;
    return result == -EOPNOTSUPP || done(client, result);
}

static bool create_the_rest(struct client *client)
{
    struct verbsd_srq_attr srq_attr = {.max_wr = QUEUE_DEPTH, .max_sge = 1};
    struct verbsd *connection = client->connection;
    verbsd_pd pd = client->pd;
    struct ibv_qp_attr qp_attr;

    return done(client, verbsd_cm_create_channel(connection, &client->cm_channel)) &&
           done(client,
                verbsd_cm_create_id(connection, client->cm_channel, RDMA_PS_TCP, &client->cm_id)) &&
           done_unless_lacking(client, KIND_MW,
                               verbsd_alloc_mw(connection, pd, IBV_MW_TYPE_2, &client->mw)) &&
           done_unless_lacking(
               client, KIND_XRCD,
               verbsd_open_xrcd(connection, client->context, -1, O_CREAT, &client->xrcd)) &&
           done_unless_lacking(client, KIND_SRQ,
                               verbsd_create_srq(connection, pd, &srq_attr, &client->srq)) &&
           done(client, verbsd_query_qp(connection, client->qp, &qp_attr)) &&
           done_unless_lacking(client, KIND_AH,
                               verbsd_create_ah(connection, pd, &qp_attr.ah_attr, &client->ah));
}

static bool check_alive(struct client *client)
{
    uint8_t byte;

    return done(client, verbsd_read_mr(client->connection, client->mr, 0, &byte, sizeof(byte))) &&
           holds_peers_bytes(client, client->memory->written);
}

static bool act(struct client *client, enum selftest_action action)
{
    const struct memory *memory = client->memory;

    if (action == ACTION_OPEN)
        return open_device(client);
    if (!memory)
        return action == ACTION_CREATE && create_memory(client) && create_queues(client);

    switch (action) {
    case ACTION_CONNECT:
        return connect_qp(client);
    case ACTION_SEND:
        /* The send and the receive complete in either order. */
        return transfer(client, IBV_WR_SEND, memory->offered, 0) && await_completion(client) &&
               holds_peers_bytes(client, memory->received);
    case ACTION_WRITE:
        return transfer(client, IBV_WR_RDMA_WRITE, memory->offered,
                        offsetof(struct memory, written));
    case ACTION_CHECK_WRITTEN:
        return holds_peers_bytes(client, memory->written);
    case ACTION_READ:
        return transfer(client, IBV_WR_RDMA_READ, memory->read, offsetof(struct memory, offered)) &&
               holds_peers_bytes(client, memory->read);
    case ACTION_CREATE_THE_REST:
        return create_the_rest(client);
    case ACTION_CHECK_ALIVE:
        return check_alive(client);
    default:
        return false;
    }
}

static void fill_info(const struct client *client, struct selftest_info *info)
{
    info->memory = (uintptr_t)client->memory;
    info->rkey = client->mr.rkey;
    info->handles[KIND_CONTEXT] = client->context.id;
    info->handles[KIND_BUFFER] = client->buffer.id;
    info->handles[KIND_PD] = client->pd.id;
    info->handles[KIND_MR] = client->mr.id;
    info->handles[KIND_MW] = client->mw.id;
    info->handles[KIND_CHANNEL] = client->channel.id;
    info->handles[KIND_CQ] = client->cq.id;
    info->handles[KIND_XRCD] = client->xrcd.id;
    info->handles[KIND_AH] = client->ah.id;
    info->handles[KIND_SRQ] = client->srq.id;
    info->handles[KIND_QP] = client->qp.id;
    info->handles[KIND_CM_CHANNEL] = client->cm_channel.id;
    info->handles[KIND_CM_ID] = client->cm_id.id;
}

void selftest_client_serve(int parent, const char *socket_path, const char *device)
{
    struct client client = {
        .socket_path = socket_path, .device = device, .report.info.seed = getpid()};
    struct selftest_order order;
    bool good = true;

    while (good && recv(parent, &order, sizeof(order), 0) == sizeof(order)) {
        client.peer = order.peer;
        good = act(&client, order.action);
        fill_info(&client, &client.report.info);
        if (send(parent, &client.report, sizeof(client.report), MSG_NOSIGNAL) < 0)
            break;
    }
    verbsd_disconnect(client.connection);
}
