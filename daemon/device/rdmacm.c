/*
 * The host's connection manager. Each socket has an event channel of its own, so that the loop can
 * leave one alone while a worker uses it, and read all the others.
 */
#include "daemon/device/cm.h"
#include "daemon/device/ibverbs/driver.h"
#include "util/macros.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct host_socket {
    struct cm_socket base;
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;
};

/*
 * librdmacm opens a context on each device and, once the last device is gone, never closes it. A
 * driver that cannot disassociate, such as rxe, then holds up its own removal for ever. So the
 * daemon keeps a reference to each of these contexts, and cuts it off from the kernel when its
 * device goes.
 */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context **held; /* from rdma_get_devices() */

static bool is_listed(struct ibv_device **listed, const struct ibv_context *context)
{
    /* libibverbs gives the same struct for a device for as long as anyone refers to it. */
    while (*listed && *listed != context->device)
        listed++;
    return *listed != NULL;
}

/* The descriptors stay open, as /dev/null, since librdmacm may yet close them. */
static void cut_off(const struct ibv_context *context)
{
    int null = open("/dev/null", O_RDONLY | O_CLOEXEC);

    if (null < 0)
        return;
    dup3(null, context->cmd_fd, O_CLOEXEC);
    dup3(null, context->async_fd, O_CLOEXEC);
    close(null);
}

/* Needs the lock. Returns whether the host has a device that is not held. */
static bool cut_off_removed(void)
{
    int unheld = 0;
    struct ibv_device **listed = ibv_get_device_list(&unheld);

    if (!listed)
        return !held;
    for (struct ibv_context **context = held; context && *context; context++) {
        if (is_listed(listed, *context))
            unheld--;
        else
            cut_off(*context);
    }
    ibv_free_device_list(listed);
    return unheld > 0 || !held;
}

