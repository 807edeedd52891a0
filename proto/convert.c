#include "proto/convert.h"

#include "proto/fields.h"

#include <endian.h>
#include <stdio.h>
#include <string.h>

/* Fields that have one name in the message and in the struct. */
/* clang-format off */
#define DEVICE_FIELDS(F) \
    F(max_mr_size) F(page_size_cap) F(vendor_id) F(vendor_part_id) F(hw_ver) F(max_qp) \
    F(max_qp_wr) F(device_cap_flags) F(max_sge) F(max_sge_rd) F(max_cq) F(max_cqe) F(max_mr) \
    F(max_pd) F(max_qp_rd_atom) F(max_res_rd_atom) F(max_qp_init_rd_atom) F(atomic_cap) F(max_mw) \
    F(max_mcast_grp) F(max_mcast_qp_attach) F(max_total_mcast_qp_attach) F(max_ah) F(max_srq) \
    F(max_srq_wr) F(max_srq_sge) F(max_pkeys) F(local_ca_ack_delay) F(phys_port_cnt)
#define DEVICE_EX_FIELDS(F) \
    F(completion_timestamp_mask) F(hca_core_clock) F(device_cap_flags_ex) F(phys_port_cnt_ex) \
    F(xrc_odp_caps)
#define ODP_FIELDS(F) F(rc_odp_caps) F(uc_odp_caps) F(ud_odp_caps)
#define PORT_FIELDS(F) \
    F(state) F(max_mtu) F(active_mtu) F(gid_tbl_len) F(port_cap_flags) F(max_msg_sz) \
    F(bad_pkey_cntr) F(qkey_viol_cntr) F(pkey_tbl_len) F(lid) F(sm_lid) F(lmc) F(max_vl_num) \
    F(sm_sl) F(subnet_timeout) F(init_type_reply) F(active_width) F(active_speed) F(phys_state) \
    F(link_layer) F(flags) F(port_cap_flags2)
#define GID_FIELDS(F) F(gid_index) F(port_num) F(gid_type) F(ndev_ifindex)
#define CAP_FIELDS(F) \
    F(max_send_wr) F(max_recv_wr) F(max_send_sge) F(max_recv_sge) F(max_inline_data)
#define GRH_FIELDS(F) F(flow_label) F(sgid_index) F(hop_limit) F(traffic_class)
#define AH_FIELDS(F) F(dlid) F(sl) F(src_path_bits) F(static_rate) F(is_global) F(port_num)
#define QP_FIELDS(F) \
    F(qp_state) F(cur_qp_state) F(path_mtu) F(path_mig_state) F(qkey) F(rq_psn) F(sq_psn) \
    F(dest_qp_num) F(qp_access_flags) F(pkey_index) F(alt_pkey_index) F(en_sqd_async_notify) \
    F(sq_draining) F(max_rd_atomic) F(max_dest_rd_atomic) F(min_rnr_timer) F(port_num) F(timeout) \
    F(retry_cnt) F(rnr_retry) F(alt_port_num) F(alt_timeout) F(rate_limit)
/* clang-format on */

ProtobufCBinaryData gid_to_bytes(const union ibv_gid *gid)
{
    return (ProtobufCBinaryData){.len = sizeof(gid->raw), .data = (uint8_t *)gid->raw};
}

bool gid_from_bytes(ProtobufCBinaryData bytes, union ibv_gid *gid)
{
    memset(gid, 0, sizeof(*gid));
    if (bytes.len == sizeof(gid->raw))
        memcpy(gid->raw, bytes.data, bytes.len);
    return bytes.len == sizeof(gid->raw) || bytes.len == 0;
}

void device_attr_to_message(const struct ibv_device_attr_ex *attr, Verbsd__DeviceAttr *message)
{
    verbsd__device_attr__init(message);
    FOR_FIELDS(DEVICE_FIELDS, COPY, message, &attr->orig_attr);
    FOR_FIELDS(DEVICE_EX_FIELDS, COPY, message, attr);
    FOR_FIELDS(ODP_FIELDS, COPY, message, &attr->odp_caps.per_transport_caps);
    message->general_caps = attr->odp_caps.general_caps;
    message->fw_ver = (char *)attr->orig_attr.fw_ver;
    message->node_guid = be64toh(attr->orig_attr.node_guid);
    message->sys_image_guid = be64toh(attr->orig_attr.sys_image_guid);
}

