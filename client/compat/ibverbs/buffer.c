/*
 * Buffers that the library allocates, and ibv_reg_mr_ex(). Only newer headers declare these calls,
 * so their types are repeated here, and they take their exported names from labels.
 */
#include "client/compat/ibverbs/object.h"

#include <stdlib.h>
#include <unistd.h>

/* struct ibv_buf, which is opaque. */
struct buffer {
    struct ibv_pd *pd;
    void *address;
    size_t size;
};

/* enum ibv_mr_init_attr_mask */
enum {
    HAS_IOVA = 1 << 0,
    HAS_ADDR = 1 << 1,
    HAS_FD = 1 << 2,
    HAS_FD_OFFSET = 1 << 3,
    HAS_DMAH = 1 << 4,
    HAS_BUF = 1 << 5,
};

/* struct ibv_mr_init_attr. Before rdma-core 64 it ends at `dmah`. */
struct mr_init_attr {
    size_t length;
    int access;
    uint64_t comp_mask;
    uint64_t iova;
    void *addr;
    int fd;
    uint64_t fd_offset;
    void *dmah;
    struct buffer *buf;
};

void *alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **made) __asm__("ibv_alloc_buf");
void free_buf(struct buffer *buffer) __asm__("ibv_free_buf");
int export_buf_dmabuf_fd(struct buffer *buffer) __asm__("ibv_export_buf_dmabuf_fd");
struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct mr_init_attr *attr) __asm__("ibv_reg_mr_ex");
struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length,
                          int access) __asm__("ibv_reg_buf_mr");

void *alloc_buf(struct ibv_pd *pd, size_t size, struct buffer **made)
{
    struct buffer *buffer = malloc(sizeof(*buffer));
    int error;

    if (!buffer)
        return NULL;
    *buffer = (struct buffer){.pd = pd, .size = size};
    error = posix_memalign(&buffer->address, getpagesize(), size);
    if (error) {
        free(buffer);
        return as_null(-error);
    }
    *made = buffer;
    return buffer->address;
}

void free_buf(struct buffer *buffer)
{
    free(buffer->address);
    free(buffer);
}

int export_buf_dmabuf_fd(struct buffer *buffer)
{
    return as_minus_one(-ENODATA); /* as for any buffer that is no dma-buf */
}

static bool is_inside_buffer(const struct ibv_pd *pd, const struct mr_init_attr *attr)
{
    const struct buffer *buffer = attr->buf;

    return buffer && buffer->pd == pd &&
           range_fits((uintptr_t)attr->addr - (uintptr_t)buffer->address, attr->length,
                      buffer->size);
}

struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct mr_init_attr *attr)
{
    uint64_t mask = attr->comp_mask, source = mask & (HAS_ADDR | HAS_FD | HAS_FD_OFFSET);
    bool is_dmabuf = source == (HAS_FD | HAS_FD_OFFSET) && !(mask & HAS_BUF);

    if (is_dmabuf || (mask & HAS_DMAH) || mask >= HAS_BUF << 1)
        return as_null(-EOPNOTSUPP);
    if (source != HAS_ADDR || ((mask & HAS_BUF) && !is_inside_buffer(pd, attr)))
        return as_null(-EINVAL);
    return ibv_reg_mr_iova2(pd, attr->addr, attr->length,
                            mask & HAS_IOVA ? attr->iova : (uintptr_t)attr->addr, attr->access);
}

struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, struct buffer *buffer, void *addr, size_t length,
                          int access)
{
    struct mr_init_attr attr = {
        .length = length,
        .access = access,
        .comp_mask = HAS_ADDR | HAS_BUF,
        .addr = addr,
        .buf = buffer,
    };

    return reg_mr_ex(pd, &attr);
}
