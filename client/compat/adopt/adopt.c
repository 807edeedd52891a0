#include "client/compat/adopt/adopt.h"

#include "client/compat/adopt/discard.h"
#include "client/compat/adopt/files.h"
#include "client/compat/adopt/fork.h"
#include "client/compat/adopt/kinds.h"
#include "client/compat/adopt/pages.h"
#include "client/compat/adopt/shortcut.h"
#include "client/compat/adopt/system.h"
#include "client/compat/adopt/watcher.h"

#include <inttypes.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_EXTENTS 3

struct hold {
    struct adopt_hold public;
    uint64_t address;
    uint64_t store_id;
    struct adopt_extent extents[];
};

/* The part of one mapping that a range touches. */
struct part {
    struct span span;
    bool in_store; /* already, so the offset is known */
    bool anonymous, heap;
    int fd; /* of the program's file, whose pages stay where they are; or -1 */
    uint64_t file_size;
};

struct request {
    uint64_t address, length;
    bool writable, takes_files;
    struct adopt_error *error;
};

/* A range, checked before anything is changed or mapped, lest that fill a hole in it. */
static struct plan {
    uint64_t address, end; /* the caller's bytes */
    uint64_t checked;      /* the address after the last part */
    uint64_t to_move;      /* bytes */
    struct request request;
    size_t count;
    struct part parts[ADOPT_MAX_EXTENTS];
} plan; /* under store_lock */

/* Before the constructors of the containing library, so that its fork handlers nest around ours. */
__attribute__((constructor(102))) static void initialize(void)
{
    fork_install_handlers();
}

static int open_file(const struct mapping *mapping, struct part *part)
{
    part->fd = files_open(mapping, &part->file_size);
    if (part->fd < 0)
        return kinds_explain_file(mapping, part->fd, plan.request.error);
    return part->span.offset + part->span.length > align_up(part->file_size, page_size) ? -EFAULT
                                                                                        : 0;
}

/* Returns 1 to stop at a hole. */
static int add_part(const struct mapping *mapping, void *unused)
{
    uint64_t end = MIN(mapping->end, align_up(plan.end, page_size));
    struct part *part = &plan.parts[plan.count];
    int result;

    if (mapping->start != plan.checked)
        return 1;
    result = kinds_check_rights(mapping, plan.request.writable, plan.request.error);
    if (result < 0)
        return result;
    if (plan.count == ARRAY_SIZE(plan.parts))
        return kinds_refuse(plan.request.error, -ENOMEM,
                            "the range spans more than %d mappings or separately registered "
                            "buffers; register it before the regions inside it",
                            ADOPT_MAX_EXTENTS);

    plan.count++;
    *part = (struct part){
        .span = {mapping->start, end - mapping->start, mapping->offset, mapping->protection},
        .in_store = mapping->shared && store_backs(mapping),
        .fd = -1,
        .anonymous = mapping->inode == 0,
        .heap = strcmp(mapping->name, "[heap]") == 0,
    };
    plan.checked = end;
    if (plan.request.takes_files && mapping->shared && !part->in_store)
        return open_file(mapping, part);
    plan.to_move += part->in_store ? 0 : part->span.length;
    return kinds_check_movable(mapping, plan.request.error);
}

static int remember_and_add_part(const struct mapping *mapping, void *unused)
{
    if (mapping->start == plan.checked)
        shortcut_remember(mapping);
    return add_part(mapping, NULL);
}

static int check_range(void)
{
    struct mapping plain;
    int result;

    plan.count = plan.to_move = 0;
    plan.checked = align_down(plan.address, page_size);
    if (shortcut_find_plain(plan.checked, align_up(plan.end, page_size), &plain))
        result = add_part(&plain, NULL);
    else
        result = maps_walk(plan.checked, plan.end, remember_and_add_part, NULL);
    if (result < 0)
        return result;
    if (plan.checked < plan.end)
        return kinds_refuse(plan.request.error, -EFAULT, "no memory is mapped at %#" PRIx64,
                            MAX(plan.checked, plan.address));
    if (plan.end - plan.address > STORE_MAX_LENGTH - 2 * page_size)
        return kinds_refuse(plan.request.error, -ENOMEM,
                            "a region must be smaller than 1 TiB; register it in parts");
    return 0;
}

