/* Devices and their attributes, memory regions, and handles. */
#include "tests/conformance/suite.h"

#include <endian.h>
#include <sys/mman.h>

static struct ibv_device_attr device_attributes(void)
{
    struct ibv_device_attr attr;

    OK(verbsd_query_device(near->connection, near->context, &attr));
    return attr;
}

CASE(the_device_is_listed)
{
    struct verbsd_device devices[8];
    int count =
        verbsd_list_devices(near->connection, devices, ARRAY_SIZE(devices), sizeof(devices[0]));
    int found = 0;
    verbsd_context context;

    assert_in_range(count, 1, ARRAY_SIZE(devices));
    for (int i = 0; i < count; i++) {
        if (strcmp(devices[i].name, device_name) != 0)
            continue;
        found++;
        assert_true(devices[i].supported && devices[i].guid);
        assert_int_equal(devices[i].guid, device_attributes().node_guid);
        assert_int_equal(devices[i].node_type, IBV_NODE_CA);
        assert_int_equal(devices[i].transport_type, IBV_TRANSPORT_IB);
    }
    assert_int_equal(found, 1);
    GIVES(-ENODEV, verbsd_open_device(near->connection, "absent0", &context));
    assert_non_null(strstr(verbsd_last_error(), "absent0"));
}

CASE(capabilities_are_those_offered)
{
    const uint64_t withheld = IBV_DEVICE_UD_IP_CSUM | IBV_DEVICE_RC_IP_CSUM |
                              IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_MANAGED_FLOW_STEERING;
    struct ibv_device_attr plain = device_attributes();
    struct ibv_device_attr_ex attr;

    memset(&attr, 0xff, sizeof(attr));
    OK(verbsd_query_device_ex(near->connection, near->context, &attr, sizeof(attr)));
    assert_int_equal(attr.orig_attr.node_guid, plain.node_guid);
    assert_int_equal(attr.orig_attr.device_cap_flags, plain.device_cap_flags);
    if (!survey) {
        assert_int_equal(plain.phys_port_cnt, 1);
        assert_int_not_equal(plain.atomic_cap, IBV_ATOMIC_NONE);
        assert_true(plain.device_cap_flags & IBV_DEVICE_MEM_WINDOW);
    }
    assert_int_equal(!!(plain.device_cap_flags & IBV_DEVICE_XRC), on_this_device(XRC) == 0);
    assert_int_equal(attr.completion_timestamp_mask && attr.hca_core_clock,
                     on_this_device(TIMESTAMPS) == 0);

    assert_false((plain.device_cap_flags | attr.device_cap_flags_ex) & withheld);
    assert_int_equal(!!attr.odp_caps.general_caps, on_this_device(ON_DEMAND) == 0);
    assert_int_equal(!!attr.xrc_odp_caps, on_this_device(ON_DEMAND) == 0);
    assert_false(attr.tso_caps.max_tso || attr.raw_packet_caps || attr.max_dm_size);
}

CASE(what_is_not_offered_is_refused)
{
    struct verbsd_qp_attr raw = usual_qp(near, IBV_QPT_RAW_PACKET);
    verbsd_mr mr;

    GIVES(-EOPNOTSUPP, verbsd_create_qp(near->connection, &raw, &near->qp));
    GIVES(-EOPNOTSUPP,
          verbsd_reg_mr(near->connection, near->pd, near->memory, PAGE, IBV_ACCESS_ON_DEMAND, &mr));
    connect_new(IBV_QPT_UD);
    GIVES(-EOPNOTSUPP, verbsd_post_send(near->connection, near->qp, &WR(TSO), NULL));
    GIVES(-EOPNOTSUPP, verbsd_post_send(near->connection, near->qp,
                                        &WR(SEND, .send_flags = IBV_SEND_IP_CSUM), NULL));
}

