/* Decodes a request and hands it to its handler. */
#pragma once

#include "daemon/verbs/call.h"

/* What one frame may take to decode. protobuf-c can use thousands of times its input. */
#define DECODE_ARENA_SIZE (2 << 20)

/* The request is good until the next call. */
int request_decode(const uint8_t *frame, size_t size, const Verbsd__Request **request,
                   struct error *error);
/* "reg_mr"; static. */
const char *request_name(Verbsd__Request__BodyCase body);
/* Any request but `hello`. Returns as a handler does. */
int request_dispatch(struct call *call, const Verbsd__Request *request);
