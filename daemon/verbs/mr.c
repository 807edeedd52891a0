/* Buffers, and the memory regions over them. */
#include "daemon/core/description.h"
#include "daemon/core/memory.h"
#include "daemon/verbs/verbs.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define REMOTE_CHANGES (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
/* Bits 20 to 29 are hints, which a device that lacks them ignores. */
#define OPTIONAL_ACCESS (((1U << 10) - 1) * IBV_ACCESS_OPTIONAL_FIRST)
#define KNOWN_ACCESS                                                                               \
    (IBV_ACCESS_LOCAL_WRITE | REMOTE_CHANGES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND |       \
     IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB | OPTIONAL_ACCESS)

int serve_share_buffer(struct call *call, const Verbsd__Empty *request)
{
    struct buffer *buffer;
    int result = buffer_new(call->client, &call->descriptor, &buffer, &call->error);

    return result < 0 ? result : call_created(call, &buffer->object, 0);
}

static int destroy_mr(struct object *object, struct error *error)
{
    return object->context->ops->dereg_mr(((struct mr *)object)->hw, error);
}

static void release_mr(struct object *object)
{
    mapping_release(((struct mr *)object)->mapping);
    free(object->uses);
}

static void describe_mr(const struct object *object, struct description *description)
{
    const struct mr *mr = (const struct mr *)object;

    detail_hex(description, "iova", mr->attr.iova);
    detail_number(description, "length", mr->attr.length);
    detail_hex(description, "lkey", mr->lkey);
    detail_hex(description, "rkey", mr->rkey);
    detail_hex(description, "access", mr->attr.access);
}

static const struct object_class mr_class = {
    .kind = KIND_MR,
    .resource = RESOURCE_MRS,
    .size = sizeof(struct mr),
    .destroy_is_slow = true,
    .destroy = destroy_mr,
    .release = release_mr,
    .describe = describe_mr,
};

static int check_access(unsigned access, struct error *error)
{
    if (access & IBV_ACCESS_ON_DEMAND)
        return refuse(error, EOPNOTSUPP, "on-demand paging (IBV_ACCESS_ON_DEMAND) is not offered");
    if (access & ~KNOWN_ACCESS)
        return refuse(error, EINVAL, "access flags %#x are unknown", access & ~KNOWN_ACCESS);
    if ((access & REMOTE_CHANGES) && !(access & IBV_ACCESS_LOCAL_WRITE))
        return refuse(error, EINVAL, "remote write or atomic access needs IBV_ACCESS_LOCAL_WRITE");
    return 0;
}

static int find_extents(struct call *call, const Verbsd__RegMr *request, struct extent *extents,
                        uint64_t *length)
{
    if (request->n_extents > PROTOCOL_MAX_EXTENTS)
        return refuse(&call->error, EINVAL, "an MR has at most %d extents, not %zu",
                      PROTOCOL_MAX_EXTENTS, request->n_extents);
    for (size_t i = 0; i < request->n_extents; i++) {
        const Verbsd__Extent *given = request->extents[i];
        int result = extent_find(call->client, given->buffer, given->offset, given->length,
                                 &extents[i], &call->error);

        if (result < 0)
            return result;
        if (!given->length && request->n_extents > 1)
            return refuse(&call->error, EINVAL, "extent %zu is empty", i);
        if (!range_fits(*length, given->length, MIN(INT64_MAX, UINT64_MAX - request->iova)))
            return refuse(&call->error, EINVAL,
                          "the region at iova %#" PRIx64 " runs past the end of the address space",
                          request->iova);
        *length += given->length;
    }
    if (*length && (request->iova - extents->offset) % memory_page_size())
        return refuse(&call->error, EINVAL,
                      "iova %#" PRIx64 " and buffer offset %#" PRIx64
                      " must have the same offset in their pages",
                      request->iova, extents->offset);
    return 0;
}

static int map_region(struct mr *mr, const struct extent *extents, size_t count,
                      struct error *error)
{
    struct object *object = &mr->object;
    int result = object_charge(object, RESOURCE_REGISTERED_BYTES, mr->attr.length, error);

    if (result < 0 || !count)
        return result;
    object->uses = calloc(count, sizeof(*object->uses));
    if (!object->uses)
        return refuse_no_memory(error);
    object->use_count = count;
    for (size_t i = 0; i < count; i++)
        object_use(object, i, &extents[i].buffer->object);
    return mr->attr.length ? memory_map(extents, count, &mr->mapping, &mr->attr.address, error) : 0;
}

static int register_region(struct call *call)
{
    struct mr *mr = call->subject;
    struct pd *pd = (struct pd *)mr->object.owner.to;

    return mr->object.context->ops->reg_mr(pd->hw, &mr->attr, &mr->hw, &call->error);
}

static int reply_registered(struct call *call, int result)
{
    struct mr *mr = call->subject;

    if (result < 0)
        return call_created(call, &mr->object, result);
    mr->lkey = mr->hw->lkey;
    mr->rkey = mr->hw->rkey;
    call_created(call, &mr->object, 0);
    call->reply.created->lkey = mr->lkey;
    call->reply.created->rkey = mr->rkey;
    return 0;
}

int serve_reg_mr(struct call *call, const Verbsd__RegMr *request)
{
    static struct extent extents[PROTOCOL_MAX_EXTENTS];
    uint64_t length = 0;
    struct pd *pd;
    struct mr *mr;
    int result = call_find(call, request->pd, KIND_PD, &pd);

    if (result == 0)
        result = check_access(request->access, &call->error);
    if (result == 0)
        result = find_extents(call, request, extents, &length);
    if (result < 0 || (result = object_new(&mr_class, &pd->object, &mr, &call->error)) < 0)
        return result;
    /* IBV_ACCESS_HUGETLB is a promise about on-demand regions, and means nothing here. */
    mr->attr = (struct device_mr_attr){
        .length = length, .iova = request->iova, .access = request->access & ~IBV_ACCESS_HUGETLB};
    result = map_region(mr, extents, request->n_extents, &call->error);
    if (result < 0)
        return call_created(call, &mr->object, result);
    call->subject = mr;
    return call_run(call, mr->object.context->device->blocks, register_region, reply_registered);
}

static int find_bytes(struct call *call, uint64_t handle, uint64_t offset, size_t length,
                      uint8_t **bytes)
{
    struct mr *mr;
    int result = call_find(call, handle, KIND_MR, &mr);

    if (result < 0)
        return result;
    if (length > PROTOCOL_MAX_MR_TRANSFER)
        return refuse(&call->error, EINVAL, "one request moves at most %d bytes of an MR, not %zu",
                      PROTOCOL_MAX_MR_TRANSFER, length);
    if (!range_fits(offset, length, mr->attr.length))
        return refuse(&call->error, EINVAL,
                      "%zu bytes at offset %" PRIu64 " lie outside the MR of %" PRIu64 " bytes",
                      length, offset, mr->attr.length);
    *bytes = length ? (uint8_t *)mr->attr.address + offset : NULL;
    return 0;
}

int serve_read_mr(struct call *call, const Verbsd__ReadMr *request)
{
    ProtobufCBinaryData data = {.len = request->length};
    int result = find_bytes(call, request->mr, request->offset, data.len, &data.data);

    if (result == 0)
        call_set_reply(call, DATA, data, data);
    return result;
}

int serve_write_mr(struct call *call, const Verbsd__WriteMr *request)
{
    uint8_t *bytes = NULL;
    int result = find_bytes(call, request->mr, request->offset, request->data.len, &bytes);

    if (bytes)
        memcpy(bytes, request->data.data, request->data.len);
    return result;
}