/* Slow. Has librdmacm open the host's devices now, which it would otherwise do on the loop. */
static int hold_devices(struct error *error)
{
    int result = 0;

    pthread_mutex_lock(&lock);
    if (cut_off_removed()) {
        struct ibv_context **fresh = rdma_get_devices(NULL);

        if (!fresh)
            result = refuse(error, ENODEV, "librdmacm finds no device: %s", strerror(errno));
        else if (held)
            rdma_free_devices(held);
        if (fresh)
            held = fresh;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

void rdmacm_release_removed_devices(void)
{
    pthread_mutex_lock(&lock);
    if (held)
        cut_off_removed();
    pthread_mutex_unlock(&lock);
}

static struct rdma_cm_id *id_of(const struct cm_socket *socket)
{
    return container_of(socket, struct host_socket, base)->id;
}

/* librdmacm fails with -1 and errno. */
static int check(int result, const char *call, struct error *error)
{
    int code = errno ? errno : EIO;

    return result ? refuse(error, code, "%s failed: %s", call, strerror(code)) : 0;
}

/* With a channel, and no id yet. NULL with errno if that fails. */
static struct host_socket *socket_new(const struct cm_socket *model)
{
    struct host_socket *socket = calloc(1, sizeof(*socket));

    if (socket)
        socket->channel = rdma_create_event_channel();
    if (!socket || !socket->channel) {
        free(socket);
        return NULL;
    }
    fcntl(socket->channel->fd, F_SETFL, O_NONBLOCK);
    socket->base = *model;
    socket->base.event_fd = socket->channel->fd;
    return socket;
}

static void host_close(struct cm_socket *base)
{
    struct host_socket *socket = container_of(base, struct host_socket, base);

    if (socket->id)
        rdma_destroy_id(socket->id);
    rdma_destroy_event_channel(socket->channel);
    free(socket);
}

static int host_open(const struct cm_socket *model, const void *realm, struct cm_socket **result,
                     struct error *error)
{
    struct host_socket *socket;
    int status = hold_devices(error);

    if (status < 0)
        return status;
    socket = socket_new(model);
    if (!socket)
        return check(-1, "opening /dev/infiniband/rdma_cm", error);
    status = check(rdma_create_id(socket->channel, &socket->id, NULL, model->space),
                   "rdma_create_id", error);
    if (status < 0)
        host_close(&socket->base);
    else
        *result = &socket->base;
    return status;
}

static void copy_param(const struct rdma_cm_event *event, struct cm_param *param)
{
    const struct rdma_ud_param *ud = &event->param.ud;

    *param = (struct cm_param){.conn = event->param.conn};
    if (event->id->ps == RDMA_PS_UDP)
        *param = (struct cm_param){
            .conn = {ud->private_data, ud->private_data_len, .qp_num = ud->qp_num},
            .ah_attr = ud->ah_attr,
            .qkey = ud->qkey,
        };
    param->conn.private_data_len = MIN(param->conn.private_data_len, CM_MAX_PRIVATE_DATA);
    if (param->conn.private_data_len)
        memcpy(param->private_data, param->conn.private_data, param->conn.private_data_len);
    param->conn.private_data = NULL;
}

static void offer(struct cm_socket *listener, struct rdma_cm_id *id, const struct cm_param *param)
{
    struct host_socket *socket = socket_new(listener);

    if (socket && rdma_migrate_id(id, socket->channel) == 0) {
        socket->id = id;
        listener->callbacks->request(listener, &socket->base, param);
        return;
    }
    /* Left on the listener's channel, it could not be given to a worker. */
    rdma_destroy_id(id);
    if (socket)
        host_close(&socket->base);
}

static const char *explain(const struct cm_socket *socket, const struct cm_event *event)
{
    if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL)
        return "the device was removed";
    if (event->status <= 0)
        return NULL;
    if (event->status ==
        (socket->space == RDMA_PS_UDP ? CM_UNREACHABLE_NO_LISTENER : CM_REJECTED_NO_LISTENER))
        return "nobody listens on that port";
    return "the peer rejected the connection";
}

static void host_read_event(struct cm_socket *socket)
{
    struct rdma_cm_event *raw;
    struct rdma_cm_id *id;
    struct cm_param param;
    struct cm_event event = {.param = &param};

    if (rdma_get_cm_event(id_of(socket)->channel, &raw))
        return;
    id = raw->id;
    event.type = raw->event;
    event.status = raw->status;
    event.reason = explain(socket, &event);
    copy_param(raw, &param);
    rdma_ack_cm_event(raw);
    if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
        offer(socket, id, &param);
    else
        socket->callbacks->event(socket, &event);
}

static void host_get_route(const struct cm_socket *socket, struct cm_route *route)
{
    const struct rdma_cm_id *id = id_of(socket);
    const struct rdma_addr *address = &id->route.addr;

    memset(route, 0, sizeof(*route));
    cm_address_from_socket(&address->src_addr, &route->source);
    /* The kernel gives a bound id a wildcard as its destination. */
    if (cm_address_from_socket(&address->dst_addr, &route->destination) &&
        cm_address_is_wildcard(&route->destination))
        memset(&route->destination, 0, sizeof(route->destination));
    if (!id->verbs)
        return;
    snprintf(route->device, sizeof(route->device), "%s",
             ibverbs_as_named_now(id->verbs->device).name);
    route->port_num = id->port_num;
    route->has_path = id->route.num_paths > 0;
    if (route->has_path)
        route->path = id->route.path_rec[0];
    route->path.sgid = address->addr.ibaddr.sgid;
    route->path.dgid = address->addr.ibaddr.dgid;
    if (!route->has_path)
        route->path.pkey = address->addr.ibaddr.pkey;
    /* On RoCE the kernel gives an address no P_Key, and its path the default one. */
    if (!route->path.pkey)
        route->path.pkey = htons(CM_DEFAULT_PKEY);
}

static int host_set_option(struct cm_socket *socket, int option, uint8_t value, struct error *error)
{
    bool is_flag = option == RDMA_OPTION_ID_REUSEADDR || option == RDMA_OPTION_ID_AFONLY;
    int flag = value;

    return check(rdma_set_option(id_of(socket), RDMA_OPTION_ID, option,
                                 is_flag ? (void *)&flag : &value,
                                 is_flag ? sizeof(flag) : sizeof(value)),
                 "rdma_set_option", error);
}

static int host_bind(struct cm_socket *socket, const union cm_address *address, struct error *error)
{
    char text[CM_ADDRESS_TEXT_SIZE];
    int code;

    if (rdma_bind_addr(id_of(socket), (struct sockaddr *)&address->any) == 0)
        return 0;
    code = errno;
    /* That is the kernel's word for a port that collides with a wildcard. */
    if (code == EADDRNOTAVAIL && cm_address_port(address) &&
        (cm_address_is_wildcard(address) || cm_address_is_local(address)))
        code = EADDRINUSE;
    return refuse(error, code, "cannot bind %s: %s", cm_address_format(address, text),
                  code == ENODEV ? "no RDMA device has that address" : strerror(code));
}

static int host_listen(struct cm_socket *socket, int backlog, struct error *error)
{
    return check(rdma_listen(id_of(socket), backlog), "rdma_listen", error);
}

static int host_resolve_addr(struct cm_socket *socket, const union cm_address *destination,
                             int timeout_ms, struct error *error)
{
    return check(
        rdma_resolve_addr(id_of(socket), NULL, (struct sockaddr *)&destination->any, timeout_ms),
        "rdma_resolve_addr", error);
}

static int host_resolve_route(struct cm_socket *socket, int timeout_ms, struct error *error)
{
    return check(rdma_resolve_route(id_of(socket), timeout_ms), "rdma_resolve_route", error);
}

static int host_init_qp_attr(struct cm_socket *socket, struct ibv_qp_attr *attr, unsigned *mask,
                             struct error *error)
{
    int bits = 0;
    int result = check(rdma_init_qp_attr(id_of(socket), attr, &bits), "rdma_init_qp_attr", error);

    /* Some kernels leak bits of their own, above those that verbs has. */
    *mask = bits & (IBV_QP_DEST_QPN * 2 - 1);
    return result;
}

static struct rdma_conn_param with_data(const struct cm_param *param)
{
    struct rdma_conn_param conn = param->conn;

    conn.private_data = param->private_data;
    return conn;
}

static int host_connect(struct cm_socket *socket, const struct cm_param *param, struct error *error)
{
    struct rdma_conn_param conn = with_data(param);

    return check(rdma_connect(id_of(socket), &conn), "rdma_connect", error);
}

static int host_accept(struct cm_socket *socket, const struct cm_param *param, struct error *error)
{
    struct rdma_conn_param conn = with_data(param);

    return check(rdma_accept(id_of(socket), &conn), "rdma_accept", error);
}

static int host_reject(struct cm_socket *socket, const struct cm_param *param, struct error *error)
{
    return check(rdma_reject(id_of(socket), param->private_data, param->conn.private_data_len),
                 "rdma_reject", error);
}

static int host_establish(struct cm_socket *socket, struct error *error)
{
    return check(rdma_establish(id_of(socket)), "rdma_establish", error);
}

static int host_notify(struct cm_socket *socket, struct error *error)
{
    return check(rdma_notify(id_of(socket), IBV_EVENT_COMM_EST), "rdma_notify", error);
}

static int host_disconnect(struct cm_socket *socket, struct error *error)
{
    return check(rdma_disconnect(id_of(socket)), "rdma_disconnect", error);
}

const struct cm_ops rdmacm_ops = {
    .blocks = true,
    .open = host_open,
    .close = host_close,
    .read_event = host_read_event,
    .get_route = host_get_route,
    .set_option = host_set_option,
    .bind = host_bind,
    .listen = host_listen,
    .resolve_addr = host_resolve_addr,
    .resolve_route = host_resolve_route,
    .init_qp_attr = host_init_qp_attr,
    .connect = host_connect,
    .accept = host_accept,
    .reject = host_reject,
    .establish = host_establish,
    .notify = host_notify,
    .disconnect = host_disconnect,
};
