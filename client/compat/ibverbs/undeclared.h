/* Exports of libibverbs that no installed header declares. */
#pragma once

#include <infiniband/sa.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

enum sysfs_gid_type {
    SYSFS_GID_TYPE_IB_OR_ROCE_V1,
    SYSFS_GID_TYPE_ROCE_V2,
};

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index,
                       enum sysfs_gid_type *type);

const char *ibv_get_sysfs_path(void);
int ibv_read_sysfs_file(const char *folder, const char *name, char *text, size_t size);

int ibv_dontfork_range(void *address, size_t size);
int ibv_dofork_range(void *address, size_t size);

void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from);
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from);
void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, struct ib_user_path_rec *from);
void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, struct ibv_sa_path_rec *from);
