/* soft0 and its connection manager, behind tables in which any call can fail or be held. */
#include "daemon/device/cm.h"
#include "daemon/device/device.h"
#include "tests/faults/control.h"

#include <pthread.h>
#include <unistd.h>

/* Each call that can fail with a reason, and its parameters before `error`. */
/* clang-format off */
#define DEVICE_CALLS(X) \
    X(open_context, (a, b, c, d, e, error), struct device *a, uint64_t b, \
      const struct device_host *c, void *d, struct device_context **e) \
    X(query_device, (a, b, error), struct device_context *a, struct ibv_device_attr_ex *b) \
    X(query_port, (a, b, c, error), struct device_context *a, uint8_t b, struct ibv_port_attr *c) \
    X(query_gid, (a, b, c, d, error), struct device_context *a, uint8_t b, uint32_t c, \
      struct ibv_gid_entry *d) \
    X(query_pkey, (a, b, c, d, error), struct device_context *a, uint8_t b, uint32_t c, __be16 *d) \
    X(alloc_pd, (a, b, error), struct device_context *a, struct device_pd **b) \
    X(dealloc_pd, (a, error), struct device_pd *a) \
    X(reg_mr, (a, b, c, error), struct device_pd *a, const struct device_mr_attr *b, \
      struct device_mr **c) \
    X(dereg_mr, (a, error), struct device_mr *a) \
    X(exchange_keys, (a, b, error), struct device_mr *a, struct device_mr *b) \
    X(alloc_mw, (a, b, c, error), struct device_pd *a, enum ibv_mw_type b, struct device_mw **c) \
    X(dealloc_mw, (a, error), struct device_mw *a) \
    X(create_cq, (a, b, c, d, error), struct device_context *a, const struct device_cq_attr *b, \
      void *c, struct device_cq **d) \
    X(resize_cq, (a, b, error), struct device_cq *a, uint32_t b) \
    X(destroy_cq, (a, error), struct device_cq *a) \
    X(open_xrcd, (a, b, c, error), struct device_context *a, const struct device_xrcd_attr *b, \
      struct device_xrcd **c) \
    X(close_xrcd, (a, error), struct device_xrcd *a) \
    X(create_ah, (a, b, c, error), struct device_pd *a, const struct ibv_ah_attr *b, \
      struct device_ah **c) \
    X(destroy_ah, (a, error), struct device_ah *a) \
    X(create_srq, (a, b, c, error), const struct device_srq_attr *a, void *b, \
      struct device_srq **c) \
    X(set_srq_limit, (a, b, error), struct device_srq *a, uint32_t b) \
    X(query_srq, (a, b, error), struct device_srq *a, struct ibv_srq_attr *b) \
    X(destroy_srq, (a, error), struct device_srq *a) \
    X(create_qp, (a, b, c, d, error), struct device_context *a, const struct device_qp_attr *b, \
      void *c, struct device_qp **d) \
    X(open_qp, (a, b, c, d, error), struct device_xrcd *a, uint32_t b, void *c, \
      struct device_qp **d) \
    X(modify_qp, (a, b, c, error), struct device_qp *a, const struct ibv_qp_attr *b, unsigned c) \
    X(query_qp, (a, b, error), struct device_qp *a, struct ibv_qp_attr *b) \
    X(destroy_qp, (a, error), struct device_qp *a) \
    X(attach_mcast, (a, b, c, error), struct device_qp *a, const union ibv_gid *b, uint16_t c) \
    X(detach_mcast, (a, b, c, error), struct device_qp *a, const union ibv_gid *b, uint16_t c) \
    X(post_send, (a, b, error), struct device_qp *a, const struct device_send_wr *b) \
    X(post_recv, (a, b, error), struct device_qp *a, const struct device_recv_wr *b) \
    X(post_srq_recv, (a, b, error), struct device_srq *a, const struct device_recv_wr *b)

#define CM_CALLS(X) \
    X(set_option, (a, b, c, error), struct cm_socket *a, int b, uint8_t c) \
    X(bind, (a, b, error), struct cm_socket *a, const union cm_address *b) \
    X(listen, (a, b, error), struct cm_socket *a, int b) \
    X(resolve_addr, (a, b, c, error), struct cm_socket *a, const union cm_address *b, int c) \
    X(resolve_route, (a, b, error), struct cm_socket *a, int b) \
    X(init_qp_attr, (a, b, c, error), struct cm_socket *a, struct ibv_qp_attr *b, unsigned *c) \
    X(connect, (a, b, error), struct cm_socket *a, const struct cm_param *b) \
    X(accept, (a, b, error), struct cm_socket *a, const struct cm_param *b) \
    X(reject, (a, b, error), struct cm_socket *a, const struct cm_param *b) \
    X(establish, (a, error), struct cm_socket *a) \
    X(notify, (a, error), struct cm_socket *a) \
    X(disconnect, (a, error), struct cm_socket *a)
