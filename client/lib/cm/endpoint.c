/* Blocking listen, accept and connect, made of the event-driven calls. */
#include "client/lib/verbs/verbs.h"
#include "proto/cm.h"

#include <netdb.h>
#include <stdio.h>
#include <verbsd_cm.h>

#define DEFAULT_DEPTH 64
#define RESOLVE_TIMEOUT_MS 5000
#define RETRY_FOR_EVER 7

struct attempt {
    struct verbsd *connection;
    struct verbsd_endpoint_attr attr;
    uint64_t deadline;
    struct verbsd_endpoint made;
    struct verbsd_cm_event event; /* the latest */
};

static int begin(struct attempt *attempt, struct verbsd *connection,
                 const struct verbsd_endpoint_attr *attr, const struct verbsd_endpoint *endpoint)
{
    int error = attr ? sized_check(attr, sizeof(*attr), "the endpoint's attributes") : 0;

    *attempt = (struct attempt){.connection = connection, .made.size = endpoint->size};
    if (!error && endpoint->size)
        error = sized_check_room(endpoint->size, sizeof(*endpoint), "the endpoint");
    if (!error && attr)
        attempt->attr = *attr;
    attempt->deadline = deadline_after(attempt->attr.timeout_ms ?: -1);
    return error;
}

int verbsd_close_endpoint(struct verbsd *connection, const struct verbsd_endpoint *endpoint)
{
    int channel = verbsd_destroy(connection, endpoint->channel.id, 0, NULL);
    int context = verbsd_destroy(connection, endpoint->context.id, 0, NULL);

    return MIN(MIN(channel, context), 0);
}

/* Keeps the sentence of the failure that led here. */
static void abandon(struct attempt *attempt)
{
    char reason[ERROR_TEXT_SIZE];

    snprintf(reason, sizeof(reason), "%s", verbsd_last_error());
    verbsd_close_endpoint(attempt->connection, &attempt->made);
    last_error_set("%s", reason);
    attempt->made = (struct verbsd_endpoint){.size = attempt->made.size};
}

static int errno_of(const struct verbsd_cm_event *event)
{
    if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL)
        return ENODEV;
    if (event->type == RDMA_CM_EVENT_REJECTED)
        return ECONNREFUSED;
    return event->status < 0 ? -event->status : ECONNRESET;
}

static int await(struct attempt *attempt, verbsd_cm_channel channel, enum rdma_cm_event_type type)
{
    struct verbsd_cm_event *event = &attempt->event;
    int error;

    do
        error = verbsd_cm_get_event(attempt->connection, channel,
                                    deadline_left_ms(attempt->deadline), event);
    while (!error && event->type == RDMA_CM_EVENT_ADDR_CHANGE);
    if (error == -EAGAIN)
        return fail(ETIMEDOUT, "no %s came within %d ms", cm_event_name(type),
                    attempt->attr.timeout_ms);
    if (error || event->type == type)
        return error;
    error = errno_of(event);
    return fail(error, "%s: %s", cm_event_name(event->type),
                event->reason[0] ? event->reason : strerror(error));
}

static int make_id(struct attempt *attempt)
{
    struct verbsd_endpoint *made = &attempt->made;

    return verbsd_cm_create_channel(attempt->connection, &made->channel)
               ?: verbsd_cm_create_id(attempt->connection, made->channel, RDMA_PS_TCP, &made->id);
}

/* On the device of the latest event. */
static int make_qp(struct attempt *attempt)
{
    static const struct ibv_qp_cap none, usual = {DEFAULT_DEPTH, DEFAULT_DEPTH, 1, 1, 0};
    struct verbsd_qp_attr attr = {.type = IBV_QPT_RC, .cap = attempt->attr.cap};
    struct verbsd *connection = attempt->connection;
    struct verbsd_endpoint *made = &attempt->made;
    int error;

    made->qp = attempt->attr.qp;
    if (made->qp.id)
        return 0;
    if (!memcmp(&attr.cap, &none, sizeof(none)))
        attr.cap = usual;
    error = verbsd_open_device(connection, attempt->event.route.device, &made->context) ?: verbsd_alloc_pd(connection, made->context, &made->pd) ?: verbsd_create_cq(connection, made->context,
                                 attr.cap.max_send_wr + attr.cap.max_recv_wr, NULL, &made->cq);
    attr.pd = made->pd;
    attr.send_cq = attr.recv_cq = made->cq;
    return error ?: verbsd_create_qp(connection, &attr, &made->qp);
}

/* rdma_cm has a sender wait 655 ms for a missing receive, which here is the usual case. */
static int start_qp(struct attempt *attempt)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS, .min_rnr_timer = RNR_TIMER_640_US};
    struct verbsd_endpoint *made = &attempt->made;

    return verbsd_cm_move_qp(attempt->connection, made->id, made->qp, IBV_QPS_RTS)
               ?: verbsd_modify_qp(attempt->connection, made->qp, &attr,
                                   IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER);
}

static struct rdma_conn_param conn_param(const struct attempt *attempt)
{
    return (struct rdma_conn_param){
        .responder_resources = RDMA_MAX_RESP_RES,
        .initiator_depth = RDMA_MAX_INIT_DEPTH,
        .retry_count = RETRY_FOR_EVER,
        .rnr_retry_count = RETRY_FOR_EVER,
        .qp_num = attempt->made.qp.qp_num,
    };
}

