/* Drives soft0 through its table, in place of the daemon and with a clock that tests set. */
#pragma once

#include "daemon/device/device.h"
#include "util/macros.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)

#define ALICE (&owners[0])
#define BOB (&owners[1])

#define QKEY 0x11111111
#define QUEUE_DEPTH 4096
#define BUFFER_SIZE (2 * MIB)
#define REMOTE_RIGHTS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define ALL_RIGHTS (REMOTE_RIGHTS | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)

#define CQ_DEPTH (2 * QUEUE_DEPTH)

/* Stands for the daemon's ring. It never wraps, so a reason lasts as long as its end. */
struct completions {
    struct device_wc *entries;
    unsigned head, tail;
    unsigned room; /* it overruns when more than this many are unpolled */
    bool overrun;
};

/* A context with one of everything. It is the user pointer of all its objects but the CQ. */
struct end {
    struct device_context *context;
    struct copy_queue copies; /* it has no workers */
    struct copier copier;
    struct device_pd *pd;
    struct device_cq *cq;
    struct completions completions;
    struct device_srq *srq;
    struct device_xrcd *xrcd;
    struct device_mr *mr;
    struct device_qp *qp;
    enum ibv_qp_type type;
    unsigned char *buffer;
    uint64_t iova;

    struct ibv_qp_attr attr;   /* what bring_up() will set */
    unsigned receives_in_ring; /* each refill posts one of them */
    unsigned refills;

    unsigned events[IBV_EVENT_WQ_FATAL + 1];
    char event_reason[ERROR_TEXT_SIZE], failure_reason[ERROR_TEXT_SIZE];
};

extern struct device *device; /* where open_end() opens */
extern const struct device_ops *ops;
extern struct share owners[2];
extern struct error error;
extern uint64_t now_ns, deadline_ns;

/* The teardown closes every context with all that is left in it. */
int rig_setup(void **state);
int rig_teardown(void **state);
#define RIG_TEST(function) cmocka_unit_test_setup_teardown(function, rig_setup, rig_teardown)

#define assert_ok(call) assert_int_equal((call), 0)
#define assert_refused(call, code, words)                                                          \
    (assert_int_equal((call), -(code)), assert_says(error.text, (words)))
void assert_says(const char *text, const char *words);

/* An end with no QP yet. */
struct end *open_end(struct share *owner);
void close_end(struct end *end);
void close_ends(void);
/* Uses the end's SRQ and XRC domain, if it has them. */
void add_qp(struct end *end, enum ibv_qp_type type);
void add_srq(struct end *end);
void join_domain(struct end *end, ino_t inode);
struct end *new_end(struct share *owner, enum ibv_qp_type type);

/* Takes the QP from its present state up to `state`. UD needs no peer. */
void bring_up(struct end *end, const struct end *peer, enum ibv_qp_state state);
void connect_ends(struct end *a, struct end *b);
int move_to(struct end *end, enum ibv_qp_state state);
enum ibv_qp_state state_of(const struct end *end);

/* A signaled request from the start of the end's buffer, aimed at the start of the peer's. */
struct request {
    struct device_send_wr wr;
    struct ibv_sge sge;
};
struct request make_request(const struct end *end, const struct end *peer,
                            enum ibv_wr_opcode opcode, uint32_t length);
void post(struct end *end, struct request request);
void post_simple(struct end *end, const struct end *peer, enum ibv_wr_opcode opcode,
                 uint32_t length);
void post_receive(struct end *end, uint64_t wr_id, uint64_t offset, uint32_t length);

/* Runs one round. True if work is left. */
bool step(void);
void settle(void);
unsigned unpolled(const struct end *end);
/* Both settle first. */
struct device_wc expect(struct end *end, enum ibv_wc_status status);
void expect_nothing(struct end *end);

void fill(unsigned char *bytes, size_t length, unsigned seed);
