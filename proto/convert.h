/*
 * Between messages and libibverbs' structs. A message that is filled points into the struct that it
 * was filled from. The *_from_message() calls take NULL for an absent message; those that return a
 * string give the name of a field whose value does not fit, or NULL if all do.
 */
#pragma once

#include "proto/port_attr.h"
#include "proto/verbsd.pb-c.h"

#include <infiniband/verbs.h>
#include <stdbool.h>

/* A QpAttr with room for the messages inside it. */
struct qp_attr_message {
    Verbsd__QpAttr attr;
    Verbsd__QpCap cap;
    Verbsd__AhAttr ah_attr, alt_ah_attr;
};

void device_attr_to_message(const struct ibv_device_attr_ex *attr, Verbsd__DeviceAttr *message);
void device_attr_from_message(const Verbsd__DeviceAttr *message, struct ibv_device_attr_ex *attr);
void port_attr_to_message(const struct ibv_port_attr *attr, Verbsd__PortAttr *message);
void port_attr_from_message(const Verbsd__PortAttr *message, union whole_port_attr *attr);
void gid_entry_to_message(const struct ibv_gid_entry *entry, Verbsd__GidEntry *message);
void gid_entry_from_message(const Verbsd__GidEntry *message, struct ibv_gid_entry *entry);
void qp_cap_to_message(const struct ibv_qp_cap *cap, Verbsd__QpCap *message);
void qp_cap_from_message(const Verbsd__QpCap *message, struct ibv_qp_cap *cap);
void ah_attr_to_message(const struct ibv_ah_attr *attr, Verbsd__AhAttr *message);
const char *ah_attr_from_message(const Verbsd__AhAttr *message, struct ibv_ah_attr *attr);
void qp_attr_to_message(const struct ibv_qp_attr *attr, struct qp_attr_message *message);
const char *qp_attr_from_message(const Verbsd__QpAttr *message, struct ibv_qp_attr *attr);

ProtobufCBinaryData gid_to_bytes(const union ibv_gid *gid);
/* False unless there are 16 bytes or none. */
bool gid_from_bytes(ProtobufCBinaryData bytes, union ibv_gid *gid);
