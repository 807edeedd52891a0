/*
 * Gives objects 24-bit numbers, and finds them again in three loads. Numbers are handed out in
 * rotation, so one comes back only after some 16 million others. The table is a radix tree that
 * grows and shrinks by one small node at a time.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define NUMBER_FIRST 0x10    /* QP numbers 0 and 1 are special, and key 0 is never valid */
#define NUMBER_LAST 0xfffffe /* 0xffffff addresses a multicast group */
#define NUMBER_NODE_SLOTS 256

struct number_node {
    void *slots[NUMBER_NODE_SLOTS];
    unsigned used;
};

/* Empty when zeroed, and holds no memory when empty. */
struct numbers {
    struct number_node *branches[NUMBER_NODE_SLOTS];
    uint32_t latest;
};

/* Returns the new number, or 0 if memory ran out. The caller keeps the table from filling up. */
uint32_t numbers_add(struct numbers *numbers, void *object);
/* Gives a number that is in use to another object. */
void numbers_replace(struct numbers *numbers, uint32_t number, void *object);
void numbers_remove(struct numbers *numbers, uint32_t number);

/* Takes any value. */
static inline void *numbers_find(const struct numbers *numbers, uint32_t number)
{
    const struct number_node *node = number >> 24 ? NULL : numbers->branches[number >> 16];

    node = node ? node->slots[(uint8_t)(number >> 8)] : NULL;
    return node ? node->slots[(uint8_t)number] : NULL;
}
