/* Growing arrays that do without malloc(), whose lock a paused or forking thread may hold. */
#pragma once

#include "client/compat/adopt/system.h"

/* Zeroed, it is empty. Sizes are in bytes. */
struct array {
    void *data;
    uint64_t size, capacity;
};

/* Returns `size` more bytes at the end, or NULL. The array may move. */
static inline void *array_extend(struct array *array, uint64_t size)
{
    if (array->size + size > array->capacity) {
        uint64_t capacity = align_up(MAX(array->size + size, 2 * array->capacity), page_size);
        long data = array->data ? system_call(SYS_mremap, array->data, array->capacity, capacity,
                                              MREMAP_MAYMOVE)
                                : system_allocate(capacity);

        if (data < 0)
            return NULL;
        array->data = (void *)data;
        array->capacity = capacity;
    }
    array->size += size;
    return (char *)array->data + array->size - size;
}

static inline void array_clear(struct array *array)
{
    if (array->data)
        system_call(SYS_munmap, array->data, array->capacity);
    *array = (struct array){0};
}
