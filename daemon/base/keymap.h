/*
 * Finds an object by a number that it embeds. A balanced tree, so that no insertion pauses the loop
 * to rehash and no client can pick colliding keys.
 */
#pragma once

#include <stdint.h>

/* Empty when zeroed. */
struct keymap {
    void *root;
};

/* `key` points into the object and must not change while mapped. Gives 0, -EEXIST or -ENOMEM. */
int keymap_insert(struct keymap *map, uint32_t *key);
/* The pointer that was inserted, for container_of(); NULL if there is none. */
uint32_t *keymap_find(const struct keymap *map, uint32_t key);
/* Does nothing unless this very pointer was inserted. */
void keymap_remove(struct keymap *map, uint32_t *key);
