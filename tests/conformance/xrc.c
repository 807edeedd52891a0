/* XRC. On a device without it, each case ends at the refusal of its first domain. */
#include "tests/conformance/suite.h"

#include <sys/mman.h>

static int open_domain(struct peer *peer, int file, int flags, verbsd_xrcd *xrcd)
{
    return verbsd_open_xrcd(peer->connection, peer->context, file, flags, xrcd);
}

/* Has `far` make a domain and `third` join it. */
static bool share_domain(verbsd_xrcd *made, verbsd_xrcd *joined)
{
    int file = memfd_create("domain", MFD_CLOEXEC);

    GIVES(on_this_device(XRC), open_domain(far, file, O_CREAT, made));
    open_peer(third, NULL);
    GIVES(on_this_device(XRC), open_domain(third, file, 0, joined));
    close(file);
    return on_this_device(XRC) == 0;
}

static verbsd_srq create_xrc_srq(struct peer *peer, verbsd_xrcd xrcd)
{
    struct verbsd_srq_attr attr = {.max_wr = 4, .max_sge = 1, .xrcd = xrcd, .cq = peer->cq};
    verbsd_srq srq;

    OK(verbsd_create_srq(peer->connection, peer->pd, &attr, &srq));
    return srq;
}

static void connect_to_target(verbsd_xrcd xrcd)
{
    create_qp(near, usual_qp(near, IBV_QPT_XRC_SEND));
    create_qp(far, (struct verbsd_qp_attr){.type = IBV_QPT_XRC_RECV, .xrcd = xrcd});
    bring_to(near, far, IBV_QPS_RTS);
    bring_to(far, near, IBV_QPS_RTR);
    /* Receives complete under the target's number, whoever owns their SRQ. */
    third->qp.qp_num = far->qp.qp_num;
}

static void deliver(struct peer *to, verbsd_srq srq, size_t offset)
{
    uint64_t wr_id = receive_shared(to, srq, offset, 100);

    SUCCEEDS(near, post(near, offset, 100, WR(SEND, .remote_srqn = srq.srq_num)));
    RECEIVES(to, wr_id, 100);
    COPIED(to, offset, near, offset, 100);
}

CASE(send_qps_exist_only_with_xrc)
{
    struct verbsd_qp_attr attr = usual_qp(near, IBV_QPT_XRC_SEND);

    GIVES(on_this_device(XRC), verbsd_create_qp(near->connection, &attr, &near->qp));
}

CASE(a_domain_is_known_by_its_inode_and_lives_until_its_last_holder_goes)
{
    int file = memfd_create("domain", MFD_CLOEXEC), same;
    verbsd_xrcd made, joined;
    char path[64];

    GIVES(on_this_device(XRC), open_domain(near, file, O_CREAT | O_EXCL, &made));
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
    same = open(path, O_RDONLY | O_CLOEXEC);
    close(file);
    if (on_this_device(XRC) == 0) {
        GIVES(-EINVAL, open_domain(far, same, O_CREAT | O_EXCL, &joined));
        OK(open_domain(far, same, 0, &joined));
        GIVES(1, destroy(near, made.id));
        OK(open_domain(near, same, 0, &made));
        GIVES(1, destroy(near, made.id));
        GIVES(1, destroy(far, joined.id));
        GIVES(-EAGAIN, open_domain(far, same, 0, &joined));
        OK(open_domain(far, same, O_CREAT | O_EXCL, &joined));
    }
    close(same);
}

CASE(the_srq_number_picks_the_receiver)
{
    verbsd_xrcd made, joined;
    verbsd_srq first, second;

    if (!share_domain(&made, &joined))
        return;
    first = create_xrc_srq(far, made);
    second = create_xrc_srq(third, joined);
    assert_int_not_equal(first.srq_num, second.srq_num);
    connect_to_target(made);
    deliver(far, first, 0);
    deliver(third, second, 100);
    deliver(far, first, 200);
    GIVES(-EINVAL, verbsd_post_recv(near->connection, near->qp, &(struct ibv_recv_wr){0}, NULL));
    GIVES(-EINVAL, verbsd_post_send(far->connection, far->qp, &WR(SEND), NULL));
}

