/* Sentences for failures, and string forms. */
#include "tests/conformance/suite.h"

#include <inttypes.h>

static char text[1024];

static void explain(struct peer *peer, struct ibv_wc wc)
{
    int length = verbsd_explain(peer->connection, peer->cq, &wc, text, sizeof(text));

    assert_in_range(length, 10, sizeof(text) - 1);
    assert_int_equal(length, strlen(text));
}

#define SAYS(...) check_text(true, HERE, __VA_ARGS__)
#define HIDES(...) check_text(false, HERE, __VA_ARGS__)
/* For what only the device knows. */
#define DETAILS(...) check_text(on_this_device(EXPLAINS), HERE, __VA_ARGS__)

__attribute__((format(printf, 4, 5))) static void check_text(bool present, const char *file,
                                                             int line, const char *format, ...)
{
    va_list arguments;
    char part[128];

    va_start(arguments, format);
    vsnprintf(part, sizeof(part), format, arguments);
    va_end(arguments);
    if ((strstr(text, part) != NULL) != present)
        fail_at(file, line, "\"%s\" %s \"%s\"", text, present ? "lacks" : "has", part);
}

/* Turns to the reason in the responder's event, where the requester's lacks `detail`. */
static void ask_responder(const char *detail)
{
    if (on_this_device(EXPLAINS_REMOTELY) || !on_this_device(EXPLAINS))
        return;
    HIDES("%s", detail);
    snprintf(text, sizeof(text), "%s",
             expect_event(far, IBV_EVENT_QP_ACCESS_ERR, far->qp.id).reason);
}

/* Writes 3 bytes past a region of 64 that `far` has. */
static verbsd_mr overshoot(void)
{
    verbsd_mr mr = register_range(far, 0, 64, ALL_ACCESS);

    connect_new(IBV_QPT_RC);
    explain(near, COMPLETES(near, post(near, 0, 60, WR(RDMA_WRITE, KEYED(far, 7, mr.rkey))),
                            IBV_WC_REM_ACCESS_ERR));
    return mr;
}

CASE(a_write_past_a_region)
{
    verbsd_mr mr = overshoot();

    DETAILS("rkey %#x", mr.rkey);
    ask_responder("3 bytes past");
    DETAILS("%#" PRIx64 "..%#" PRIx64, address_of(far, 0), address_of(far, 64));
    DETAILS("3 bytes past");
}

CASE(another_owners_addresses_stay_hidden)
{
    close_peer(far);
    open_peer(far, other_socket);
    overshoot();
    HIDES("%" PRIx64, address_of(far, 0));
    HIDES("%" PRIx64, address_of(far, 64));
    HIDES("3 bytes");

    /* Its owner is told everything but the sender's addresses. */
    if (on_this_device(RESPONDER_EVENTS)) {
        snprintf(text, sizeof(text), "%s",
                 expect_event(far, IBV_EVENT_QP_ACCESS_ERR, far->qp.id).reason);
        SAYS("%" PRIx64, address_of(far, 64));
        HIDES("%" PRIx64, address_of(near, 0));
    }
}

CASE(another_owners_keys_stay_hidden)
{
    close_peer(far);
    open_peer(far, other_socket);
    connect_new(IBV_QPT_RC);
    explain(near, COMPLETES(near, post(near, 0, 8, WR(RDMA_READ, KEYED(far, 8, far->mr.rkey ^ 1))),
                            IBV_WC_REM_ACCESS_ERR));
    HIDES("%#x", far->mr.rkey);

    connect_new(IBV_QPT_RC);
    receive(far, MEMORY_SIZE - 4, 8);
    explain(near, COMPLETES(near, post(near, 0, 8, WR(SEND)), IBV_WC_REM_OP_ERR));
    HIDES("%#x", far->mr.lkey);
    HIDES("%" PRIx64, address_of(far, MEMORY_SIZE - 4));
    HIDES("%" PRIx64, address_of(far, 0));

    connect_new(IBV_QPT_RC);
    near->mr.lkey = far->mr.lkey;
    explain(near, COMPLETES(near, post(near, 0, 8, WR(SEND)), IBV_WC_LOC_PROT_ERR));
    HIDES("%" PRIx64, address_of(far, 0));
}

