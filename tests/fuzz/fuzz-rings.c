/*
 * A client with connected QPs writes to its rings and wake page: well-formed work, work with wrong
 * fields, and any bytes anywhere. Requests come in between.
 */
#include "proto/ring.h"
#include "tests/fuzz/scene.h"

#include <string.h>
#include <sys/eventfd.h>

#define MAX_STEPS 128

struct player {
    struct peer *peer;
    struct ring send, recv, srq, cq;
    struct ring_wake_page *page;
    uint32_t sends, receives, kicks;
    uint32_t remote_qp;
    uint8_t flags;
};

static uint64_t own(const struct player *player, enum kind kind, unsigned age)
{
    return recent_at(&player->peer->handles[kind], age);
}

static void kick(struct player *player, uint64_t handle)
{
    player->page->kicks[player->kicks++ % RING_KICK_SLOTS] = handle;
    eventfd_write(player->peer->doorbell, 1);
}

static void overwrite(void *memory, size_t size, struct input *input)
{
    uint64_t value = input_number(input);
    size_t width = (size_t)1 << input_byte(input) % 4;

    memcpy((char *)memory + input_number(input) % (size / width) * width, &value, width);
}

static uint16_t fill_sges(const struct player *player, struct ring_sge *sges, struct input *input)
{
    uint16_t count = (input_byte(input) + 1) % 4;

    for (uint16_t i = 0; i < count; i++)
        sges[i] = (struct ring_sge){IOVA + input_byte(input) * 96, input_number(input) ^ 8,
                                    recent_at(&player->peer->lkeys, 0)};
    return count;
}

static void publish(struct player *player, const struct ring *ring, uint32_t index, uint64_t owner,
                    struct input *input)
{
    uint8_t how = input_byte(input);

    ring_publish(ring, index);
    for (int i = 0; i < how % 4; i++)
        overwrite(ring_entry(ring, index), ring->stride, input);
    if (!(how & 4))
        kick(player, owner);
    if (!(how & 8))
        host_turn();
}

static void post_send(struct player *player, struct input *input)
{
    struct ring_send *entry = ring_entry(&player->send, player->sends);
    uint32_t rkey = recent_at(&shared_numbers[NUMBER_RKEY], input_byte(input));

    *entry = (struct ring_send){.wr_id = player->sends, .immediate = rkey};
    entry->opcode = input_byte(input) % 12;
    entry->flags = input_byte(input) % 16 ^ IBV_SEND_SIGNALED;
    entry->remote_srqn = recent_at(&shared_numbers[NUMBER_SRQ], 0);
    entry->count = fill_sges(player, (struct ring_sge *)(entry + 1), input);
    if (scene_qp_type(player->flags) == IBV_QPT_UD) {
        entry->ud.ah = own(player, KIND_AH, 0);
        entry->ud.remote_qpn = player->flags & SCENE_MULTICAST ? 0xffffff : player->remote_qp;
    } else if (entry->opcode == IBV_WR_BIND_MW) {
        entry->bind = (typeof(entry->bind)){
            own(player, KIND_MW, 0), own(player, KIND_MR, 0), IOVA, input_byte(input), rkey,
            IBV_ACCESS_REMOTE_WRITE};
    } else {
        entry->remote.addr = IOVA + input_number(input);
        entry->remote.rkey = rkey;
    }
    publish(player, &player->send, player->sends++, own(player, KIND_QP, 0), input);
}

static void post_receive(struct player *player, struct input *input)
{
    enum ibv_qp_type type = scene_qp_type(player->flags);
    bool shared = type == IBV_QPT_XRC_SEND || (type != IBV_QPT_UC && (player->flags & SCENE_SRQ));
    const struct ring *ring = shared ? &player->srq : &player->recv;
    struct ring_recv *entry = ring_entry(ring, player->receives);

    *entry = (struct ring_recv){.count = fill_sges(player, (struct ring_sge *)(entry + 1), input)};
    publish(player, ring, player->receives++, own(player, shared ? KIND_SRQ : KIND_QP, 0), input);
}

