/* Three clients send requests in any order: valid, spoiled, damaged on the wire, or plain noise. */
#include "proto/frame.h"
#include "tests/fuzz/scene.h"
#include "util/macros.h"

#include <endian.h>

#define MAX_STEPS 64

static void send_request(struct peer *peer, struct input *input)
{
    draft_call(peer, compose_any(peer, input));
}

static void send_pipelined(struct peer *peer, struct input *input)
{
    unsigned count = input_byte(input) % 8;

    for (unsigned i = 0; i < count; i++)
        draft_send(peer, compose_any(peer, input));
    if (input_byte(input) & 1) {
        host_turn();
        peer_hang_up(peer);
    }
    while (count--)
        peer_await_reply(peer);
}

static void send_damaged(struct peer *peer, struct input *input)
{
    struct draft draft = compose_any(peer, input);
    size_t place = input_byte(input) % (draft.size - FRAME_HEADER_SIZE);

    draft.frame[FRAME_HEADER_SIZE + place] = input_byte(input);
    draft_call(peer, draft);
}

static void send_input(struct peer *peer, struct input *input, size_t size, int fd)
{
    peer_send(peer, input->data, size, fd);
    input->data += size;
    input->left -= size;
}

static size_t pick_size(struct input *input)
{
    size_t size = input_byte(input);

    return MIN(size, input->left);
}

static void send_raw_frame(struct peer *peer, struct input *input)
{
    size_t size = pick_size(input);

    peer_send(peer, &(uint32_t){htole32(size)}, FRAME_HEADER_SIZE, -1);
    host_turn();
    send_input(peer, input, size, -1);
    peer_await_reply(peer);
}

/* On a new connection too, before any hello. */
static void send_noise(struct peer *peer, struct input *input)
{
    uint8_t how = input_byte(input);

    if (how & 1) {
        peer_hang_up(peer);
        peer_connect(peer);
    }
    for (int i = 0; i < how / 8; i++) {
        send_input(peer, input, pick_size(input), how & 2 ? peer->memfd : -1);
        host_turn();
    }
    peer_hang_up(peer);
}

static void furnish(struct peer *peer, struct input *input)
{
    uint8_t flags = input_byte(input);

    if (scene_furnish(peer, flags))
        scene_connect(peer, flags, recent_at(&shared_numbers[NUMBER_QP], input_byte(input)));
}

static void reconnect_qp(struct peer *peer, struct input *input)
{
    uint8_t flags = input_byte(input);

    scene_connect(peer, flags, recent_at(&shared_numbers[NUMBER_QP], input_byte(input)));
}

static void shake_hands(struct peer *peer, struct input *input)
{
    uint8_t how = input_byte(input);
    struct peer *client = &peers[how / 32 % PEER_COUNT];

    scene_greet(client);
    scene_handshake(peer, client, how & 16, how % 16);
}

static void receive(struct peer *peer, struct input *input)
{
    enum kind kind = input_byte(input) & 1 ? KIND_SRQ : KIND_QP;
    struct setting settings[] = {{"queue", recent_at(&peer->handles[kind], 0)}, {0}};

    draft_call(peer, compose(peer, "post_recv", settings, input));
}

static void pause_and_read(struct peer *peer, struct input *input)
{
    host_skip_time(input_byte(input) * NS_PER_MS);
    peer_read_events(peer);
}

static void fail_card_call(struct peer *peer, struct input *input)
{
    host_fail_card_call(input_byte(input) % 32);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const actions[16])(struct peer *, struct input *) = {
        send_pipelined, send_damaged,         send_raw_frame, send_noise,
        furnish,        reconnect_qp,         shake_hands,    receive,
        pause_and_read, scene_register_range, fail_card_call,
    };
    struct input input = {data, size};

    host_begin();
    for (int step = 0; step < MAX_STEPS && input.left; step++) {
        uint8_t choice = input_byte(&input);
        /* Mostly the first, so that its state grows deep. */
        struct peer *peer = &peers[choice < 192 ? 0 : choice / 32 - 5];
        size_t action = choice % ARRAY_SIZE(actions);

        scene_greet(peer);
        (actions[action] ? actions[action] : send_request)(peer, &input);
    }
    host_end();
    return 0;
}