void device_attr_from_message(const Verbsd__DeviceAttr *message, struct ibv_device_attr_ex *attr)
{
    memset(attr, 0, sizeof(*attr));
    if (!message)
        return;
    FOR_FIELDS(DEVICE_FIELDS, COPY, &attr->orig_attr, message);
    FOR_FIELDS(DEVICE_EX_FIELDS, COPY, attr, message);
    FOR_FIELDS(ODP_FIELDS, COPY, &attr->odp_caps.per_transport_caps, message);
    attr->odp_caps.general_caps = message->general_caps;
    snprintf(attr->orig_attr.fw_ver, sizeof(attr->orig_attr.fw_ver), "%s", message->fw_ver);
    attr->orig_attr.node_guid = htobe64(message->node_guid);
    attr->orig_attr.sys_image_guid = htobe64(message->sys_image_guid);
}

void port_attr_to_message(const struct ibv_port_attr *attr, Verbsd__PortAttr *message)
{
    union whole_port_attr whole = {.active_speed_ex = 0};

    memcpy(&whole, attr, sizeof(*attr));
    verbsd__port_attr__init(message);
    FOR_FIELDS(PORT_FIELDS, COPY, message, attr);
    message->active_speed_ex = whole.active_speed_ex;
}

void port_attr_from_message(const Verbsd__PortAttr *message, union whole_port_attr *attr)
{
    memset(attr, 0, sizeof(*attr));
    FOR_FIELDS(PORT_FIELDS, COPY, &attr->verbs, message);
    attr->active_speed_ex = message->active_speed_ex;
}

void gid_entry_to_message(const struct ibv_gid_entry *entry, Verbsd__GidEntry *message)
{
    verbsd__gid_entry__init(message);
    FOR_FIELDS(GID_FIELDS, COPY, message, entry);
    message->gid = gid_to_bytes(&entry->gid);
}

void gid_entry_from_message(const Verbsd__GidEntry *message, struct ibv_gid_entry *entry)
{
    memset(entry, 0, sizeof(*entry));
    FOR_FIELDS(GID_FIELDS, COPY, entry, message);
    if (message)
        gid_from_bytes(message->gid, &entry->gid);
}

void qp_cap_to_message(const struct ibv_qp_cap *cap, Verbsd__QpCap *message)
{
    verbsd__qp_cap__init(message);
    FOR_FIELDS(CAP_FIELDS, COPY, message, cap);
}

void qp_cap_from_message(const Verbsd__QpCap *message, struct ibv_qp_cap *cap)
{
    memset(cap, 0, sizeof(*cap));
    FOR_FIELDS(CAP_FIELDS, COPY, cap, message);
}

void ah_attr_to_message(const struct ibv_ah_attr *attr, Verbsd__AhAttr *message)
{
    verbsd__ah_attr__init(message);
    FOR_FIELDS(AH_FIELDS, COPY, message, attr);
    FOR_FIELDS(GRH_FIELDS, COPY, message, &attr->grh);
    message->dgid = gid_to_bytes(&attr->grh.dgid);
}

const char *ah_attr_from_message(const Verbsd__AhAttr *message, struct ibv_ah_attr *attr)
{
    const char *misfit = NULL;

    memset(attr, 0, sizeof(*attr));
    if (!message)
        return NULL;
    FOR_FIELDS(AH_FIELDS, COPY_AND_CHECK, attr, message);
    FOR_FIELDS(GRH_FIELDS, COPY_AND_CHECK, &attr->grh, message);
    return gid_from_bytes(message->dgid, &attr->grh.dgid) ? misfit : "dgid";
}

void qp_attr_to_message(const struct ibv_qp_attr *attr, struct qp_attr_message *message)
{
    verbsd__qp_attr__init(&message->attr);
    FOR_FIELDS(QP_FIELDS, COPY, &message->attr, attr);
    qp_cap_to_message(&attr->cap, &message->cap);
    ah_attr_to_message(&attr->ah_attr, &message->ah_attr);
    ah_attr_to_message(&attr->alt_ah_attr, &message->alt_ah_attr);
    message->attr.cap = &message->cap;
    message->attr.ah_attr = &message->ah_attr;
    message->attr.alt_ah_attr = &message->alt_ah_attr;
}

const char *qp_attr_from_message(const Verbsd__QpAttr *message, struct ibv_qp_attr *attr)
{
    const char *misfit, *alternate_misfit;

    memset(attr, 0, sizeof(*attr));
    if (!message)
        return NULL;
    qp_cap_from_message(message->cap, &attr->cap);
    misfit = ah_attr_from_message(message->ah_attr, &attr->ah_attr);
    alternate_misfit = ah_attr_from_message(message->alt_ah_attr, &attr->alt_ah_attr);
    FOR_FIELDS(QP_FIELDS, COPY_AND_CHECK, attr, message);
    return misfit ? misfit : alternate_misfit;
}
