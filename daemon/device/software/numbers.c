#include "daemon/device/software/numbers.h"

#include <stdlib.h>

static struct number_node *find_leaf(const struct numbers *numbers, uint32_t number)
{
    const struct number_node *branch = numbers->branches[number >> 16];

    return branch ? branch->slots[(uint8_t)(number >> 8)] : NULL;
}

static uint32_t next_vacancy(const struct numbers *numbers)
{
    for (uint32_t number = numbers->latest + 1;; number++) {
        if (number < NUMBER_FIRST || number > NUMBER_LAST)
            number = NUMBER_FIRST;

        const struct number_node *leaf = find_leaf(numbers, number);

        if (!leaf || !leaf->slots[(uint8_t)number])
            return number;
        if (leaf->used == NUMBER_NODE_SLOTS)
            number |= NUMBER_NODE_SLOTS - 1;
    }
}

static struct number_node *add_leaf(struct numbers *numbers, uint32_t number)
{
    struct number_node **branch = &numbers->branches[number >> 16];
    struct number_node *leaf = calloc(1, sizeof(*leaf));

    if (leaf && !*branch)
        *branch = calloc(1, sizeof(**branch));
    if (!leaf || !*branch) {
        free(leaf);
        return NULL;
    }
    (*branch)->slots[(uint8_t)(number >> 8)] = leaf;
    (*branch)->used++;
    return leaf;
}

uint32_t numbers_add(struct numbers *numbers, void *object)
{
    uint32_t number = next_vacancy(numbers);
    struct number_node *leaf = find_leaf(numbers, number);

    if (!leaf)
        leaf = add_leaf(numbers, number);
    if (!leaf)
        return 0;
    leaf->slots[(uint8_t)number] = object;
    leaf->used++;
    numbers->latest = number;
    return number;
}

void numbers_replace(struct numbers *numbers, uint32_t number, void *object)
{
    find_leaf(numbers, number)->slots[(uint8_t)number] = object;
}

void numbers_remove(struct numbers *numbers, uint32_t number)
{
    struct number_node *branch = numbers->branches[number >> 16];
    struct number_node *leaf = branch->slots[(uint8_t)(number >> 8)];

    leaf->slots[(uint8_t)number] = NULL;
    if (--leaf->used > 0)
        return;
    free(leaf);
    branch->slots[(uint8_t)(number >> 8)] = NULL;
    if (--branch->used > 0)
        return;
    free(branch);
    numbers->branches[number >> 16] = NULL;
}
