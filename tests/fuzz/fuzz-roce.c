/*
 * Datagrams for a RoCE device that has a QP of each type and some rdma_cm sockets, mixed with what
 * their owner does and with the passing of time. Its socket is a stand-in: nothing is sent.
 */
#include "tests/cm/roce_rig.h"
#include "tests/fuzz/fuzzer.h"

#include <netinet/udp.h>
#include <string.h>

#define MAX_STEPS 48
#define MAX_SOCKETS 8
#define MAX_PAYLOAD 1024

HOOK(recvmmsg);
HOOK(arc4random);
HOOK(arc4random_buf);
HOOK(arc4random_uniform);

/* What the daemon would allow next. */
enum stage {
    WAITING,
    REQUESTED,
    ANSWERED,
    ACCEPTED,
    CONNECTED,
};

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND,
                                         IBV_QPT_XRC_RECV};
static struct end ends[ARRAY_SIZE(types)]; /* they share one context, which is slow to make */
static struct slot {
    struct cm_socket *socket;
    enum stage stage;
} slots[MAX_SOCKETS];
static uint32_t random_state;

/* The datagram that waits in the socket, if `source` is set. */
static struct {
    const union ibv_gid *source;
    size_t size;
    int segment_size;
    uint8_t bytes[4 * (ROCE_MAX_HEADER_BYTES + MAX_PAYLOAD + 8)];
} arriving;

int hook_recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags,
                  struct timespec *timeout)
{
    struct msghdr *header = &messages->msg_hdr;
    struct cmsghdr *control = CMSG_FIRSTHDR(header);
    union cm_address source;

    if (!arriving.source)
        return 0;
    source = cm_address_of(arriving.source, AF_INET);
    cm_address_set_port(&source, ROCE_UDP_PORT);
    memcpy(header->msg_name, &source.v4, sizeof(source.v4));
    memcpy(header->msg_iov->iov_base, arriving.bytes, arriving.size);
    *control = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_UDP, UDP_GRO};
    memcpy(CMSG_DATA(control), &arriving.segment_size, sizeof(int));
    header->msg_controllen = CMSG_SPACE(sizeof(int));
    messages->msg_len = arriving.size;
    arriving.source = NULL;
    return 1;
}

uint32_t hook_arc4random(void)
{
    return ++random_state;
}

void hook_arc4random_buf(void *bytes, size_t size)
{
    memset(bytes, 0, size);
}

uint32_t hook_arc4random_uniform(uint32_t bound)
{
    return hook_arc4random() % bound;
}

/* Spoils the packet that was written after the datagram, and appends it with a right CRC. */
static void seal(struct input *input, const union ibv_gid *source, size_t header_size,
                 size_t length)
{
    struct roce_envelope envelope = {*source, hosts[0], ROCE_UDP_PORT};
    uint8_t *bytes = arriving.bytes + arriving.size, *payload = bytes + header_size;

    for (unsigned spoils = input_byte(input) / 64; spoils > 0; spoils--) {
        size_t offset = input_number(input) % (header_size + length);

        bytes[offset] = input_byte(input);
    }
    arriving.size +=
        header_size + length +
        roce_put_trailer(&envelope, bytes, header_size, payload, length, payload + length);
    arriving.source = source;
    if (!arriving.segment_size)
        arriving.segment_size = (int)arriving.size;
}

static const union ibv_gid *choose_source(struct input *input)
{
    uint8_t choice = input_byte(input);

    return &hosts[choice < 224 ? 1 : choice % ARRAY_SIZE(hosts)];
}

static void arrive_raw(struct input *input)
{
    arriving.source = choose_source(input);
    arriving.segment_size = input_byte(input);
    for (size_t left = input_byte(input); left > 0; left--)
        arriving.bytes[arriving.size++] = input_byte(input);
}

/* Up to four, as the kernel joins them. The operation is the input's, and the rest is nearly right.
 */
