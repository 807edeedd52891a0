/*
 * Stands in for librdmacm on the simulated card. Every address is the card's, so ids reach each
 * other by port alone, and nothing is sent anywhere. A call out of turn gives EINVAL, as in Linux.
 */
#include "daemon/device/cm.h"
#include "tests/double/card.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Not calloc(), which a sweep of the daemon's allocations would fail. */
static void *kernel_memory(size_t size)
{
    void *memory;

    if (posix_memalign(&memory, sizeof(max_align_t), size) != 0)
        abort();
    return memset(memory, 0, size);
}

#define FIRST_FREE_PORT 40000
#define REJECTED_BY_PEER 28

enum state {
    IDLE,
    BOUND,
    LISTENING,
    ADDRESS_RESOLVED,
    ROUTE_RESOLVED,
    CALLING,
    CALLED,
    ANSWERED,
    ACCEPTED,
    CONNECTED,
    ENDED,
};

struct id {
    struct rdma_cm_id base;
    struct list link;
    enum state state;
    struct id *peer;
    struct ibv_sa_path_rec path;
};

struct event {
    struct rdma_cm_event base;
    struct list link;
    uint8_t data[CM_MAX_PRIVATE_DATA];
};

static struct list ids = LIST_INITIALIZER(ids), events = LIST_INITIALIZER(events);
static struct ibv_device device = {.name = "card0"};
static struct ibv_context context = {.device = &device};

static int fail_with(int code)
{
    errno = code;
    return -1;
}

static struct id *id_of(struct rdma_cm_id *id)
{
    return container_of(id, struct id, base);
}

static void raise_event(struct id *id, enum rdma_cm_event_type type, int status,
                        const struct rdma_conn_param *param)
{
    struct event *event = kernel_memory(sizeof(*event));

    event->base = (struct rdma_cm_event){.id = &id->base, .event = type, .status = status};
    if (param) {
        event->base.param.conn = *param;
        event->base.param.conn.private_data = event->data;
        memcpy(event->data, param->private_data, MIN(param->private_data_len, sizeof(event->data)));
    }
    list_append(&events, &event->link);
    eventfd_write(id->base.channel->fd, 1);
}

/* Begins the call `name`, which takes the id from one state to another. Needs the lock. */
static int step(const char *name, struct rdma_cm_id *id, enum state from, enum state to)
{
    if (card_call(name))
        return -1;
    if (id_of(id)->state != from)
        return fail_with(EINVAL);
    id_of(id)->state = to;
    return 0;
}

static void part(struct id *id, const struct rdma_conn_param *param)
{
    struct id *peer = id->peer;
    bool was_connected;

    if (!peer)
        return;
    was_connected = peer->state == CONNECTED;
    id->peer = peer->peer = NULL;
    peer->state = ENDED;
    raise_event(peer, was_connected ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_REJECTED,
                was_connected ? 0 : REJECTED_BY_PEER, param);
}

static struct id *find(const struct rdma_cm_id *like, in_port_t port, bool listening)
{
    list_for_each (id, &ids, struct id, link)
        if (&id->base != like && id->base.ps == like->ps &&
            id->base.route.addr.src_sin.sin_port == port && (!listening || id->state == LISTENING))
            return id;
    return NULL;
}

/* With no context in it, as the daemon would otherwise close the descriptors of one. */
struct ibv_context **rdma_get_devices(int *count)
{
    static struct ibv_context *none[1];

    return card_call("rdma_get_devices") ? NULL : none;
}

void rdma_free_devices(struct ibv_context **list)
{
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct rdma_event_channel *channel = card_create("rdma_create_event_channel", sizeof(*channel));

    if (channel)
        channel->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE);
    return channel;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    close(channel->fd);
    free(channel);
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **made, void *user,
                   enum rdma_port_space space)
{
    struct id *id = card_create("rdma_create_id", sizeof(*id));

    if (!id)
        return -1;
    id->base = (struct rdma_cm_id){.channel = channel, .ps = space};
    *made = &id->base;

    CARD_LOCKED;
    list_append(&ids, &id->link);
    return 0;
}

static void free_id(struct id *id)
{
    part(id, NULL);
    list_for_each_safe (event, &events, struct event, link) {
        if (event->base.id == &id->base) {
            eventfd_read(id->base.channel->fd, &(eventfd_t){0});
            list_remove(&event->link);
            free(event);
        }
    }
    list_remove(&id->link);
    free(id);
}

int rdma_destroy_id(struct rdma_cm_id *base)
{
    CARD_LOCKED;
    /* Requests that were never fetched go with their listener. */
    if (id_of(base)->state == LISTENING)
        list_for_each_safe (id, &ids, struct id, link)
            if (&id->base != base && id->base.channel == base->channel)
                free_id(id);
    free_id(id_of(base));
    return 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
    CARD_LOCKED;
    if (card_call("rdma_migrate_id"))
        return -1;
    list_for_each (event, &events, struct event, link) {
        if (event->base.id == id) {
            eventfd_read(id->channel->fd, &(eventfd_t){0});
            eventfd_write(channel->fd, 1);
        }
    }
    id->channel = channel;
    return 0;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **found)
{
    CARD_LOCKED;
    list_for_each (event, &events, struct event, link) {
        if (event->base.id->channel == channel) {
            eventfd_read(channel->fd, &(eventfd_t){0});
            list_remove(&event->link);
            *found = &event->base;
            return 0;
        }
    }
    return fail_with(EAGAIN);
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    free(event);
    return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int option, void *value, size_t size)
{
    return card_call("rdma_set_option") ? -1 : 0;
}

