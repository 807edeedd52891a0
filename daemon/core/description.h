/* Clients and objects as messages, for lists, watches and the log. */
#pragma once

#include "daemon/core/client.h"
#include "proto/verbsd.pb-c.h"

#define DESCRIPTION_MAX_DETAILS 12
#define DESCRIPTION_MAX_USES 8

/* An Object message, with room for all that it points to. */
struct description {
    Verbsd__Object message;
    uint64_t uses[DESCRIPTION_MAX_USES];
    Verbsd__Detail details[DESCRIPTION_MAX_DETAILS];
    Verbsd__Detail *detail_pointers[DESCRIPTION_MAX_DETAILS];
    char text[256];
    size_t text_used;
};

/* A repeated KindCount field. */
struct kind_counts {
    Verbsd__KindCount counts[KIND_COUNT];
    Verbsd__KindCount *pointers[KIND_COUNT];
};

void describe_object(const struct object *object, struct description *description);
void describe_client(const struct client *client, Verbsd__Client *message);
/* Leaves out the kinds that count 0, and returns how many `pointers` it set. */
size_t describe_counts(const uint64_t counts[KIND_COUNT], struct kind_counts *field);
/* "qp 0x58.. on soft0: qp_num=18 state=RTS" */
void description_format(const struct description *description, char *text, size_t size);

/* For an object_class's describe(). `name` is static; `value` is copied. */
void detail_text(struct description *description, const char *name, const char *value);
void detail_number(struct description *description, const char *name, uint64_t value);
void detail_hex(struct description *description, const char *name, uint64_t value);
