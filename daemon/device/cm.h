/*
 * The table that a connection manager stands behind: a software device's own, or librdmacm for
 * the host's devices. A socket is one end of a connection, or a listener. It never has a QP.
 *
 * Operations return 0 or a negative errno, and fill `error` when they fail. The daemon calls each
 * only in a state that rdma_cm allows it in, with private data that fits. If the manager `blocks`,
 * all but get_route() and read_event() run on a worker, and nothing else uses the socket meanwhile.
 */
#pragma once

#include "daemon/base/error.h"
#include "proto/cm.h"

#define CM_DEFAULT_PKEY 0xffff

/* Reasons of the InfiniBand REJ message, which RDMA_CM_EVENT_REJECTED has as its status. */
#define CM_REJECTED_NO_LISTENER 8
#define CM_REJECTED_BY_PEER 28
/* The same for RDMA_CM_EVENT_UNREACHABLE in the UDP space. */
#define CM_UNREACHABLE_NO_LISTENER 1
#define CM_UNREACHABLE_BY_PEER 2

struct cm_socket;
struct device;

struct cm_event {
    enum rdma_cm_event_type type;
    int status;
    const char *reason;           /* NULL, or text that lasts as long as the device */
    const struct cm_param *param; /* or NULL */
};

/* The daemon's side. Both run on the loop, also from inside an operation on another socket. */
struct cm_callbacks {
    void (*event)(struct cm_socket *socket, const struct cm_event *event);
    /*
     * Offers a new socket. The daemon takes it by setting its `user`, or else gives a constant that
     * says why not. Then it is closed: by the daemon if the manager blocks, else by the manager.
     */
    const char *(*request)(struct cm_socket *listener, struct cm_socket *socket,
                           const struct cm_param *param);
};

struct cm_socket {
    const struct cm_ops *ops;
    const struct cm_callbacks *callbacks;
    const struct device *device; /* a software device; librdmacm chooses its own */
    void *user;
    enum rdma_port_space space;
    int event_fd;           /* -1, or the daemon polls it and calls read_event() */
    struct cm_socket *next; /* the daemon's, like `user` */
};

struct cm_ops {
    bool blocks;
    /* Only for a software device that is on the network: its one IP address. */
    union cm_address (*get_address)(const struct device *device);

    /* `model` has all but `event_fd`. soft0 keeps the ports of each `realm` apart. */
    int (*open)(const struct cm_socket *model, const void *realm, struct cm_socket **socket,
                struct error *error);
    /* Frees its port, and rejects or disconnects its peer. */
    void (*close)(struct cm_socket *socket);
    void (*read_event)(struct cm_socket *socket);
    void (*get_route)(const struct cm_socket *socket, struct cm_route *route);

    /* `option` is one of RDMA_OPTION_ID_*. */
    int (*set_option)(struct cm_socket *socket, int option, uint8_t value, struct error *error);
    int (*bind)(struct cm_socket *socket, const union cm_address *address, struct error *error);
    int (*listen)(struct cm_socket *socket, int backlog, struct error *error);
    /* For a socket that is bound, in the same family. */
    int (*resolve_addr)(struct cm_socket *socket, const union cm_address *destination,
                        int timeout_ms, struct error *error);
    int (*resolve_route)(struct cm_socket *socket, int timeout_ms, struct error *error);
    /* For attr->qp_state. In the UDP space that is INIT. */
    int (*init_qp_attr)(struct cm_socket *socket, struct ibv_qp_attr *attr, unsigned *mask,
                        struct error *error);

    int (*connect)(struct cm_socket *socket, const struct cm_param *param, struct error *error);
    int (*accept)(struct cm_socket *socket, const struct cm_param *param, struct error *error);
    int (*reject)(struct cm_socket *socket, const struct cm_param *param, struct error *error);
    int (*establish)(struct cm_socket *socket, struct error *error);
    /* Data came before the peer's word that the connection is established. */
    int (*notify)(struct cm_socket *socket, struct error *error);
    int (*disconnect)(struct cm_socket *socket, struct error *error);
};

extern const struct cm_ops memory_link_cm, rdmacm_ops;

/* Loopback, or an address of one of the host's interfaces. */
bool cm_address_is_local(const union cm_address *address);
/* As a destination, the wildcard stands for loopback. */
union cm_address cm_address_as_destination(const union cm_address *address);
/* Asks the host's routes, and sends nothing. Fills in a wildcard `source`. 0 or a negative errno.
 */
int cm_find_source(const union cm_address *destination, union cm_address *source);

/* Slow. Lets go of the devices that librdmacm holds open and that the host no longer lists. */
void rdmacm_release_removed_devices(void);