CASE(queues_have_room_for_real_programs)
{
    struct ibv_device_attr limits = device_attributes();
    struct verbsd_qp_attr attr = usual_qp(near, IBV_QPT_RC);
    verbsd_cq cq;

    needs(limits.max_sge >= 16 && limits.max_srq_sge >= 16, "16 SGEs");
    needs(limits.max_qp >= 4096 && limits.max_qp_rd_atom >= 16, "4096 QPs with 16 reads each");
    needs(limits.max_qp_wr >= 16384 && limits.max_srq_wr >= 16384, "queues of 16384");
    needs(limits.max_cqe >= 32767, "CQs of 32767");
    create_cq(near, 32767);
    attr.cap.max_send_wr = attr.cap.max_recv_wr = 4096;
    create_qp(near, attr);

    attr.cap.max_send_sge = limits.max_sge + 1;
    GIVES(-EINVAL, verbsd_create_qp(near->connection, &attr, &near->qp));
    attr.cap = (struct ibv_qp_cap){.max_send_wr = limits.max_qp_wr + 1};
    GIVES(-EINVAL, verbsd_create_qp(near->connection, &attr, &near->qp));
    GIVES(-EINVAL, verbsd_create_cq(near->connection, near->context, 0, NULL, &cq));
    GIVES(-EINVAL,
          verbsd_create_cq(near->connection, near->context, limits.max_cqe + 1, NULL, &cq));
}

CASE(port_gid_and_pkey)
{
    struct verbsd *connection = near->connection;
    struct ibv_port_attr port;
    struct ibv_gid_entry entry;
    __be16 pkey;

    OK(verbsd_query_port(connection, near->context, PORT, &port, sizeof(port)));
    assert_int_equal(port.state, IBV_PORT_ACTIVE);
    assert_in_range(port.active_mtu, survey ? IBV_MTU_256 : IBV_MTU_4096, IBV_MTU_4096);
    assert_int_equal(port.link_layer, on_this_device(LINK_LAYER));
    assert_int_equal(port.lid != 0, port.link_layer == IBV_LINK_LAYER_INFINIBAND);
    OK(verbsd_query_gid(connection, near->context, PORT, 0, &entry, sizeof(entry)));
    if (on_this_device(LINK_LOCAL_GID))
        assert_int_equal(be64toh(entry.gid.global.subnet_prefix), UINT64_C(0xfe80) << 48);
    else
        assert_memory_equal(&entry.gid, &near->gid, sizeof(entry.gid));
    assert_int_equal(entry.port_num, PORT);
    if (!survey || entry.gid_type != IBV_GID_TYPE_ROCE_V1)
        assert_int_equal(entry.gid_type, port.lid ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2);
    OK(verbsd_query_pkey(connection, near->context, PORT, 0, &pkey));
    assert_int_equal(be16toh(pkey), 0xffff);

    GIVES(-EINVAL, verbsd_query_gid(connection, near->context, PORT, port.gid_tbl_len, &entry,
                                    sizeof(entry)));
    GIVES(-EINVAL, verbsd_query_pkey(connection, near->context, PORT, port.pkey_tbl_len, &pkey));
    GIVES(-EINVAL, verbsd_query_port(connection, near->context, 0, &port, sizeof(port)));
    GIVES(-EINVAL, verbsd_query_port(connection, near->context, near->limits.phys_port_cnt + 1,
                                     &port, sizeof(port)));
}

CASE(a_region_has_any_offset_and_length)
{
    const size_t start = PAGE - 3, length = PAGE + 7;
    verbsd_mr mr = register_range(far, start, length, ALL_ACCESS);
    uint8_t bytes[5];

    assert_int_not_equal(mr.lkey, far->mr.lkey);
    assert_int_not_equal(mr.rkey, far->mr.rkey);
    connect_new(IBV_QPT_RC);
    SUCCEEDS(near, post(near, 0, length, WR(RDMA_WRITE, KEYED(far, start, mr.rkey))));
    COPIED(far, start, near, 0, length);

    OK(verbsd_read_mr(far->connection, mr, length - 5, bytes, 5));
    assert_memory_equal(bytes, near->memory + length - 5, 5);
    OK(verbsd_write_mr(far->connection, mr, 1, "verbs", 5));
    HOLDS(far, start + 1, "verbs", 5);
    GIVES(-EINVAL, verbsd_read_mr(far->connection, mr, length - 4, bytes, 5));
    GIVES(-EINVAL, verbsd_write_mr(far->connection, mr, UINT64_MAX, "verbs", 5));
}

