/* The backend on top of the double, with the objects that most tests need. */
#pragma once

#include "daemon/device/device.h"
#include "tests/unit/ibverbs/double.h"
#include "util/macros.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define REGION_IOVA UINT64_C(0x7f0000001000)
#define REGION_LENGTH 4096

struct rig {
    struct device *device;
    const struct device_ops *ops;
    struct device_context *context;
    struct device_pd *pd;
    struct device_mr *mr; /* REGION_*, with every right */
    struct device_cq *cq;
    struct device_qp *qp; /* RC, in RTS */
    struct error error;

    /* What the backend told its host. */
    int cq_events, async_events, qp_failures;
    struct device_event event;
};

extern struct rig rig;

/* Each sets up everything in `rig` for a device with that driver. */
int rig_set_up_mlx5(void **state);
int rig_set_up_rxe(void **state);
/* Resets the double, and makes nothing. */
int rig_set_up_bare(void **state);
/* Closes the context with all that is in it, and checks that nothing is left. */
int rig_tear_down(void **state);

#define BARE_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up_bare, rig_tear_down)
#define MLX5_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up_mlx5, rig_tear_down)
#define RXE_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up_rxe, rig_tear_down)

/* Scans for a device whose folder in sysfs is that of `driver`, which may be "rxe" or NULL. */
void rig_scan(const char *driver);
int rig_open(void);
struct device_mr *rig_region(struct device_pd *pd, uint64_t length, unsigned access);
/* Becomes `rig.qp`. */
void rig_qp(enum ibv_qp_type type);
void rig_move(enum ibv_qp_state state);
/* Posts one request and rings. */
void rig_post(const struct device_send_wr *wr);
/* Makes the double complete a request of `rig.qp`. */
struct ibv_wc *rig_complete(uint64_t wr_id, enum ibv_wc_status status);
/* Polls one completion. Its reason contains `reason`, or it has none if that is NULL. */
void rig_expect(uint64_t wr_id, enum ibv_wc_status status, const char *reason);
void rig_expect_nothing(void);
void rig_fail_next(const char *call, int returned, int error_number);

void assert_contains(const char *text, const char *part);
/* The calls since the last such check. */
void assert_calls(const char *calls);
/* That it sends or receives through a key of a PD that no QP is in. */
void assert_substitute(const struct recorded_work *work);

#define assert_ok(call) assert_int_equal((call), 0)
#define assert_refused(call, code, words)                                                          \
    do {                                                                                           \
        assert_int_equal((call), -(code));                                                         \
        assert_contains(rig.error.text, (words));                                                  \
    } while (0)