static bool try_offset(struct span *span, uint64_t offset, uint64_t neighbour)
{
    span->offset = offset;
    return store_is_vacant((struct interval){offset, offset + span->length}, neighbour);
}

/*
 * Pages next to each other in the file merge into one mapping, here and in the daemon. That is safe
 * where one range runs across them, since no allocation that mremap() could grow ends in between.
 */
static int choose_offset(size_t index)
{
    struct part *part = &plan.parts[index];
    struct span *span = &part->span;
    int64_t offset;

    if (index > 0 && part[-1].fd < 0 &&
        try_offset(span, part[-1].span.offset + part[-1].span.length, part[-1].span.offset))
        return 0;
    if (index + 1 < plan.count && part[1].in_store &&
        try_offset(span, part[1].span.offset - span->length, part[1].span.offset))
        return 0;
    if (part->heap || pages_are_in_main_stack(span->address)) {
        offset = part->heap ? store_heap_offset(span->address) : store_stack_offset(span->address);
        if (try_offset(span, offset, offset))
            return 0;
    }
    offset = store_fresh_offset();
    span->offset = offset;
    return (int)MIN(offset, 0);
}

/* The main stack grows from its lowest page, so one must stay below. Reading there makes it. */
static void keep_stack_growing(uint64_t address)
{
    uint64_t below = address - sizeof(uint32_t);

    if (pages_are_in_main_stack(below))
        system_call(SYS_futex, below, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, below, 0);
}

static struct interval bytes_of(const struct adopt_extent *extent)
{
    return (struct interval){extent->offset, extent->offset + extent->length};
}

/* The caller's bytes in a span. */
static struct adopt_extent extent_in(struct span span, int fd, uint64_t file_size)
{
    uint64_t start = MAX(span.address, plan.address);

    return (struct adopt_extent){
        .fd = fd,
        .file_size = file_size,
        .offset = span.offset + (start - span.address),
        .length = MIN(span.address + span.length, plan.end) - start,
    };
}

static void hold_file(struct hold *hold, const struct part *part)
{
    struct adopt_extent *extent = &hold->extents[hold->public.extent_count++];

    *extent = extent_in(part->span, part->fd, part->file_size);
    extent->is_program_file = true;
}

/* Holds a span of the store, as a new extent or as more of the last one. */
static int hold_span(struct hold *hold, struct span span)
{
    struct adopt_extent *next = &hold->extents[hold->public.extent_count];
    struct adopt_extent extent = extent_in(span, store.fd, STORE_SIZE);
    bool continues = next > hold->extents && !next[-1].is_program_file &&
                     bytes_of(&next[-1]).end == extent.offset;
    int result;

    extent.file_id = hold->store_id = store.id;
    if (continues) {
        extent.offset = next[-1].offset;
        extent.length += next[-1].length;
    }
    result = store_hold(bytes_of(&extent));
    if (result < 0)
        return result;
    if (continues)
        store_drop(bytes_of(--next));
    else
        hold->public.extent_count++;
    *next = extent;
    return 0;
}

static void release_extents(const struct hold *hold)
{
    uint64_t address = hold->address;

    for (size_t i = 0; i < hold->public.extent_count; address += hold->extents[i++].length) {
        struct interval bytes = bytes_of(&hold->extents[i]);

        if (hold->extents[i].is_program_file)
            continue;
        store_drop(bytes);
        pages_release(
            (struct interval){align_down(bytes.start, page_size), align_up(bytes.end, page_size)},
            align_down(address, page_size));
    }
}

