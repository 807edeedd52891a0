#include "client/compat/remap/pages.h"

#include "client/compat/remap/discard.h"
#include "client/compat/remap/pause.h"
#include "client/compat/remap/system.h"

#include <stdlib.h>

/* The most that exists twice at any moment, and about the most that one pause moves. */
#define PIECE_SIZE (UINT64_C(8) << 20)
/* Holes in the store are looked for at this grain. */
#define READ_SIZE (UINT64_C(64) << 10)
/* Memory this close together most likely has one origin: it is the size of a glibc arena. */
#define AREA_SIZE (UINT64_C(64) << 20)
/* Above vm.mmap_min_addr and below any program, so first in the list. */
#define LOW_ADDRESS UINT64_C(0x20000)

struct share_job {
    struct span span;
    bool skip_zeros, may_stay_unguarded;
};

struct release_job {
    struct interval pages;
    uint64_t from, to;  /* the addresses to look at */
    uint64_t restored;  /* bytes of `pages` */
    uint64_t allowance; /* bytes left to move in this pause */
};

UNINSTRUMENTED static bool is_zero(uint64_t address, uint64_t length)
{
    const uint64_t *words = (const uint64_t *)address;

    for (uint64_t i = 0; i < length / sizeof(*words); i += 4)
        if (words[i] | words[i + 1] | words[i + 2] | words[i + 3])
            return false;
    return true;
}

static ALWAYS_INLINE void copy_words(void *destination, const void *source, uint64_t length)
{
    /* Volatile, or the compiler would call memcpy(). */
    volatile uint64_t *to = destination;
    const volatile uint64_t *from = source;

    for (uint64_t i = length / sizeof(*to); i-- > 0;)
        to[i] = from[i];
}

UNINSTRUMENTED void pages_copy(void *destination, const void *source, uint64_t length)
{
    copy_words(destination, source, length);
}

int pages_map(struct span span)
{
    long result = system_call(SYS_mmap, span.address, span.length, span.protection,
                              MAP_SHARED | MAP_FIXED, store.fd, span.offset);

    if (result < 0)
        return (int)result;
    /* A child made without the fork handlers then crashes, rather than write to its parent. */
    system_call(SYS_madvise, span.address, span.length, MADV_DONTFORK);
    return 0;
}

static int share_piece(void *context)
{
    const struct share_job *job = context;
    const struct span span = job->span;
    int result;

    for (uint64_t start = 0, end; start < span.length; start = end + page_size) {
        end = job->skip_zeros ? start : span.length;
        while (end < span.length && !is_zero(span.address + end, page_size))
            end += page_size;
        result = system_transfer(SYS_pwrite64, store.fd, span.address + start, end - start,
                                 span.offset + start);
        if (result < 0)
            return result;
    }
    result = pages_map(span);
    if (result == 0 && !discard_guard(span.address, span.length) && !job->may_stay_unguarded)
        return -ENOLCK;
    return result;
}

/* At most `size` bytes of what is left of a span after `done`. */
static struct span piece_of(struct span span, uint64_t done, uint64_t size)
{
    span.address += done;
    span.offset += done;
    span.length = MIN(span.length - done, size);
    return span;
}

int pages_share(struct span span, bool anonymous)
{
    const char *waiver = getenv(DISCARD_WAIVER);

    for (uint64_t done = 0; done < span.length; done += PIECE_SIZE) {
        struct share_job job = {.span = piece_of(span, done, PIECE_SIZE),
                                .may_stay_unguarded = waiver && waiver[0] == '1'};
        uint64_t start = job.span.address, end = start + job.span.length;
        /* Untouched memory becomes the shared zero page. Linux before 5.14 says EINVAL. */
        long result = system_call(SYS_madvise, start, end - start, MADV_POPULATE_READ);

        if (result < 0 && result != -EINVAL)
            return (int)result;
        job.skip_zeros = result == 0;
        if (anonymous && result == 0)
            result = pause_run_on(start, end, share_piece, &job);
        else
            result = pause_run(share_piece, &job);
        if (result < 0)
            return (int)result;
    }
    return 0;
}