CASE(a_bad_lkey_and_the_flush_behind_it)
{
    struct ibv_wc first, flushed;

    connect_new(IBV_QPT_RC);
    near->mr.lkey ^= 1;
    first = COMPLETES(near, post(near, 0, 8, WR(SEND)), IBV_WC_LOC_PROT_ERR);
    flushed = COMPLETES(near, post(near, 0, 0, WR(SEND)), IBV_WC_WR_FLUSH_ERR);
    explain(near, first);
    SAYS("lkey %#x", near->mr.lkey);
    explain(near, flushed);
    SAYS("lkey %#x", near->mr.lkey);
}

CASE(a_short_receive_at_both_ends)
{
    uint64_t wr_id;

    connect_new(IBV_QPT_RC);
    wr_id = receive(far, 0, 123);
    explain(near, COMPLETES(near, post(near, 0, 457, WR(SEND)), on_this_device(LONG_SEND)));
    DETAILS("457");
    explain(far, COMPLETES(far, wr_id, on_this_device(SHORT_RECEIVE)));
    DETAILS("457");
    DETAILS("123");
    ignore_bytes(far, 0, 123);
}

CASE(a_missing_right_and_a_misaligned_address)
{
    verbsd_mr mr = register_range(far, 0, 64, IBV_ACCESS_REMOTE_READ);

    connect_new(IBV_QPT_RC);
    explain(near, COMPLETES(near, post(near, 0, 8, WR(RDMA_WRITE, KEYED(far, 0, mr.rkey))),
                            IBV_WC_REM_ACCESS_ERR));
    ask_responder("IBV_ACCESS_REMOTE_WRITE");
    DETAILS("IBV_ACCESS_REMOTE_WRITE");
    connect_new(IBV_QPT_RC);
    explain(near, COMPLETES(near, post(near, 0, 8, WR(ATOMIC_FETCH_AND_ADD, AT(far, 3))),
                            IBV_WC_REM_INV_REQ_ERR));
    SAYS("multiple of 8");
}

CASE(retries_name_the_peer)
{
    settings.rnr_retry = settings.retry_cnt = 0;
    connect_new(IBV_QPT_RC);
    explain(near, COMPLETES(near, post(near, 0, 8, WR(SEND)), IBV_WC_RNR_RETRY_EXC_ERR));
    DETAILS("QP %u", far->qp.qp_num);
    settings.timeout = 8;
    connect_new(IBV_QPT_RC);
    destroy(far, far->qp.id);
    explain(near, COMPLETES(near, post(near, 0, 8, WR(SEND)), IBV_WC_RETRY_EXC_ERR));
    DETAILS("QP %u", far->qp.qp_num);
}

CASE(a_refused_modify)
{
    struct ibv_qp_attr attr = attributes_towards(near, IBV_QPS_RTR);

    create_qp(near, usual_qp(near, IBV_QPT_RC));
    step_to(near, near, IBV_QPS_INIT);
    GIVES(-EINVAL,
          verbsd_modify_qp(near->connection, near->qp, &attr,
                           required_mask(IBV_QPT_RC, IBV_QPS_RTR) & ~IBV_QP_MIN_RNR_TIMER));
    snprintf(text, sizeof(text), "%s", verbsd_last_error());
    DETAILS("INIT to RTR needs IBV_QP_MIN_RNR_TIMER");
}

CASE(string_forms)
{
    struct ibv_sge sge = {0x7f00, 64, 0x1a01};

    verbsd_format_send_wr(&WR(RDMA_WRITE, .sg_list = &sge, .num_sge = 1, .remote_addr = 0x9000,
                              .rkey = 0x1a02, .send_flags = IBV_SEND_FENCE),
                          text, sizeof(text));
    SAYS("RDMA_WRITE");
    SAYS("FENCE");
    SAYS("0x9000");
    SAYS("0x1a02");
    verbsd_format_recv_wr(&(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}, text, sizeof(text));
    SAYS("0x7f00");
    verbsd_format_wc(&(struct ibv_wc){.status = IBV_WC_REM_ACCESS_ERR}, text, sizeof(text));
    SAYS("REM_ACCESS_ERR");
    verbsd_format_qp_attr(&(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS, .timeout = 19},
                          IBV_QP_STATE | IBV_QP_TIMEOUT, text, sizeof(text));
    SAYS("RTS");
    SAYS("19");
    assert_string_equal(
        verbsd_format_flags(VERBSD_QP_ATTR_MASK, IBV_QP_PORT | IBV_QP_AV, text, sizeof(text)),
        "IBV_QP_PORT|IBV_QP_AV");
}