static void arrive_packets(struct input *input)
{
    const union ibv_gid *source = choose_source(input);
    const struct end *end = &ends[input_byte(input) % ARRAY_SIZE(ends)];
    const struct roce_qp *qp = roce_qp_of(soft_qp_of(end->qp));

    for (uint32_t i = 0, count = 1 + input_byte(input) % 4; i < count; i++) {
        uint8_t *bytes = arriving.bytes + arriving.size;
        uint8_t probe[ROCE_MAX_HEADER_BYTES + ROCE_ICRC_BYTES] = {roce_transport_of(qp) |
                                                                  input_byte(input) % 24};
        struct roce_packet packet;
        size_t size = ROCE_ICRC_BYTES;

        while (size <= sizeof(probe) && !roce_parse(probe, size, &packet))
            size += 4;
        if (size > sizeof(probe))
            continue;
        packet.pkey = CM_DEFAULT_PKEY;
        packet.qp_num = end->qp->qp_num;
        packet.qkey = QKEY;
        packet.srq_num = end->srq ? end->srq->srq_num : 0;
        packet.psn = roce_psn_add(roce_is_response(&packet) ? qp->sender.unacked_psn
                                                            : qp->receiver.expected_psn,
                                  i + input_number(input));
        packet.syndrome = input_byte(input);
        packet.wants_ack = packet.syndrome & 1;
        packet.rkey = packet.immediate = end->mr->rkey;
        packet.address = end->iova + input_number(input);
        packet.dma_length = input_number(input);
        packet.length = input_number(input) % (MAX_PAYLOAD + 1);
        if (packet.operation == IBV_WR_RDMA_READ)
            packet.length = 0;
        size = roce_put_headers(&packet, bytes);
        memset(bytes + size, (int)i, packet.length);
        seal(input, source, size, packet.length);
    }
}

/* A new request, or an answer to the latest message. */
static void arrive_message(struct input *input)
{
    const union ibv_gid *source = choose_source(input);
    struct roce_packet packet = {.transport = ROCE_UD,
                                 .operation = IBV_WR_SEND,
                                 .is_first = true,
                                 .is_last = true,
                                 .pkey = CM_DEFAULT_PKEY,
                                 .qp_num = ROCE_GSI_QP_NUM,
                                 .qkey = ROCE_GSI_QKEY,
                                 .length = CM_MAD_BYTES};
    struct cm_message message = {.remote_id = latest_sent.local_id,
                                 .source = cm_address_of(source, AF_INET),
                                 .destination = cm_address_of(&hosts[0], AF_INET)};
    size_t header_size = roce_put_headers(&packet, arriving.bytes);

    message.type = CM_REQ + input_byte(input) % (CM_SIDR_REP - CM_REQ + 1);
    message.service_id = cm_service_id(message.type == CM_REQ ? RDMA_PS_TCP : RDMA_PS_UDP, PORT);
    message.local_id = input_byte(input) % 4;
    message.status = input_byte(input) % 32;
    message.mtu = input_byte(input) % 8;
    message.about = message.mtu % 2;
    cm_put_message(&message, arriving.bytes + header_size);
    seal(input, source, header_size, CM_MAD_BYTES);
}

static void on_event(struct cm_socket *socket, const struct cm_event *event)
{
    struct slot *slot = socket->user;

    require(!event->status || event->reason, "a failure has no reason");
    slot->stage = WAITING;
    if (event->type == RDMA_CM_EVENT_CONNECT_RESPONSE)
        slot->stage = ANSWERED;
    else if (event->type == RDMA_CM_EVENT_ESTABLISHED && socket->space == RDMA_PS_TCP)
        slot->stage = CONNECTED;
}

static const char *on_request(struct cm_socket *listener, struct cm_socket *socket,
                              const struct cm_param *param)
{
    for (struct slot *slot = slots; slot < slots + MAX_SOCKETS; slot++) {
        if (!slot->socket) {
            *slot = (struct slot){socket, REQUESTED};
            socket->user = slot;
            return NULL;
        }
    }
    return "there is no room";
}