static int carry_out_plan(struct hold *hold)
{
    int result = store_open();

    hold->public = (struct adopt_hold){.extents = hold->extents};
    hold->address = plan.address;
    hold->store_id = 0;
    for (size_t i = 0; i < plan.count && result == 0; i++) {
        struct part *part = &plan.parts[i];

        if (part->fd >= 0) {
            hold_file(hold, part);
            continue;
        }
        if (!part->in_store)
            result = choose_offset(i);
        if (result == 0)
            result = hold_span(hold, part->span);
        if (result == 0 && !part->in_store) {
            keep_stack_growing(part->span.address);
            result = pages_share(part->span, part->anonymous);
        }
    }
    if (result < 0)
        release_extents(hold);
    return result;
}

/* Returns 0, a negative errno, or how many extents to have room for in another attempt. */
static int try_adopt(struct request request, struct hold *hold, size_t capacity)
{
    bool needs_watcher;
    int result;

    pthread_mutex_lock(&store_lock);
    plan.request = request;
    plan.address = request.address;
    plan.end = request.address + request.length;
    result = check_range();
    needs_watcher =
        result == 0 && plan.to_move > 0 && watcher_is_untried() && !discard_can_lock(plan.to_move);
    if (result == 0)
        result = plan.count > capacity || needs_watcher ? (int)plan.count : carry_out_plan(hold);
    for (size_t i = 0; i < plan.count && result != 0; i++)
        if (plan.parts[i].fd >= 0)
            system_call(SYS_close, plan.parts[i].fd);
    pthread_mutex_unlock(&store_lock);

    if (needs_watcher)
        watcher_start();
    return result;
}

static int adopt(struct request request, struct adopt_hold **out)
{
    int saved_errno = errno, result = USUAL_EXTENTS;

    request.error->message[0] = '\0';
    if (request.length == 0 || !range_fits(request.address, request.length, UINT64_MAX - page_size))
        return kinds_refuse(request.error, -EINVAL, "the range is empty or wraps around");

    /* Allocators run hooks that deregister memory, so they are never called under the lock. */
    while (result > 0) {
        struct hold *hold = malloc(sizeof(*hold) + result * sizeof(hold->extents[0]));

        result = hold && fork_handlers_installed() ? try_adopt(request, hold, result) : -ENOMEM;
        if (result == 0)
            *out = &hold->public;
        else
            free(hold);
    }
    if (result < 0 && request.error->message[0] == '\0')
        result = kinds_explain(result, request.error);
    errno = saved_errno;
    return result;
}

int adopt_range(const void *address, size_t length, bool writable, struct adopt_hold **hold,
                struct adopt_error *error)
{
    return adopt(
        (struct request){(uintptr_t)address, length, writable, .takes_files = false, error}, hold);
}

int adopt_range_or_files(const void *address, size_t length, bool writable,
                         struct adopt_hold **hold, struct adopt_error *error)
{
    return adopt((struct request){(uintptr_t)address, length, writable, .takes_files = true, error},
                 hold);
}

void adopt_close_files(struct adopt_hold *public)
{
    struct hold *hold = container_of(public, struct hold, public);

    for (size_t i = 0; i < public->extent_count; i++) {
        struct adopt_extent *extent = &hold->extents[i];

        if (extent->is_program_file && extent->fd >= 0) {
            system_call(SYS_close, extent->fd);
            extent->fd = -1;
        }
    }
}

void adopt_release(struct adopt_hold *public)
{
    int saved_errno = errno;
    struct hold *hold;

    if (!public)
        return;
    hold = container_of(public, struct hold, public);

    adopt_close_files(public);
    pthread_mutex_lock(&store_lock);
    if (hold->store_id == store.id && store_is_open())
        release_extents(hold);
    pthread_mutex_unlock(&store_lock);
    free(hold);
    errno = saved_errno;
}
