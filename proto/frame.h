/* Length-prefixed protobuf messages in a byte queue, for both directions of a connection. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PROTOCOL_VERSION 1
#define FRAME_HEADER_SIZE 4
#define FRAME_MAX_SIZE 131072
#define PROTOCOL_MAX_EXTENTS 1024
#define PROTOCOL_MAX_MR_TRANSFER 65536
#define PROTOCOL_MAX_EVENT_SIZE 4096

#define DEFAULT_SOCKET_PATH "/run/verbsd/verbsd.sock"

/* Holds the bytes [start, end) of `data`. Empty when zeroed. */
struct frame_queue {
    uint8_t *data;
    size_t start, end, capacity;
};

static inline size_t frame_queue_length(const struct frame_queue *queue)
{
    return queue->end - queue->start;
}

/* Frees the memory and leaves the queue empty. */
void frame_queue_clear(struct frame_queue *queue);
/* Room for at least `size` bytes at `end`, which the caller raises; NULL if memory ran out. */
uint8_t *frame_queue_reserve(struct frame_queue *queue, size_t size);
/* Appends a frame. Gives 0, -EMSGSIZE or -ENOMEM. */
int frame_queue_put(struct frame_queue *queue, const ProtobufCMessage *message);
/* 1 if a whole frame is in front, 0 if not yet, -EMSGSIZE if its header is over the limit. */
int frame_queue_ready(const struct frame_queue *queue);
/* Takes the frame that is ready. The bytes are good until the queue next grows or is cleared. */
const uint8_t *frame_queue_take(struct frame_queue *queue, size_t *size);

/* `path` if it is set, else $VERBSD_SOCKET, else the default. */
const char *socket_path_or_default(const char *path);
