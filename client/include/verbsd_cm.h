/*
 * libverbsd: connecting QPs by IP address, as librdmacm does. The rules of <verbsd.h> hold here
 * too. Types and constants named rdma_* and RDMA_* are those of librdmacm, which is not linked.
 *
 * Addresses are sockaddr_in or sockaddr_in6; any other family gives -EAFNOSUPPORT.
 */
#ifndef VERBSD_CM_H
#define VERBSD_CM_H

#include <rdma/rdma_cma.h>
#include <verbsd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Both go with verbsd_destroy(), and take user data. A channel owns its ids. */

typedef struct {
    uint64_t id;
    int fd; /* readable when verbsd_cm_get_event() has something */
} verbsd_cm_channel;

typedef struct {
    uint64_t id;
} verbsd_cm_id;

/* The short way: blocking calls that give a connected RC QP. */

struct verbsd_endpoint_attr {
    size_t size;
    /* Yours, in RESET or INIT, on the device that the address leads to. If none, one is made. */
    verbsd_qp qp;
    struct ibv_qp_cap cap; /* of the QP that is made; all zero is 64 requests of 1 SGE each way */
    int timeout_ms;        /* for the whole call; 0 is for ever */
};

struct verbsd_endpoint {
    size_t size;
    verbsd_cm_channel channel; /* its own, which gets RDMA_CM_EVENT_DISCONNECTED */
    verbsd_cm_id id;
    verbsd_qp qp;
    /* These were made for the QP, unless that is yours. The CQ serves both of its queues. */
    verbsd_context context;
    verbsd_pd pd;
    verbsd_cq cq;
};

/*
 * `host` is a name or an address, or NULL for every address; port 0 picks a free one. Returns the
 * port. A listener has only `channel` and `id`.
 */
int verbsd_listen(struct verbsd *connection, const char *host, uint16_t port,
                  struct verbsd_endpoint *listener);
/*
 * These return with the QP in RTS, with all remote access. Sends wait for the peer's receives
 * however long that takes, so those may be posted afterwards. `attr` may be NULL. Running out of
 * time gives -ETIMEDOUT, a port with no listener -ECONNREFUSED, and a caller that leaves midway
 * -ECONNABORTED.
 */
int verbsd_accept(struct verbsd *connection, const struct verbsd_endpoint *listener,
                  const struct verbsd_endpoint_attr *attr, struct verbsd_endpoint *endpoint);
int verbsd_connect_to(struct verbsd *connection, const char *host, uint16_t port,
                      const struct verbsd_endpoint_attr *attr, struct verbsd_endpoint *endpoint);
/* Disconnects, and destroys all that was made for the endpoint or listener. */
int verbsd_close_endpoint(struct verbsd *connection, const struct verbsd_endpoint *endpoint);

/*
 * The event-driven way. Each call does what its namesake in librdmacm does for an id without a QP:
 * you move the QP, with verbsd_cm_move_qp() or verbsd_cm_init_qp_attr().
 */

int verbsd_cm_create_channel(struct verbsd *connection, verbsd_cm_channel *channel);
/* `port_space` is RDMA_PS_TCP, for RC, or RDMA_PS_UDP, for UD. */
int verbsd_cm_create_id(struct verbsd *connection, verbsd_cm_channel channel,
                        enum rdma_port_space port_space, verbsd_cm_id *id);
/* The id's waiting events move with it. */
int verbsd_cm_migrate_id(struct verbsd *connection, verbsd_cm_id id, verbsd_cm_channel channel);
/* `option` is RDMA_OPTION_ID_TOS, _REUSEADDR, _AFONLY or _ACK_TIMEOUT. */
int verbsd_cm_set_option(struct verbsd *connection, verbsd_cm_id id, int option, uint32_t value);

/* What is known so far of an id's two ends. The rest is 0. It grows into `reserved`. */
struct verbsd_cm_route {
    struct sockaddr_storage source, destination;
    char device[64];             /* for verbsd_open_device(); a wildcard listener has none */
    struct ibv_sa_path_rec path; /* `sgid`, `dgid` and `pkey` come with the device */
    uint8_t port_num;
    uint8_t has_path; /* the route is resolved, and all of `path` is set */
    uint8_t reserved[62];
};