CASE(a_region_of_extents_has_its_own_addresses)
{
    const uint64_t iova = UINT64_C(0x123400000000) + PAGE - 100;
    const struct verbsd_extent extents[] = {
        {far->buffer.id, 6 * PAGE - 100, 100},
        {far->buffer.id, 2 * PAGE, 200},
    };
    verbsd_mr mr;

    GIVES(-EINVAL,
          verbsd_reg_mr_extents(far->connection, far->pd, extents, 2, iova + 1, ALL_ACCESS, &mr));
    OK(verbsd_reg_mr_extents(far->connection, far->pd, extents, 2, iova, ALL_ACCESS, &mr));
    connect_new(IBV_QPT_RC);
    SUCCEEDS(near, post(near, 0, 300, WR(RDMA_WRITE, .remote_addr = iova, .rkey = mr.rkey)));
    COPIED(far, 6 * PAGE - 100, near, 0, 100);
    COPIED(far, 2 * PAGE, near, 100, 200);

    /* Its lkey goes by the same addresses. */
    SUCCEEDS(far, post(far, 0, 0,
                       WR(RDMA_WRITE, AT(near, PAGE), .num_sge = 1,
                          .sg_list = &(struct ibv_sge){iova + 50, 100, mr.lkey})));
    COPIED(near, PAGE, near, 50, 100);
}

CASE(bad_registrations_are_refused)
{
    const unsigned bad_access[] = {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC, 1U << 15};
    int unsealed = memfd_create("unsealed", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    verbsd_buffer buffer;
    verbsd_mr mr;

    for (size_t i = 0; i < ARRAY_SIZE(bad_access); i++)
        GIVES(-EINVAL,
              verbsd_reg_mr(near->connection, near->pd, near->memory, 8, bad_access[i], &mr));
    GIVES(-EINVAL,
          verbsd_reg_mr_extents(near->connection, near->pd,
                                &(struct verbsd_extent){near->buffer.id, 0, MEMORY_SIZE + 1}, 1, 0,
                                ALL_ACCESS, &mr));
    assert_return_code(ftruncate(unsealed, PAGE), errno);
    GIVES(-EINVAL, verbsd_share_buffer(near->connection, unsealed, &buffer));
    assert_return_code(fcntl(unsealed, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), errno);
    OK(verbsd_share_buffer(near->connection, unsealed, &buffer));
    close(unsealed);
    /* Optional flags are hints. */
    register_range(near, 0, 8, IBV_ACCESS_RELAXED_ORDERING);
}

CASE(bad_handles_harm_nothing)
{
    const verbsd_pd bad[] = {{0}, {UINT64_MAX}, {near->cq.id}, far->pd};
    verbsd_pd stale;
    verbsd_mw mw;

    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        GIVES(-EINVAL, verbsd_alloc_mw(near->connection, bad[i], IBV_MW_TYPE_1, &mw));
    GIVES(-EINVAL, verbsd_destroy(near->connection, far->pd.id, 0, NULL));
    GIVES(-EINVAL, verbsd_alloc_mw(near->connection, near->pd, (enum ibv_mw_type)3, &mw));

    OK(verbsd_alloc_pd(near->connection, near->context, &stale));
    GIVES(1, destroy(near, stale.id));
    connect_new(IBV_QPT_RC);
    GIVES(0, destroy(near, stale.id));
    GIVES(-ESTALE, verbsd_alloc_mw(near->connection, stale, IBV_MW_TYPE_1, &mw));
    exchange(near, far, 0, 64);
}

CASE(objects_of_two_contexts_do_not_mix)
{
    struct verbsd_qp_attr attr = usual_qp(near, IBV_QPT_RC);
    verbsd_context other;

    OK(verbsd_open_device(near->connection, device_name, &other));
    OK(verbsd_create_cq(near->connection, other, 1, NULL, &attr.recv_cq));
    GIVES(-EINVAL, verbsd_create_qp(near->connection, &attr, &near->qp));
    GIVES(-EINVAL,
          verbsd_create_cq(near->connection, other, 1,
                           &(struct verbsd_cq_attr){.channel = near->channel}, &attr.send_cq));
}
