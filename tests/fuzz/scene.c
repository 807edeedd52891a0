#include "tests/fuzz/scene.h"

#include "tests/harness/connect.h"
#include "util/macros.h"

#include <rdma/rdma_cma.h>

static uint64_t latest(const struct peer *peer, enum kind kind)
{
    return recent_at(&peer->handles[kind], 0);
}

enum ibv_qp_type scene_qp_type(uint8_t flags)
{
    static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND};

    return types[flags & SCENE_TYPE_MASK];
}

void scene_greet(struct peer *peer)
{
    if (peer->socket >= 0)
        return;
    peer_connect(peer);
    ask(peer, "hello");
}

static bool make_queues(struct peer *peer, uint8_t flags)
{
    enum ibv_qp_type type = scene_qp_type(flags);
    bool is_xrc = type == IBV_QPT_XRC_SEND, rings = flags & SCENE_RINGS;

    if (!ask(peer, "create_cq", {"channel", latest(peer, KIND_CHANNEL)}, {"ring", rings}))
        return false;
    if (is_xrc &&
        !(ask(peer, "open_xrcd") && ask(peer, "create_qp", {"qp_type", IBV_QPT_XRC_RECV})))
        return false;
    if ((is_xrc || (flags & SCENE_SRQ)) &&
        !ask(peer, "create_srq", {"xrcd", is_xrc ? latest(peer, KIND_XRCD) : 0},
             {"cq", is_xrc ? latest(peer, KIND_CQ) : 0}, {"ring", rings}, {"offset", AT_SRQ_RING}))
        return false;
    return ask(peer, "create_qp", {"qp_type", type}, {"send_ring", rings}, {"recv_ring", rings},
               {"srq", flags & SCENE_SRQ && type != IBV_QPT_UC ? latest(peer, KIND_SRQ) : 0},
               {"sq_sig_all", !!(flags & SCENE_SIGNAL_ALL)});
}

bool scene_furnish(struct peer *peer, uint8_t flags)
{
    bool made = ask(peer, "open_device") && ask(peer, "share_buffer") && ask(peer, "alloc_pd") &&
                ask(peer, "alloc_mw", {"type", flags & SCENE_TYPE_1_WINDOW ? 1 : 2}) &&
                ask(peer, "reg_mr") && ask(peer, "create_channel");

    if (flags & SCENE_RINGS)
        ask(peer, "attach_wake_page");
    if (!made || !make_queues(peer, flags))
        return false;
    if (scene_qp_type(flags) != IBV_QPT_UD)
        return true;
    if (!(flags & SCENE_MULTICAST))
        return ask(peer, "create_ah");
    return ask(peer, "attach_mcast") &&
           ask(peer, "create_ah", {"is_global", 1}, {"dgid", 16}, {"dlid", 0xc001});
}

static bool walk(struct peer *peer, uint64_t qp, enum ibv_qp_type type, bool is_patient,
                 uint32_t remote_qp)
{
    for (enum ibv_qp_state state = IBV_QPS_RESET; state <= IBV_QPS_RTS; state++)
        if (!ask(peer, "modify_qp", {"qp", qp}, {"attr_mask", required_mask(type, state)},
                 {"qp_state", state}, {"dest_qp_num", remote_qp}, {"alt_ah_attr", 0}, {"cap", 0},
                 {"timeout", is_patient ? 0 : 4}, {"retry_cnt", 1}, {"min_rnr_timer", 1},
                 {"rnr_retry", is_patient ? 7 : 1}))
            return false;
    return true;
}

bool scene_connect(struct peer *peer, uint8_t flags, uint32_t remote_qp)
{
    enum ibv_qp_type type = scene_qp_type(flags);
    const struct recent *numbers = &shared_numbers[NUMBER_QP];
    bool is_patient = flags & SCENE_PATIENT;

    if (type != IBV_QPT_XRC_SEND)
        return walk(peer, latest(peer, KIND_QP), type, is_patient, remote_qp);
    /* The sender talks to the target that was made just before it. */
    return walk(peer, recent_at(&peer->handles[KIND_QP], 1), IBV_QPT_XRC_RECV, is_patient,
                recent_at(numbers, 0)) &&
           walk(peer, latest(peer, KIND_QP), type, is_patient, recent_at(numbers, 1));
}

void scene_register_range(struct peer *peer, struct input *input)
{
    ask(peer, "share_address_space");
    if (draft_call(peer, compose(peer, "reg_range", NULL, input)) && (input_byte(input) & 1))
        ask(peer, "exchange_keys", {"second", recent_at(&peer->handles[KIND_MR], 1)});
}

void scene_handshake(struct peer *server, struct peer *client, bool is_datagram, unsigned steps)
{
    static const struct {
        bool on_server;
        const char *request;
    } script[] = {
        {true, "cm_create_channel"}, {true, "cm_create_id"},       {true, "cm_bind"},
        {true, "cm_listen"},         {false, "cm_create_channel"}, {false, "cm_create_id"},
        {false, "cm_resolve_addr"},  {false, "cm_resolve_route"},  {false, "cm_connect"},
        {true, "cm_get_event"},      {true, "cm_accept"},          {false, "cm_establish"},
    };

    for (size_t i = 0; i < MIN(steps, ARRAY_SIZE(script)); i++)
        ask(script[i].on_server ? server : client, script[i].request,
            {"port_space", is_datagram ? RDMA_PS_UDP : RDMA_PS_TCP});
}