static void copy_address(struct sockaddr *to, const struct sockaddr *from)
{
    memcpy(to, from,
           from->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
}

static void attach(struct rdma_cm_id *id)
{
    id->verbs = &context;
    id->port_num = 1;
}

static void add_path(struct id *id)
{
    id->path = (struct ibv_sa_path_rec){.dlid = htons(CARD_LID), .mtu = IBV_MTU_4096};
    id->base.route.path_rec = &id->path;
    id->base.route.num_paths = 1;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address)
{
    in_port_t port = ((struct sockaddr_in *)address)->sin_port;

    CARD_LOCKED;
    if (port && find(id, port, false))
        return fail_with(EADDRINUSE);
    if (step("rdma_bind_addr", id, IDLE, BOUND))
        return -1;
    for (int next = FIRST_FREE_PORT; !port || find(id, port, false); next++)
        port = htons(next);
    copy_address(&id->route.addr.src_addr, address);
    id->route.addr.src_sin.sin_port = port;
    return 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    CARD_LOCKED;
    return step("rdma_listen", id, BOUND, LISTENING);
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *destination,
                      int timeout_ms)
{
    in_port_t port = id->route.addr.src_sin.sin_port;

    CARD_LOCKED;
    if (step("rdma_resolve_addr", id, BOUND, ADDRESS_RESOLVED))
        return -1;
    copy_address(&id->route.addr.dst_addr, destination);
    copy_address(&id->route.addr.src_addr, destination);
    id->route.addr.src_sin.sin_port = port;
    attach(id);
    raise_event(id_of(id), RDMA_CM_EVENT_ADDR_RESOLVED, 0, NULL);
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    CARD_LOCKED;
    if (step("rdma_resolve_route", id, ADDRESS_RESOLVED, ROUTE_RESOLVED))
        return -1;
    add_path(id_of(id));
    raise_event(id_of(id), RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL);
    return 0;
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
    attr->port_num = 1;
    *mask = IBV_QP_STATE | IBV_QP_PORT;
    return card_call("rdma_init_qp_attr") ? -1 : 0;
}

int rdma_connect(struct rdma_cm_id *base, struct rdma_conn_param *param)
{
    struct id *id = id_of(base), *listener, *called;

    CARD_LOCKED;
    if (step("rdma_connect", base, ROUTE_RESOLVED, CALLING))
        return -1;
    listener = find(base, base->route.addr.dst_sin.sin_port, true);
    if (!listener) {
        id->state = ENDED;
        raise_event(id, RDMA_CM_EVENT_REJECTED, CM_REJECTED_NO_LISTENER, NULL);
        return 0;
    }
    called = id->peer = kernel_memory(sizeof(*called));
    *called = (struct id){
        .base = {.channel = listener->base.channel, .ps = base->ps}, .state = CALLED, .peer = id};
    called->base.route.addr.src_storage = base->route.addr.dst_storage;
    called->base.route.addr.dst_storage = base->route.addr.src_storage;
    attach(&called->base);
    add_path(called);
    list_append(&ids, &called->link);
    raise_event(called, RDMA_CM_EVENT_CONNECT_REQUEST, 0, param);
    return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
    bool is_datagram = id->ps == RDMA_PS_UDP;
    struct id *caller;

    CARD_LOCKED;
    if (step("rdma_accept", id, CALLED, is_datagram ? ENDED : ACCEPTED))
        return -1;
    caller = id_of(id)->peer;
    caller->state = is_datagram ? ENDED : ANSWERED;
    if (is_datagram)
        caller->peer = id_of(id)->peer = NULL;
    raise_event(caller, is_datagram ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, 0,
                param);
    return 0;
}

int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t length)
{
    CARD_LOCKED;
    if (step("rdma_reject", id, id_of(id)->state == ANSWERED ? ANSWERED : CALLED, ENDED))
        return -1;
    part(id_of(id), &(struct rdma_conn_param){data, length});
    return 0;
}

static void establish(struct id *id)
{
    if (id->state != ACCEPTED)
        return;
    id->state = CONNECTED;
    raise_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, NULL);
}

int rdma_establish(struct rdma_cm_id *id)
{
    CARD_LOCKED;
    if (step("rdma_establish", id, ANSWERED, CONNECTED))
        return -1;
    establish(id_of(id)->peer);
    return 0;
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type type)
{
    CARD_LOCKED;
    if (step("rdma_notify", id, ACCEPTED, ACCEPTED))
        return -1;
    establish(id_of(id));
    return 0;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
    CARD_LOCKED;
    if (step("rdma_disconnect", id, CONNECTED, ENDED))
        return -1;
    part(id_of(id), NULL);
    raise_event(id_of(id), RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
    return 0;
}