static ALWAYS_INLINE int read_sparse(int fd, uint64_t offset, uint64_t length, uint64_t destination)
{
    for (uint64_t done = 0; done < length; done += READ_SIZE) {
        long data = system_call(SYS_lseek, fd, offset + done, SEEK_DATA);
        int result;

        if (data < 0)
            return data == -ENXIO ? 0 : (int)data;
        done = data - offset;
        if (done >= length)
            break;
        result = system_transfer(SYS_pread64, fd, destination + done, MIN(length - done, READ_SIZE),
                                 offset + done);
        if (result < 0)
            return result;
    }
    return 0;
}

int pages_read(struct span span, uint64_t destination)
{
    return read_sparse(store.fd, span.offset, span.length, destination);
}

/*
 * Puts anonymous memory with the same contents over a span: from `copy`, or else from the file.
 * Made in place, unlike moved there, it can merge with its neighbours into one mapping again. Until
 * it is filled it is blank, whatever it held, so this uses nothing but its arguments.
 */
UNINSTRUMENTED static int replace(struct span span, int flags, int fd, const void *copy)
{
    long result = system_call(SYS_mmap, span.address, span.length, READ_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | flags, -1, 0);

    if (result >= 0 && copy)
        copy_words((void *)span.address, copy, span.length);
    else if (result >= 0)
        result = read_sparse(fd, span.offset, span.length, span.address);
    if (result >= 0 && span.protection != READ_WRITE)
        result = system_call(SYS_mprotect, span.address, span.length, span.protection);

    if (result < 0 && !copy) {
        system_call(SYS_mmap, span.address, span.length, span.protection, MAP_SHARED | MAP_FIXED,
                    fd, span.offset);
        system_call(SYS_madvise, span.address, span.length, MADV_DONTFORK);
    }
    return (int)MIN(result, 0);
}

int pages_detach(struct span span, void *scratch)
{
    if (!(span.protection & PROT_READ))
        system_call(SYS_mprotect, span.address, span.length, PROT_READ);
    pages_copy(scratch, (const void *)span.address, span.length);
    return replace(span, system_in_main_stack(span.address) ? MAP_GROWSDOWN : 0, -1, scratch);
}

static int has_merged(const struct mapping *mapping, void *context)
{
    const struct span *page = context;

    return mapping->end > page->address &&
           (mapping->start < page->address || mapping->end > page->address + page->length);
}

/*
 * Mappings merge only if they were made with the same flags, and the kernel does not tell what
 * those were. This tries the usual ones on the first page: none, an allocator's, a thread stack's.
 */
static int try_flags(struct span span)
{
    const int candidates[] = {0, MAP_NORESERVE, MAP_STACK};
    struct span page = piece_of(span, 0, page_size);

    for (size_t i = 0; i < ARRAY_SIZE(candidates); i++)
        if (replace(page, candidates[i], store.fd, NULL) == 0 &&
            maps_walk(page.address - page_size, page.address + page_size, has_merged, &page) == 1)
            return candidates[i];
    return 0;
}

static int flags_that_merge(struct span span)
{
    static uint64_t last_area;
    static int last_flags;

    if (system_in_main_stack(span.address))
        return MAP_GROWSDOWN;
    if (span.protection != READ_WRITE || system_in_heap(span.address))
        return 0;

    if (!maps_are_slow() || span.address / AREA_SIZE != last_area) {
        last_flags = try_flags(span);
        last_area = span.address / AREA_SIZE;
    }
    return last_flags;
}

static int restore(struct span span)
{
    int flags = flags_that_merge(span);

    for (uint64_t done = 0; done < span.length; done += PIECE_SIZE) {
        struct span piece = piece_of(span, done, PIECE_SIZE);
        int result = replace(piece, flags, store.fd, NULL);

        if (result < 0) {
            discard_guard(piece.address, piece.length);
            return result;
        }
        store_discard((struct interval){piece.offset, piece.offset + piece.length});
    }
    return 0;
}

/* Returns -EINPROGRESS when it has used up the job's allowance. */
static int restore_gaps(const struct mapping *mapping, void *context)
{
    struct release_job *job = context;
    struct interval rest = offsets_of(mapping), gap;

    if (!mapping->shared || !store_backs(mapping))
        return 0;

    /* The last gap may run on past the job's pages, if mremap() has grown the mapping. */
    for (rest.start = MAX(rest.start, job->pages.start); rest.start < rest.end;
         rest.start = gap.end) {
        int result;

        gap = store_next_gap(rest, COVERAGE_TOUCHED);
        if (gap.start == gap.end || gap.start > job->pages.end)
            break;
        if (job->allowance == 0)
            return -EINPROGRESS;
        /* The next pause finds the rest only if it starts among the job's pages. */
        if (gap.end - gap.start > job->allowance && gap.start + job->allowance < job->pages.end)
            gap.end = gap.start + job->allowance;

        result = restore(span_in(mapping, gap));
        if (result < 0)
            return result;
        job->restored += MIN(gap.end, job->pages.end) - gap.start;
        job->allowance -= MIN(job->allowance, gap.end - gap.start);
    }
    return 0;
}

