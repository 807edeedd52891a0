/*
 * Each shared page reaches the child in one of two ways. A page that a region fills is copied
 * (snapshot.h), which leaves the parent's traffic alone. Any other is lent (loan.h), which is exact
 * for the child but parts the parent from the daemon until the fork is over.
 */
#include "client/compat/adopt/fork.h"

#include "client/compat/adopt/adopt.h"
#include "client/compat/adopt/loan.h"
#include "client/compat/adopt/quiet.h"
#include "client/compat/adopt/snapshot.h"
#include "client/compat/adopt/system.h"
#include "client/compat/adopt/threads.h"
#include "client/compat/adopt/watcher.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* With no other thread to disturb, all pages are lent, unless the extra copies cost too much. */
#define LEND_ALL_LIMIT (UINT64_C(16) << 20)
/* How far around its stack pointer and thread block the forking thread may write. */
#define OWN_REACH (UINT64_C(64) << 10)
#define FORK_PATIENCE_NS (100 * NS_PER_MS)
#define RETRY_DELAY_NS (10 * NS_PER_MS)
#define RETRIES 1000

struct survey {
    uint64_t stack, thread_block;
    bool lend_all, skip_copies;
    bool needs_loan;
};

static bool installed;
static atomic_bool copies_unwanted;
static int child_error; /* why the child cannot have its memory */

/* While set, pages may be lent. A futex. */
static atomic_int lending;
/* Orders the jobs on lent pages. It nests in store_lock, which is held all through the fork. */
static pthread_mutex_t lending_lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_near(uint64_t address, uint64_t other)
{
    return address + OWN_REACH > other && address < other + OWN_REACH;
}

/* The child needs some pages before it could even take a signal, and its stack in any case. */
static bool must_lend(uint64_t address, const struct survey *survey)
{
    return is_near(address, survey->stack) || is_near(address, survey->thread_block) ||
           (survey->skip_copies && pages_are_in_main_stack(address));
}

static int add_to_snapshot(struct span span, struct survey *survey)
{
    struct span run = span;

    run.length = 0;
    for (uint64_t done = 0; done <= span.length; done += page_size) {
        uint64_t address = span.address + done;

        if (done < span.length) {
            if (!must_lend(address, survey)) {
                run.length += page_size;
                continue;
            }
            survey->needs_loan = true;
        }
        if (run.length > 0 && snapshot_add(run) < 0)
            return -ENOMEM;
        run.address = address + page_size;
        run.offset = span.offset + done + page_size;
        run.length = 0;
    }
    return 0;
}

static int survey_mapping(const struct mapping *mapping, void *context)
{
    struct survey *survey = context;
    struct interval rest = offsets_of(mapping), gap;
    int result = 0;

    if (!mapping->shared || !store_backs(mapping))
        return 0;
    for (; rest.start < rest.end && result == 0; rest.start = gap.end) {
        gap = survey->lend_all ? rest : store_next_gap(rest, COVERAGE_FILLED);
        survey->needs_loan |= gap.start < gap.end;
        result =
            add_to_snapshot(span_in(mapping, (struct interval){rest.start, gap.start}), survey);
    }
    return result;
}

/* Lends whatever the snapshot lacks, which includes pages that have moved since it was taken. */
static int lend_mapping(const struct mapping *mapping, void *unused)
{
    struct interval all = offsets_of(mapping);
    uint64_t next = all.start;

    if (!mapping->shared || !store_backs(mapping))
        return 0;
    for (const struct span *copied = snapshot_find(mapping->start);
         copied && copied->address < mapping->end;
         copied = snapshot_find(copied->address + copied->length)) {
        if (copied->offset - copied->address != mapping->offset - mapping->start)
            continue;
        if (next < copied->offset) {
            int result = loan_add(span_in(mapping, (struct interval){next, copied->offset}));

            if (result < 0)
                return result;
        }
        next = copied->offset + copied->length;
    }
    return next < all.end ? loan_add(span_in(mapping, (struct interval){next, all.end})) : 0;
}

static int restore_unheld(const struct mapping *mapping, void *unused)
{
    return pages_restore_unheld(mapping);
}