/* clang-format on */

DECLARE_HOOK(soft_device_new);
DECLARE_HOOK(soft_cm_ops);

static const struct device_ops *soft;
/* soft0 is made for one thread. A refill enters it again. */
static pthread_mutex_t soft_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static int unlock_with(int result)
{
    pthread_mutex_unlock(&soft_lock);
    return result;
}

#define LOCKED(call) (pthread_mutex_lock(&soft_lock), unlock_with(call))

static int refuse_on_purpose(const char *site, struct error *error)
{
    return refuse(error, EIO, "the test made %s fail", site);
}

#define FAULTY(table, name, arguments, ...)                                                        \
    static int faulty_##name(__VA_ARGS__, struct error *error)                                     \
    {                                                                                              \
        fault_pause(#name);                                                                        \
        if (fault_strikes(FAULT_DEVICE, #name))                                                    \
            return refuse_on_purpose(#name, error);                                                \
        return LOCKED((table)->name arguments);                                                    \
    }
#define FAULTY_DEVICE_CALL(...) FAULTY(soft, __VA_ARGS__)
#define FAULTY_CM_CALL(...) FAULTY(&real_soft_cm_ops, __VA_ARGS__)
#define SLOT(name, ...) .name = faulty_##name,

DEVICE_CALLS(FAULTY_DEVICE_CALL)
CM_CALLS(FAULTY_CM_CALL)

/* As a driver does, it pins the pages last, so they must have stayed mapped all along. */
static int register_and_pin(struct device_pd *pd, const struct device_mr_attr *attr,
                            struct device_mr **mr, struct error *error)
{
    int result = faulty_reg_mr(pd, attr, mr, error);

    for (uint64_t at = 0; !attr->space && at < attr->length; at += getpagesize())
        (void)((const volatile char *)attr->address)[at];
    return result;
}

static void close_context(struct device_context *context)
{
    fault_pause("close_context");
    LOCKED((soft->close_context(context), 0));
}

static enum device_progress progress(struct device *device, uint64_t now_ns, uint64_t *deadline_ns)
{
    return LOCKED(soft->progress(device, now_ns, deadline_ns));
}

static void ring_send(struct device_qp *qp)
{
    LOCKED((soft->ring_send(qp), 0));
}

static int post_failure(struct device_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                        const char *reason)
{
    if (fault_strikes(FAULT_DEVICE, "post_failure"))
        return -EIO;
    return LOCKED(soft->post_failure(qp, wr_id, status, reason));
}

static int poll_cq(struct device_cq *cq, unsigned count, struct device_wc *completions)
{
    if (fault_strikes(FAULT_POLLING, "poll_cq"))
        return -EIO;
    return LOCKED(soft->poll_cq(cq, count, completions));
}

static int req_notify_cq(struct device_cq *cq, bool solicited_only)
{
    if (fault_strikes(FAULT_POLLING, "req_notify_cq"))
        return -EIO;
    return LOCKED(soft->req_notify_cq(cq, solicited_only));
}

struct device *hook_soft_device_new(void)
{
    static struct device_ops ops = {DEVICE_CALLS(SLOT)};
    struct device *device = real_soft_device_new();

    if (!device)
        return NULL;
    soft = device->ops;
    ops.release = soft->release;
    ops.read_events = soft->read_events;
    ops.reg_mr = register_and_pin;
    ops.close_context = close_context;
    ops.progress = progress;
    ops.ring_send = ring_send;
    ops.post_failure = post_failure;
    ops.poll_cq = poll_cq;
    ops.req_notify_cq = req_notify_cq;
    device->ops = &ops;
    device->blocks = fault_device_blocks();
    return device;
}

static int open_socket(const struct cm_socket *model, const void *realm, struct cm_socket **socket,
                       struct error *error)
{
    int result = fault_strikes(FAULT_DEVICE, "open")
                     ? refuse_on_purpose("open", error)
                     : real_soft_cm_ops.open(model, realm, socket, error);

    if (result == 0)
        (*socket)->ops = &hook_soft_cm_ops;
    return result;
}

static void close_socket(struct cm_socket *socket)
{
    real_soft_cm_ops.close(socket);
}

static void get_route(const struct cm_socket *socket, struct cm_route *route)
{
    real_soft_cm_ops.get_route(socket, route);
}

const struct cm_ops hook_soft_cm_ops = {
    .open = open_socket, .close = close_socket, .get_route = get_route, CM_CALLS(SLOT)};