static void open_slot(struct slot *slot, enum rdma_port_space space, bool listens)
{
    static const struct cm_callbacks callbacks = {on_event, on_request};

    slot->socket = open_socket(&callbacks, slot, space, listens);
}

static void close_slot(struct slot *slot)
{
    if (slot->socket)
        device->cm->close(slot->socket);
    *slot = (struct slot){0};
}

static void use_socket(struct input *input)
{
    struct slot *slot = &slots[input_byte(input) % MAX_SOCKETS];
    const struct cm_ops *cm = device->cm;
    const struct cm_param param = {0};
    uint8_t choice = input_byte(input) % 4;

    if (!slot->socket) {
        open_slot(slot, choice ? RDMA_PS_TCP : RDMA_PS_UDP, false);
    } else if (choice == 3 || slot->stage == WAITING) {
        close_slot(slot);
    } else if (choice == 2 && slot->stage <= ANSWERED) {
        slot->stage = WAITING;
        assert_ok(cm->reject(slot->socket, &param, &error));
    } else if (slot->stage == REQUESTED) {
        slot->stage = slot->socket->space == RDMA_PS_TCP ? ACCEPTED : WAITING;
        assert_ok(cm->accept(slot->socket, &param, &error));
    } else if (choice == 1 || slot->stage == CONNECTED) {
        assert_ok(cm->disconnect(slot->socket, &error));
    } else if (slot->stage == ANSWERED) {
        slot->stage = CONNECTED;
        assert_ok(cm->establish(slot->socket, &error));
    } else {
        assert_ok(cm->notify(slot->socket, &error));
    }
}

static void post_work(struct input *input)
{
    struct end *end = &ends[input_byte(input) % ARRAY_SIZE(ends)];
    enum ibv_wr_opcode opcode = input_byte(input) % (IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
    uint32_t length = input_number(input) % (64 * KIB);

    if (end->type == IBV_QPT_RC || end->type == IBV_QPT_XRC_SEND)
        post_simple(end, end, opcode, opcode >= IBV_WR_ATOMIC_CMP_AND_SWP ? 8 : length);
    if (end->type != IBV_QPT_XRC_SEND && input_byte(input) < 192)
        post_receive(end, 0, 0, length);
}

static void add_ends(void)
{
    struct end *end = open_end(ALICE);

    for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
        if (types[i] == IBV_QPT_XRC_RECV) {
            join_domain(end, 1);
            add_srq(end);
        }
        add_qp(end, types[i]);
        end->attr.ah_attr =
            (struct ibv_ah_attr){.grh.dgid = hosts[1], .is_global = true, .port_num = 1};
        end->attr.path_mtu = IBV_MTU_256;
        end->attr.sq_psn = end->attr.rq_psn = ROCE_PSN_MASK - 2;
        bring_up(end, end, types[i] == IBV_QPT_XRC_RECV ? IBV_QPS_RTR : IBV_QPS_RTS);
        ends[i] = *end;
    }
}

static void pass_time(struct input *input)
{
    now_ns += NS_PER_MS << input_byte(input) % 21;
}

static void run(struct input *input)
{
    static void (*const steps[])(struct input *) = {arrive_message, use_socket, arrive_packets,
                                                    post_work,      pass_time,  arrive_raw};

    random_state = 0;
    latest_sent = (struct cm_message){0};
    rig_setup(NULL);
    add_ends();
    open_slot(&slots[0], RDMA_PS_TCP, true);
    open_slot(&slots[1], RDMA_PS_UDP, true);
    for (unsigned i = 0; i < MAX_STEPS && input->left; i++) {
        arriving.size = arriving.segment_size = 0;
        steps[input_byte(input) % ARRAY_SIZE(steps)](input);
        polled_start(&roce->polled);
        settle();
    }
    for (size_t i = 0; i < MAX_SOCKETS; i++)
        close_slot(&slots[i]);
    roce_rig_teardown(NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    /* So that a failed assertion of the rig saves the input. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    log_set_level(LOG_ERR);
    run(&(struct input){data, size});
    return 0;
}
