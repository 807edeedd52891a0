#include "tests/unit/ibverbs/rig.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

struct rig rig;

static void on_cq_event(void *user)
{
    assert_ptr_equal(user, &rig.cq);
    assert_int_equal(verbs.unacknowledged, 0);
    rig.cq_events++;
}

static void on_async_event(void *user, const struct device_event *event)
{
    assert_ptr_equal(user, &rig.context);
    assert_int_equal(verbs.unacknowledged, 0);
    rig.async_events++;
    rig.event = *event;
}

static void on_qp_failed(void *user, enum ibv_qp_state state, const char *reason)
{
    assert_ptr_equal(user, &rig.qp);
    rig.qp_failures++;
}

int rig_set_up_bare(void **state)
{
    rig = (struct rig){0};
    verbs = (struct verbs_double){
        .device = {.name = "nic0", .dev_name = "uverbs3", .transport_type = IBV_TRANSPORT_IB},
        .device_count = 1,
        .no_event_errno = EAGAIN,
        .attributes.orig_attr =
            {
                .device_cap_flags = IBV_DEVICE_XRC,
                .phys_port_cnt = 1,
                .max_cqe = 1024,
                .max_qp_wr = 1024,
                .max_sge = 4,
                .max_srq_wr = 1024,
                .max_srq_sge = 4,
            },
    };
    return 0;
}

void rig_scan(const char *driver)
{
    char *path = verbs.device.ibdev_path, target[64];
    struct device **devices;
    int folder, count;

    snprintf(path, sizeof(verbs.device.ibdev_path), "%s/verbsd-sysfs-XXXXXX", P_tmpdir);
    assert_non_null(mkdtemp(path));
    folder = open(path, O_DIRECTORY);
    if (driver && strcmp(driver, "rxe") == 0) {
        assert_ok(mknodat(folder, "parent", S_IFREG | 0400, 0));
    } else if (driver) {
        snprintf(target, sizeof(target), "../../bus/pci/drivers/%s", driver);
        assert_ok(mkdirat(folder, "device", 0700));
        assert_ok(symlinkat(target, folder, "device/driver"));
    }
    count = ibverbs_scan(&devices, &rig.error);
    unlinkat(folder, "parent", 0);
    unlinkat(folder, "device/driver", 0);
    unlinkat(folder, "device", AT_REMOVEDIR);
    close(folder);
    assert_ok(rmdir(path));

    assert_int_equal(count, 1);
    if (rig.device)
        rig.ops->release(rig.device);
    rig.device = devices[0];
    rig.ops = rig.device->ops;
    free(devices);
}

int rig_open(void)
{
    static const struct device_callbacks callbacks = {
        .cq_event = on_cq_event,
        .async_event = on_async_event,
        .qp_failed = on_qp_failed,
    };

    return rig.ops->open_context(rig.device, NULL, &callbacks, &rig.context, &rig.context,
                                 &rig.error);
}

struct device_mr *rig_region(struct device_pd *pd, uint64_t length, unsigned access)
{
    struct device_mr_attr attr = {(void *)REGION_IOVA, length, REGION_IOVA, access};
    struct device_mr *mr;

    assert_ok(rig.ops->reg_mr(pd, &attr, &mr, &rig.error));
    return mr;
}

void rig_move(enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = {.qp_state = state};

    assert_ok(rig.ops->modify_qp(rig.qp, &attr, IBV_QP_STATE, &rig.error));
    verbs.calls[0] = '\0';
}

void rig_qp(enum ibv_qp_type type)
{
    struct device_qp_attr attr = {
        .type = type,
        .pd = rig.pd,
        .send_cq = rig.cq,
        .recv_cq = type == IBV_QPT_XRC_SEND ? NULL : rig.cq,
        .cap = {DOUBLE_CAPACITY, DOUBLE_CAPACITY, 4, 4, 64},
    };

    assert_ok(rig.ops->create_qp(rig.context, &attr, &rig.qp, &rig.qp, &rig.error));
    rig_move(IBV_QPS_RTS);
}

static int set_up(const char *driver)
{
    struct device_cq_attr cq = {.cqe = 16};

    rig_set_up_bare(NULL);
    verbs.attributes.completion_timestamp_mask = strcmp(driver, "rxe") == 0 ? 0 : UINT64_MAX;
    rig_scan(driver);
    assert_ok(rig_open());
    assert_ok(rig.ops->alloc_pd(rig.context, &rig.pd, &rig.error));
    rig.mr = rig_region(rig.pd, REGION_LENGTH,
                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_MW_BIND);
    assert_ok(rig.ops->create_cq(rig.context, &cq, &rig.cq, &rig.cq, &rig.error));
    rig_qp(IBV_QPT_RC);
    return 0;
}

int rig_set_up_mlx5(void **state)
{
    return set_up("mlx5_core");
}

int rig_set_up_rxe(void **state)
{
    return set_up("rxe");
}

int rig_tear_down(void **state)
{
    if (rig.context)
        rig.ops->close_context(rig.context);
    if (rig.device)
        rig.ops->release(rig.device);
    assert_int_equal(verbs.live_objects, verbs.lost_count);
    for (unsigned i = 0; i < verbs.lost_count; i++)
        free(verbs.lost[i]);
    return 0;
}

void rig_post(const struct device_send_wr *wr)
{
    assert_ok(rig.ops->post_send(rig.qp, wr, &rig.error));
    rig.ops->ring_send(rig.qp);
}

struct ibv_wc *rig_complete(uint64_t wr_id, enum ibv_wc_status status)
{
    struct ibv_wc *wc = &verbs.completions[verbs.completion_count++];

    *wc = (struct ibv_wc){.wr_id = wr_id, .status = status, .qp_num = rig.qp->qp_num};
    return wc;
}

void rig_expect(uint64_t wr_id, enum ibv_wc_status status, const char *reason)
{
    struct device_wc completion;

    assert_int_equal(rig.ops->poll_cq(rig.cq, 1, &completion), 1);
    assert_int_equal(completion.wc.wr_id, wr_id);
    assert_int_equal(completion.wc.status, status);
    assert_int_equal(completion.wc.qp_num, rig.qp->qp_num);
    if (reason)
        assert_contains(completion.reason, reason);
    else
        assert_null(completion.reason);
}

void rig_expect_nothing(void)
{
    struct device_wc completion;

    assert_int_equal(rig.ops->poll_cq(rig.cq, 1, &completion), 0);
}

void rig_fail_next(const char *call, int returned, int error_number)
{
    verbs.failing = call;
    verbs.failing_return = returned;
    verbs.failing_errno = error_number;
}

void assert_contains(const char *text, const char *part)
{
    if (!text || !strstr(text, part))
        fail_msg("\"%s\" does not contain \"%s\"", text ? text : "(nothing)", part);
}

void assert_calls(const char *calls)
{
    assert_string_equal(verbs.calls, calls);
    verbs.calls[0] = '\0';
}

void assert_substitute(const struct recorded_work *work)
{
    assert_int_equal(work->send.num_sge, 1);
    assert_int_equal(work->sges[0].lkey, verbs.first_mr->lkey);
    assert_true(work->sges[0].length > 0);
    assert_false(work->send.send_flags & IBV_SEND_INLINE);
    assert_ptr_not_equal(verbs.first_mr->pd, verbs.qp->pd);
}
