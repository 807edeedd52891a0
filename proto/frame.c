#include "proto/frame.h"

#include "util/macros.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MIN_CAPACITY 1024

void frame_queue_clear(struct frame_queue *queue)
{
    free(queue->data);
    *queue = (struct frame_queue){0};
}

uint8_t *frame_queue_reserve(struct frame_queue *queue, size_t size)
{
    size_t length = frame_queue_length(queue);

    if (queue->capacity - queue->end < size && queue->start) {
        memmove(queue->data, queue->data + queue->start, length);
        queue->start = 0;
        queue->end = length;
    }
    if (queue->capacity - queue->end < size) {
        size_t capacity = MAX(length + MAX(length, size), MIN_CAPACITY);
        uint8_t *data = realloc(queue->data, capacity);

        if (!data)
            return NULL;
        queue->data = data;
        queue->capacity = capacity;
    }
    return queue->data + queue->end;
}

int frame_queue_put(struct frame_queue *queue, const ProtobufCMessage *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    uint32_t header = htole32(size);
    uint8_t *room;

    if (size > FRAME_MAX_SIZE)
        return -EMSGSIZE;
    room = frame_queue_reserve(queue, FRAME_HEADER_SIZE + size);
    if (!room)
        return -ENOMEM;
    memcpy(room, &header, FRAME_HEADER_SIZE);
    queue->end += FRAME_HEADER_SIZE + protobuf_c_message_pack(message, room + FRAME_HEADER_SIZE);
    return 0;
}

static size_t front_size(const struct frame_queue *queue)
{
    uint32_t header;

    memcpy(&header, queue->data + queue->start, FRAME_HEADER_SIZE);
    return le32toh(header);
}

int frame_queue_ready(const struct frame_queue *queue)
{
    if (frame_queue_length(queue) < FRAME_HEADER_SIZE)
        return 0;
    if (front_size(queue) > FRAME_MAX_SIZE)
        return -EMSGSIZE;
    return frame_queue_length(queue) - FRAME_HEADER_SIZE >= front_size(queue);
}

const uint8_t *frame_queue_take(struct frame_queue *queue, size_t *size)
{
    const uint8_t *frame = queue->data + queue->start + FRAME_HEADER_SIZE;

    *size = front_size(queue);
    queue->start += FRAME_HEADER_SIZE + *size;
    return frame;
}

const char *socket_path_or_default(const char *path)
{
    if (!path || !*path)
        path = secure_getenv("VERBSD_SOCKET");
    return path && *path ? path : DEFAULT_SOCKET_PATH;
}
