#include "daemon/base/keymap.h"

#include <errno.h>
#include <search.h>
#include <stddef.h>

static int compare_keys(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;

    return (a > b) - (a < b);
}

int keymap_insert(struct keymap *map, uint32_t *key)
{
    uint32_t **found = tsearch(key, &map->root, compare_keys);

    if (!found)
        return -ENOMEM;
    return *found == key ? 0 : -EEXIST;
}

uint32_t *keymap_find(const struct keymap *map, uint32_t key)
{
    uint32_t **found = tfind(&key, &map->root, compare_keys);

    return found ? *found : NULL;
}

void keymap_remove(struct keymap *map, uint32_t *key)
{
    if (keymap_find(map, *key) == key)
        tdelete(key, &map->root, compare_keys);
}