CASE(rdma_and_atomics_use_the_pd_of_the_srq)
{
    verbsd_xrcd made, joined;
    uint64_t value = 40;
    uint32_t number;

    if (!share_domain(&made, &joined))
        return;
    number = create_xrc_srq(third, joined).srq_num;
    connect_to_target(made);
    SUCCEEDS(near, post(near, 100, 50, WR(RDMA_WRITE, AT(third, 100), .remote_srqn = number)));
    COPIED(third, 100, near, 100, 50);
    SUCCEEDS(near, post(near, 200, 50, WR(RDMA_READ, AT(third, 200), .remote_srqn = number)));
    COPIED(near, 200, third, 200, 50);
    store(third, 0, &value, 8);
    SUCCEEDS(near,
             post(near, 0, 8,
                  WR(ATOMIC_FETCH_AND_ADD, AT(third, 0), .compare_add = 2, .remote_srqn = number)));
    HOLDS(near, 0, &value, 8);
    HOLDS(third, 0, &(uint64_t){42}, 8);
    COMPLETES(near, post(near, 0, 8, WR(RDMA_WRITE, AT(far, 0), .remote_srqn = number)),
              IBV_WC_REM_ACCESS_ERR);
}

CASE(private_domains_are_apart)
{
    verbsd_xrcd first, second;
    verbsd_srq srq;
    verbsd_qp opened;

    GIVES(on_this_device(XRC), open_domain(far, -1, O_CREAT, &first));
    if (on_this_device(XRC) < 0)
        return;
    GIVES(-EINVAL, open_domain(far, -1, 0, &second));
    OK(open_domain(far, -1, O_CREAT, &second));
    srq = create_xrc_srq(far, second);
    receive_shared(far, srq, 0, 8);
    connect_to_target(first);
    GIVES(-EINVAL, verbsd_open_qp(far->connection, second, far->qp.qp_num, &opened));
    COMPLETES(near, post(near, 0, 8, WR(SEND, .remote_srqn = srq.srq_num)), IBV_WC_REM_INV_REQ_ERR);
    NO_COMPLETION(far);
}

CASE(a_target_outlives_its_maker_until_its_last_holder_goes)
{
    verbsd_xrcd made, joined;
    verbsd_srq srq;
    uint32_t number;

    if (!share_domain(&made, &joined))
        return;
    settings.timeout = 8;
    srq = create_xrc_srq(third, joined);
    connect_to_target(made);
    number = far->qp.qp_num;
    OK(verbsd_open_qp(third->connection, joined, number, &third->qp));
    assert_int_equal(third->qp.qp_num, number);
    close_peer(far);
    let_device_work();
    assert_int_equal(state_of(third), IBV_QPS_RTR);
    deliver(third, srq, 0);

    GIVES(1, destroy(third, third->qp.id));
    GIVES(-EINVAL, verbsd_open_qp(third->connection, joined, number, &third->qp));
    COMPLETES(near, post(near, 0, 8, WR(SEND, .remote_srqn = srq.srq_num)), IBV_WC_RETRY_EXC_ERR);
}

CASE(a_cascade_through_a_domain_spares_other_holders)
{
    struct verbsd_destroyed gone;
    verbsd_xrcd made, joined;

    if (!share_domain(&made, &joined))
        return;
    create_xrc_srq(far, made);
    connect_to_target(made);
    OK(verbsd_open_qp(third->connection, joined, far->qp.qp_num, &third->qp));
    GIVES(-EBUSY, verbsd_destroy(far->connection, made.id, VERBSD_NO_CASCADE, NULL));
    GIVES(3, verbsd_destroy(far->connection, made.id, 0, &gone));
    assert_int_equal(gone.count[VERBSD_KIND_QP], 1);
    assert_int_equal(gone.count[VERBSD_KIND_SRQ], 1);
    deliver(third, create_xrc_srq(third, joined), 0);
}