static int lend(void *unused)
{
    /* What mremap() has added to a region may be large, and need not be shared at all. */
    int result = maps_walk(0, UINT64_MAX, restore_unheld, NULL);

    return result < 0 ? result : maps_walk(0, UINT64_MAX, lend_mapping, NULL);
}

static int prepare_memory(void)
{
    bool skip_copies = copies_unwanted || getenv("RDMAV_FORK_SAFE") || getenv("IBV_FORK_SAFE");
    struct survey survey = {
        .stack = (uintptr_t)__builtin_frame_address(0),
        .thread_block = (uintptr_t)pthread_self(),
        .skip_copies = skip_copies,
        .lend_all = !skip_copies && store.held_bytes <= LEND_ALL_LIMIT && threads_caller_is_alone(),
    };
    int result = maps_walk(0, UINT64_MAX, survey_mapping, &survey);

    if (result == 0 && (survey.needs_loan || snapshot_find(0)) && !store_is_open())
        return -EBADF;
    if (result == 0 && !skip_copies)
        result = snapshot_take();
    if (result < 0 || !survey.needs_loan)
        return result;

    pthread_mutex_lock(&lending_lock);
    atomic_store(&lending, 1);
    result = quiet_run(lend, NULL);
    pthread_mutex_unlock(&lending_lock);
    return result;
}

/* Going on without this would have the program and the daemon use different bytes. */
static void run_or_abort(quiet_job *job)
{
    for (unsigned attempt = 0; loan_is_open() && quiet_run(job, NULL) < 0; attempt++) {
        if (attempt == RETRIES) {
            system_complain(
                "verbsd: cannot share registered memory again after fork: out of memory, "
                "descriptors or processes\n");
            abort();
        }
        system_sleep(RETRY_DELAY_NS);
    }
}

static void before_fork(void)
{
    int saved_errno = errno;

    pthread_mutex_lock(&store_lock);
    child_error = store.id != 0 ? prepare_memory() : 0;
    errno = saved_errno;
}

static void in_parent(void)
{
    int saved_errno = errno;

    if (atomic_load(&lending)) {
        pthread_mutex_lock(&lending_lock);
        run_or_abort(loan_end);
        loan_finish();
        atomic_store(&lending, 0);
        pthread_mutex_unlock(&lending_lock);
        system_call(SYS_futex, &lending, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    snapshot_finish();
    pthread_mutex_unlock(&store_lock);
    errno = saved_errno;
}

static void in_child(void)
{
    int saved_errno = errno;

    quiet_forget();
    watcher_forget();
    if (child_error < 0 || snapshot_install() < 0 ||
        (loan_is_open() && quiet_run(loan_keep, NULL) < 0)) {
        system_complain("verbsd: cannot copy registered memory for a forked child, which exits; "
                        "use posix_spawn\n");
        _exit(127);
    }
    snapshot_finish();
    loan_finish();
    store_forget();
    atomic_store(&lending, 0);
    /* A thread that the child does not have may have held it. */
    pthread_mutex_init(&lending_lock, NULL);
    pthread_mutex_unlock(&store_lock);
    errno = saved_errno;
}

void adopt_skip_fork_copies(void)
{
    copies_unwanted = true;
}

void fork_install_handlers(void)
{
    installed = pthread_atfork(before_fork, in_parent, in_child) == 0;
}

bool fork_handlers_installed(void)
{
    return installed;
}

/*
 * Pages are lent and given back while this thread is paused. So if it finds the flag clear, the
 * store has all that it wrote before, and it sees all that the store had.
 */
void adopt_synchronize(void)
{
    const struct timespec patience = {.tv_nsec = FORK_PATIENCE_NS};
    int saved_errno;

    if (!atomic_load_explicit(&lending, memory_order_acquire))
        return;

    /* The fork may be waiting for a lock that this thread holds, so waiting alone could hang. */
    system_call(SYS_futex, &lending, FUTEX_WAIT_PRIVATE, 1, &patience);
    saved_errno = errno;
    pthread_mutex_lock(&lending_lock);
    if (atomic_load(&lending))
        run_or_abort(loan_reconcile);
    pthread_mutex_unlock(&lending_lock);
    errno = saved_errno;
}
