#include "client/compat/adopt/loan.h"

#include "client/compat/adopt/array.h"
#include "client/compat/adopt/discard.h"

struct loan {
    struct span span;
    uint64_t original; /* where in `originals` */
};

static struct array loans;     /* of struct loan, by address */
static struct array originals; /* what each page held when it last agreed with the store */

typedef int loan_action(struct span span, void *original);

struct walk {
    loan_action *action;
    size_t next; /* the loan that the next mapping most likely starts with */
};

bool loan_is_open(void)
{
    return loans.size > 0;
}

void loan_finish(void)
{
    array_clear(&loans);
    array_clear(&originals);
}

int loan_add(struct span span)
{
    uint64_t position = originals.size;
    void *original = array_extend(&originals, span.length);
    struct loan *loan = original ? array_extend(&loans, sizeof(*loan)) : NULL;
    long result;

    if (!loan)
        return -ENOMEM;
    *loan = (struct loan){span, position};

    result = system_call(SYS_mmap, span.address, span.length, span.protection | READ_WRITE,
                         MAP_PRIVATE | MAP_FIXED, store.fd, span.offset);
    if (result < 0) {
        loans.size -= sizeof(*loan);
        return (int)result;
    }
    /*
     * Writing cuts the pages loose from the store. Reading backwards never catches the flag that
     * ends an arriving message without the bytes before it.
     */
    pages_copy(original, (void *)span.address, span.length);
    pages_copy((void *)span.address, original, span.length);
    system_call(SYS_mprotect, span.address, span.length, span.protection);
    discard_guard(span.address, span.length);
    return 0;
}

/* Writes no byte of `shared` that the program has not changed: the daemon may be writing it. */
UNINSTRUMENTED static void write_changes(volatile uint8_t *shared, const uint8_t *private,
                                         const uint8_t *original, uint64_t length)
{
    for (uint64_t word = 0; word < length; word += sizeof(uint64_t)) {
        if (*(const uint64_t *)&private[word] == *(const uint64_t *)&original[word])
            continue;
        for (uint64_t i = word; i < word + sizeof(uint64_t); i++)
            if (private[i] != original[i])
                shared[i] = private[i];
    }
}

static int reconcile(struct span span, void *original)
{
    long shared =
        system_call(SYS_mmap, 0, span.length, READ_WRITE, MAP_SHARED, store.fd, span.offset);
    long result;

    if (shared < 0)
        return (int)shared;
    result = system_call(SYS_mprotect, span.address, span.length, span.protection | READ_WRITE);
    if (result == 0) {
        write_changes((uint8_t *)shared, (uint8_t *)span.address, original, span.length);
        pages_copy(original, (void *)shared, span.length);
        pages_copy((void *)span.address, original, span.length);
        result = system_call(SYS_mprotect, span.address, span.length, span.protection);
    }
    system_call(SYS_munmap, shared, span.length);
    return (int)result;
}

static int give_back(struct span span, void *original)
{
    int result = reconcile(span, original);

    if (result == 0)
        result = pages_map(span);
    if (result == 0)
        discard_guard(span.address, span.length);
    return result;
}

static int act_on_mapping(const struct mapping *mapping, void *context)
{
    struct walk *walk = context;
    const struct loan *all = loans.data;
    size_t count = loans.size / sizeof(*all), first = walk->next;
    struct interval mapped = offsets_of(mapping);
    uint64_t left = mapped.end - mapped.start;

    if (mapping->shared || !store_backs(mapping))
        return 0;

    for (size_t i = 0; i < count && left > 0; i++) {
        const struct loan *loan = &all[(first + i) % count];
        struct interval pages = {MAX(mapped.start, loan->span.offset),
                                 MIN(mapped.end, loan->span.offset + loan->span.length)};
        int result;

        if (pages.start >= pages.end)
            continue;
        result = walk->action(span_in(mapping, pages), (char *)originals.data + loan->original +
                                                           (pages.start - loan->span.offset));
        if (result < 0)
            return result;
        left -= pages.end - pages.start;
        walk->next = (first + i) % count;
    }
    return 0;
}

static int for_each_lent_span(loan_action *action)
{
    struct walk walk = {.action = action};

    return maps_walk(0, UINT64_MAX, act_on_mapping, &walk);
}

int loan_reconcile(void *unused)
{
    return for_each_lent_span(reconcile);
}

int loan_end(void *unused)
{
    return for_each_lent_span(give_back);
}

int loan_keep(void *unused)
{
    return for_each_lent_span(pages_detach);
}
