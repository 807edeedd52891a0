/* Intrusive circular lists. A zeroed link is in no list; a head needs list_init(). */
#pragma once

#include "util/macros.h"

#include <stdbool.h>

struct list {
    struct list *next, *previous;
};

#define LIST_INITIALIZER(head)                                                                     \
    {                                                                                              \
        &(head), &(head)                                                                           \
    }

static inline void list_init(struct list *head)
{
    head->next = head->previous = head;
}

static inline bool list_is_empty(const struct list *head)
{
    return head->next == head;
}

static inline bool list_is_linked(const struct list *link)
{
    return link->next != NULL;
}

static inline void list_prepend(struct list *head, struct list *link)
{
    link->next = head->next;
    link->previous = head;
    head->next->previous = link;
    head->next = link;
}

static inline void list_append(struct list *head, struct list *link)
{
    list_prepend(head->previous, link);
}

/* Does nothing to a link that is in no list. */
static inline void list_remove(struct list *link)
{
    if (!list_is_linked(link))
        return;
    link->previous->next = link->next;
    link->next->previous = link->previous;
    link->next = link->previous = NULL;
}

/* Unlinks and returns the first link of a list that is not empty. */
static inline struct list *list_shift(struct list *head)
{
    struct list *first = head->next;

    head->next = first->next;
    first->next->previous = head;
    first->next = first->previous = NULL;
    return first;
}

/* Moves the first link of a list that is not empty to the back, and returns it. */
static inline struct list *list_rotate(struct list *head)
{
    struct list *first = list_shift(head);

    list_append(head, first);
    return first;
}

#define list_first(head, type, member) container_of((head)->next, type, member)

/* Both declare `item`. The safe one lets the body remove `item`, and no other. */
#define list_for_each(item, head, type, member)                                                    \
    for (__typeof__(type) *(item) = list_first(head, type, member); &(item)->member != (head);     \
         (item) = list_first(&(item)->member, type, member))

#define list_for_each_safe(item, head, type, member)                                               \
    for (__typeof__(type) *(item) = list_first(head, type, member), *item##_next;                  \
         &(item)->member != (head) && (item##_next = list_first(&(item)->member, type, member));   \
         (item) = item##_next)