int pages_restore_unheld(const struct mapping *mapping, void *unused)
{
    struct release_job job = {.pages = {0, STORE_SIZE}, .allowance = UINT64_MAX};

    return restore_gaps(mapping, &job);
}

/* Writes backwards from `end`, and returns the first digit. */
static char *prepend_hex(char *end, uint64_t value)
{
    do
        *--end = "0123456789abcdef"[value % 16];
    while (value /= 16);
    return end;
}

/* /proc/self/map_files has a link for each mapping of a file, named by its bounds. */
static bool is_store_link(uint64_t start, uint64_t end)
{
    static const char folder[] = "/proc/self/map_files/", wanted[] = "/memfd:" STORE_NAME " ";
    char buffer[64] = {0}, target[sizeof(wanted) - 1] = {0};
    char *path = prepend_hex(&buffer[sizeof(buffer) - 1], end);

    *--path = '-';
    path = prepend_hex(path, start);
    for (size_t i = sizeof(folder) - 1; i-- > 0;)
        *--path = folder[i];

    system_call(SYS_readlinkat, AT_FDCWD, path, target, sizeof(target));
    for (size_t i = 0; i < sizeof(target); i++)
        if (target[i] != wanted[i])
            return false;
    return true;
}

static int copy_mapping(const struct mapping *mapping, void *copy)
{
    *(struct mapping *)copy = *mapping;
    return 1;
}

/*
 * Where maps_are_slow(), tells without the list whether a mapping of the store has exactly these
 * bounds. mremap() of no bytes maps a shared page a second time, here where the list starts.
 */
static bool probe_stored(uint64_t start, uint64_t end, struct mapping *mapping)
{
    long low;
    bool found;

    if (!maps_are_slow() || !is_store_link(start, end))
        return false;
    low = system_call(SYS_mmap, LOW_ADDRESS, page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
                      0);
    if (low < 0)
        return false;

    /* Nobody could take a report of this mremap(). */
    discard_unwatch(start, end - start);
    found =
        system_call(SYS_mremap, start, 0, page_size, MREMAP_MAYMOVE | MREMAP_FIXED, low) == low &&
        maps_walk(low, low + page_size, copy_mapping, mapping) == 1 && store_backs(mapping);
    system_call(SYS_munmap, low, page_size);
    discard_watch(start, end - start);
    mapping->start = start;
    mapping->end = end;
    return found;
}

/* Looks only now, when no thread can be unmapping or moving the pages. */
static int restore_where_mapped(void *context)
{
    struct release_job *job = context;
    struct mapping mapping;

    job->allowance = PIECE_SIZE;
    if (probe_stored(job->from, job->to, &mapping))
        return restore_gaps(&mapping, job);
    return maps_walk(job->from, job->to, restore_gaps, job);
}

static int run_release(struct release_job *job)
{
    int result;

    do
        result = pause_run(restore_where_mapped, job);
    while (result == -EINPROGRESS);
    return result;
}

void pages_release(struct interval pages, uint64_t address)
{
    struct release_job job = {
        .pages = pages, .from = address, .to = address + (pages.end - pages.start)};
    struct interval gap;
    uint64_t unheld = 0;

    for (gap = pages; gap.start < pages.end; gap = (struct interval){gap.end, pages.end}) {
        gap = store_next_gap(gap, COVERAGE_TOUCHED);
        unheld += gap.end - gap.start;
    }
    if (unheld == 0 || run_release(&job) < 0 || job.restored == unheld)
        return;

    /* The program has unmapped or moved some of them, and may have grown what it moved. */
    job.from = 0;
    job.to = UINT64_MAX;
    job.pages.end = store_slot_end(pages.start);
    if (run_release(&job) < 0)
        return;
    for (gap.end = pages.start; gap.end < pages.end;) {
        gap = store_next_gap((struct interval){gap.end, job.pages.end}, COVERAGE_TOUCHED);
        store_discard(gap);
    }
}