static void poll_and_arm(struct player *player, struct input *input)
{
    struct ring_header *header = player->cq.header;

    for (int i = 0; i < RING_ENTRIES && ring_peek(&player->cq, header->head); i++)
        header->head++;
    header->armed = input_byte(input);
}

static void spoil_header(struct player *player, struct input *input)
{
    const struct ring *rings[] = {&player->cq, &player->send, &player->recv, &player->srq};
    struct ring_header *header = rings[input_byte(input) % ARRAY_SIZE(rings)]->header;
    _Atomic uint32_t *words[] = {
        &header->head,     &header->watched, &header->flags,         &header->qp_state,
        &header->consumed, &header->retired, &player->page->watched, &player->page->client_cpu,
    };
    _Atomic uint32_t *word = words[input_byte(input) % ARRAY_SIZE(words)];

    *word += input_number(input);
}

static void spoil_anything(struct player *player, struct input *input)
{
    overwrite(player->peer->memory, AT_DATA, input);
}

static void kick_anything(struct player *player, struct input *input)
{
    uint64_t handle = own(player, input_byte(input) % KIND_COUNT, 0);

    handle += input_number(input);
    for (int i = input_byte(input); i >= 0; i--)
        kick(player, handle);
    host_turn();
}

static void send_request(struct player *player, struct input *input)
{
    draft_call(player->peer, compose_any(player->peer, input));
}

static void change_memory_or_card(struct player *player, struct input *input)
{
    if (ON_CARD)
        host_fail_card_call(input_byte(input) % 8);
    else
        scene_register_range(player->peer, input);
}

static void reconnect(struct player *player, struct input *input)
{
    scene_connect(player->peer, player->flags, player->remote_qp);
}

static void pause_and_read(struct player *player, struct input *input)
{
    host_skip_time(input_byte(input) * NS_PER_MS);
    peer_read_events(player->peer);
}

static struct ring ring_at(const struct peer *peer, size_t offset, uint32_t stride)
{
    return (struct ring){(struct ring_header *)(peer->memory + offset), RING_ENTRIES, stride};
}

static struct player join(struct peer *peer, uint8_t flags)
{
    scene_greet(peer);
    require(scene_furnish(peer, flags), "the daemon refused to set up the queues");
    return (struct player){
        .peer = peer,
        .flags = flags,
        .page = (struct ring_wake_page *)(peer->memory + AT_WAKE_PAGE),
        .send = ring_at(peer, AT_SEND_RING, SEND_STRIDE),
        .recv = ring_at(peer, AT_RECV_RING, OTHER_STRIDE),
        .srq = ring_at(peer, AT_SRQ_RING, OTHER_STRIDE),
        .cq = ring_at(peer, AT_CQ_RING, OTHER_STRIDE),
    };
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const actions[16])(struct player *, struct input *) = {
        poll_and_arm, spoil_header, spoil_anything, kick_anything,
        send_request, send_request, reconnect,      pause_and_read,
        post_receive, post_receive, post_receive,   change_memory_or_card,
    };
    struct input input = {data, size};
    uint8_t flags = input_byte(&input);
    /* Every scene here has rings, so that bit says whether the QP talks to another client's. */
    size_t count = flags & SCENE_RINGS && scene_qp_type(flags) != IBV_QPT_XRC_SEND ? 2 : 1;
    struct player players[2];

    host_begin();
    for (size_t i = 0; i < count; i++)
        players[i] = join(&peers[i], flags | SCENE_RINGS);
    for (size_t i = 0; i < count; i++) {
        players[i].remote_qp = recent_at(&shared_numbers[NUMBER_QP], i);
        require(scene_connect(&peers[i], flags, players[i].remote_qp), "the QP did not reach RTS");
    }
    for (int step = 0; step < MAX_STEPS && input.left; step++) {
        uint8_t choice = input_byte(&input);
        size_t action = choice % ARRAY_SIZE(actions);

        (actions[action] ? actions[action] : post_send)(&players[choice / 128 % count], &input);
    }
    host_turn();
    host_end();
    return 0;
}