/* Tries `step` with each address of `host`, until one gives no error. */
static int with_each_address(struct attempt *attempt, const char *host, uint16_t port,
                             int (*step)(struct attempt *, const struct sockaddr *))
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    char service[sizeof("65535")];
    int result;

    snprintf(service, sizeof(service), "%u", port);
    result = getaddrinfo(host, service, &hints, &found);
    if (result)
        return fail(EHOSTUNREACH, "cannot look up '%s': %s", host ?: "", gai_strerror(result));
    for (const struct addrinfo *entry = found; entry; entry = entry->ai_next) {
        result = make_id(attempt) ?: step(attempt, entry->ai_addr);
        if (result >= 0)
            break;
        abandon(attempt);
        if (result == -EINTR)
            break;
    }
    freeaddrinfo(found);
    return result;
}

static int listen_at(struct attempt *attempt, const struct sockaddr *address)
{
    struct verbsd *connection = attempt->connection;
    verbsd_cm_id id = attempt->made.id;
    struct verbsd_cm_route route;
    int error = 0;

    if (address->sa_family == AF_INET6)
        error = verbsd_cm_set_option(connection, id, RDMA_OPTION_ID_AFONLY, 0);
    if (error || (error = verbsd_cm_bind(connection, id, address)) ||
        (error = verbsd_cm_listen(connection, id, 0)) ||
        (error = verbsd_cm_query(connection, id, &route)))
        return error;
    return cm_address_port((union cm_address *)&route.source);
}

int verbsd_listen(struct verbsd *connection, const char *host, uint16_t port,
                  struct verbsd_endpoint *listener)
{
    struct attempt attempt;
    int result = begin(&attempt, connection, NULL, listener);

    if (result)
        return result;
    result = with_each_address(&attempt, host ?: "::", port, listen_at);
    /* The host, or the tenant, may have no IPv6. */
    if (!host && (result == -EAFNOSUPPORT || result == -EACCES))
        result = with_each_address(&attempt, "0.0.0.0", port, listen_at);
    if (result >= 0)
        *listener = attempt.made;
    return result;
}

static int answer(struct attempt *attempt)
{
    struct verbsd *connection = attempt->connection;
    struct verbsd_endpoint *made = &attempt->made;
    struct rdma_conn_param param;
    int error;

    made->id = attempt->event.id;
    if ((error = verbsd_cm_create_channel(connection, &made->channel)) ||
        (error = verbsd_cm_migrate_id(connection, made->id, made->channel))) {
        verbsd_destroy(connection, made->id.id, 0, NULL);
        return error;
    }
    if ((error = make_qp(attempt)) || (error = start_qp(attempt)))
        return error;
    param = conn_param(attempt);
    error = verbsd_cm_accept(connection, made->id, &param);
    if (error == -EINVAL)
        return fail(ECONNABORTED, "the caller gave up: %s", verbsd_last_error());
    return error ?: await(attempt, made->channel, RDMA_CM_EVENT_ESTABLISHED);
}

int verbsd_accept(struct verbsd *connection, const struct verbsd_endpoint *listener,
                  const struct verbsd_endpoint_attr *attr, struct verbsd_endpoint *endpoint)
{
    struct attempt attempt;
    int error = begin(&attempt, connection, attr, endpoint);

    if (error || (error = await(&attempt, listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST)))
        return error;
    error = answer(&attempt);
    if (error)
        abandon(&attempt);
    else
        *endpoint = attempt.made;
    return error == -ECONNREFUSED ? -ECONNABORTED : error;
}

static int connect_at(struct attempt *attempt, const struct sockaddr *address)
{
    struct verbsd *connection = attempt->connection;
    struct verbsd_endpoint *made = &attempt->made;
    struct rdma_conn_param param;
    int error;

    if ((error = verbsd_cm_resolve_addr(connection, made->id, NULL, address, RESOLVE_TIMEOUT_MS)) ||
        (error = await(attempt, made->channel, RDMA_CM_EVENT_ADDR_RESOLVED)) ||
        (error = verbsd_cm_resolve_route(connection, made->id, RESOLVE_TIMEOUT_MS)) ||
        (error = await(attempt, made->channel, RDMA_CM_EVENT_ROUTE_RESOLVED)) ||
        (error = make_qp(attempt)))
        return error;
    param = conn_param(attempt);
    if ((error = verbsd_cm_connect(connection, made->id, &param)) ||
        (error = await(attempt, made->channel, RDMA_CM_EVENT_CONNECT_RESPONSE)))
        return error;
    return start_qp(attempt) ?: verbsd_cm_establish(connection, made->id);
}

int verbsd_connect_to(struct verbsd *connection, const char *host, uint16_t port,
                      const struct verbsd_endpoint_attr *attr, struct verbsd_endpoint *endpoint)
{
    struct attempt attempt;
    int error = begin(&attempt, connection, attr, endpoint)
                    ?: with_each_address(&attempt, host, port, connect_at);

    if (!error)
        *endpoint = attempt.made;
    return error;
}