int verbsd_cm_query(struct verbsd *connection, verbsd_cm_id id, struct verbsd_cm_route *route);

int verbsd_cm_bind(struct verbsd *connection, verbsd_cm_id id, const struct sockaddr *address);
/* `backlog` requests may wait unfetched; 0 or less, or more than 1024, means 1024. */
int verbsd_cm_listen(struct verbsd *connection, verbsd_cm_id id, int backlog);
/* `source` may be NULL. */
int verbsd_cm_resolve_addr(struct verbsd *connection, verbsd_cm_id id,
                           const struct sockaddr *source, const struct sockaddr *destination,
                           int timeout_ms);
int verbsd_cm_resolve_route(struct verbsd *connection, verbsd_cm_id id, int timeout_ms);

/* Fills `attr` and `mask` for verbsd_modify_qp() to `state`: INIT, RTR or RTS. */
int verbsd_cm_init_qp_attr(struct verbsd *connection, verbsd_cm_id id, enum ibv_qp_state state,
                           struct ibv_qp_attr *attr, unsigned *mask);
/*
 * Takes a QP in RESET or INIT to INIT, or through to RTS, with the id's attributes. An RC QP can go
 * to RTS after RDMA_CM_EVENT_CONNECT_REQUEST or _CONNECT_RESPONSE.
 */
int verbsd_cm_move_qp(struct verbsd *connection, verbsd_cm_id id, verbsd_qp qp,
                      enum ibv_qp_state state);

/*
 * `param` needs its `qp_num`; RDMA_MAX_RESP_RES and RDMA_MAX_INIT_DEPTH are understood. Private
 * data is at most 56 bytes to connect, 196 to accept and 148 to reject; in the UDP space 180, 136
 * and 136. In the TCP space an accept gives the other side RDMA_CM_EVENT_CONNECT_RESPONSE, and its
 * verbsd_cm_establish() gives this side RDMA_CM_EVENT_ESTABLISHED.
 */
int verbsd_cm_connect(struct verbsd *connection, verbsd_cm_id id,
                      const struct rdma_conn_param *param);
int verbsd_cm_accept(struct verbsd *connection, verbsd_cm_id id,
                     const struct rdma_conn_param *param);
int verbsd_cm_reject(struct verbsd *connection, verbsd_cm_id id, const void *private_data,
                     size_t length);
int verbsd_cm_establish(struct verbsd *connection, verbsd_cm_id id);
int verbsd_cm_notify(struct verbsd *connection, verbsd_cm_id id, enum ibv_event_type event);
/* It leaves the QP alone: move that to ERR to flush its work. */
int verbsd_cm_disconnect(struct verbsd *connection, verbsd_cm_id id);

struct verbsd_cm_event {
    size_t size;
    enum rdma_cm_event_type type;
    int status;             /* a negative errno; with RDMA_CM_EVENT_REJECTED, the reason's number */
    verbsd_cm_id id;        /* RDMA_CM_EVENT_CONNECT_REQUEST makes a new one, yours to destroy */
    verbsd_cm_id listen_id; /* only with that event */
    void *user_data;        /* the id's; a new id starts with its listener's */
    /* By the id's port space. Their `private_data` points at the array below. */
    struct rdma_conn_param conn;
    struct rdma_ud_param ud;
    uint8_t private_data[256];
    char reason[256]; /* why it failed; may be empty */
    struct verbsd_cm_route route;
};

/*
 * Waits as verbsd_get_async_event() does. Nothing needs acknowledging. Events that still wait when
 * their id is destroyed go with it, and a listener's waiting requests are rejected.
 */
int verbsd_cm_get_event(struct verbsd *connection, verbsd_cm_channel channel, int timeout_ms,
                        struct verbsd_cm_event *event);

/* "CONNECT_REQUEST"; or "unknown". */
const char *verbsd_cm_event_name(enum rdma_cm_event_type type);

#ifdef __cplusplus
}
#endif

#endif
