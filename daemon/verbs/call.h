/*
 * A request that is being served. A handler returns 0, a negative errno with `error` filled, or
 * PENDING. The request message is gone once it returns. The reply is encoded as soon as there is a
 * result, before any other handler runs, so its body may lie in static storage.
 */
#pragma once

#include "daemon/core/cascade.h"
#include "daemon/core/context.h"
#include "daemon/core/devices.h"
#include "daemon/datapath/queues.h"
#include "proto/verbsd.pb-c.h"

struct call;

/* May run on a worker: it touches only the device, `subject`, `saved` and `error`. */
typedef int call_work(struct call *call);
/* On the loop, with the result of the work. Returns as a handler does. */
typedef int call_finish(struct call *call, int result);

struct call {
    struct client *client;
    struct descriptor *descriptor; /* or NULL; the server releases it unless a handler takes it */
    Verbsd__Reply reply;
    struct error error;
    void (*complete)(struct call *call, int result); /* the server's; ends a PENDING call */

    void *subject;
    union {
        struct {
            struct device_list list;
            uint64_t cursor;
            char name[IBV_SYSFS_NAME_MAX];
        } devices;
        struct {
            struct ibv_qp_attr attr;
            unsigned mask;
            __be16 pkey, alt_pkey;
        } modify;
        struct {
            struct ring_memory memory;
            uint32_t size;
        } resize;
        struct {
            uint32_t number;
            struct ibv_qp_attr attr;
        } open_qp;
        struct {
            uint8_t number;
            uint32_t index;
            struct ibv_port_attr attr;
            struct ibv_gid_entry gid;
            __be16 pkey;
        } port;
        struct device_cq_attr cq_attr;
        struct device_srq_attr srq_attr;
        struct device_qp_attr qp_attr;
        struct ibv_qp_attr queried_qp;
        struct group *group;
        struct ibv_ah_attr ah_attr;
        struct device_xrcd_attr xrcd_attr;
    } saved;

    struct context_job job;
    call_work *begin, *work;
    call_finish *finish;
    int work_result;
    struct cascade cascade;
};

/* Runs `work`, on a worker if it `blocks`, and then `finish`. */
int call_run(struct call *call, bool blocks, call_work *work, call_finish *finish);
/*
 * The same for work on `context`, as a context_job if its device blocks. `begin` may be NULL; it
 * runs on the loop just before the work, perhaps more than once, and an error takes the work's
 * place.
 */
int call_run_paused(struct call *call, struct context *context, call_work *begin, call_work *work,
                    call_finish *finish);
/* A call_finish for work that leaves nothing to do. */
int call_finish_plainly(struct call *call, int result);

int call_find(struct call *call, uint64_t handle, enum kind kind, void *result);

/*
 * Ends the making of `object`: frees it if `result` is an error, and else publishes it and replies
 * with its handle. The caller may then add to reply.created.
 */
int call_created(struct call *call, struct object *object, int result);
/* The same as a call_finish, for `subject`. */
int call_finish_creation(struct call *call, int result);

/* A repeated KindCount field. */
struct kind_counts {
    Verbsd__KindCount counts[KIND_COUNT], *pointers[KIND_COUNT];
};

/* Leaves out the kinds that count 0, and returns how many `pointers` it set. */
size_t kind_counts_to_message(const uint64_t counts[KIND_COUNT], struct kind_counts *field);
/* As event_stream_send(). */
bool send_event(struct event_stream *stream, const Verbsd__Event *event);

/* The `struct ring_place` of a request's Ring, or NULL if it has none. */
#define RING_PLACE(ring)                                                                           \
    ((ring)                                                                                        \
         ? &(struct ring_place){(ring)->buffer, (ring)->offset, (ring)->entries, (ring)->stride}   \
         : NULL)

#define call_set_reply(call, CASE, field, value)                                                   \
    ((call)->reply.body_case = VERBSD__REPLY__BODY_##CASE, (call)->reply.field = (value))
