/*
 * Each shared page reaches the child in one of two ways. A page that a region fills is copied to a
 * snapshot. The parent keeps the page itself, so its traffic goes on undisturbed; the child starts
 * without it, and moves the copy into its place.
 *
 * Any other is private for the length of the fork, so that the kernel copies it. Stacks, allocator
 * state and whatever else lies beside a region need that: the child writes to them before any fork
 * handler runs, and must find them as they were at the instant of the fork. Such a page is a
 * private mapping of its place in the store, which is how it is found again even if the program
 * moves it. Afterwards the bytes that the parent changed are written back, beside those that the
 * daemon changed meanwhile.
 */
#include "client/compat/remap/fork.h"

#include "client/compat/remap/discard.h"
#include "client/compat/remap/pages.h"
#include "client/compat/remap/pause.h"
#include "client/compat/remap/system.h"
#include "client/compat/remap/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* With no other thread to disturb, all pages go private, unless the extra copies cost too much. */
#define ALL_PRIVATE_LIMIT (UINT64_C(16) << 20)
/* How far around its stack pointer and thread block the forking thread may write. */
#define OWN_REACH (UINT64_C(64) << 10)
#define FORK_PATIENCE_NS (100 * NS_PER_MS)
#define RETRY_DELAY_NS (10 * NS_PER_MS)
#define MAX_SHARE_RETRIES 1000

struct survey {
    uint64_t stack, thread_block;
    bool all_private, skip_copies;
    bool any_private;
};

struct private_span {
    struct span span;
    uint64_t original; /* where in `originals` */
};

static struct array private_spans; /* of struct private_span, by address */
static struct array originals;     /* what each page held when it last agreed with the store */

typedef int span_action(struct span span, void *original);

struct walk {
    span_action *action;
    size_t next; /* the span that the next mapping most likely starts with */
};

/* The snapshot. */
static struct array spans;  /* of struct span */
static struct array copies; /* their contents, end to end */
static bool pending;        /* taken, and not installed */
static int install_error;

static pid_t parent;
static struct sigaction program_action;
static sigset_t program_mask;
static bool catching;

static bool installed;
static atomic_bool copies_unwanted;
static int child_error; /* why the child cannot have its memory */

/* While set, pages may be private. A futex. */
static atomic_int diverged;
/* Orders the jobs on those pages. It nests in store_lock, which is held all through the fork. */
static pthread_mutex_t private_lock = PTHREAD_MUTEX_INITIALIZER;

static size_t span_count(void)
{
    return spans.size / sizeof(struct span);
}

/* Spans come in address order. Unless the snapshot is then taken, the child lacks them. */
static int snapshot_add(struct span span)
{
    struct span *entry = array_extend(&spans, sizeof(span));

    if (!entry)
        return -ENOMEM;
    *entry = span;
    return 0;
}

/* The first span in the snapshot that ends after `address`, or NULL. */
static const struct span *snapshot_find(uint64_t address)
{
    const struct span *span = spans.data;
    size_t low = 0, high = span_count();

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (span[middle].address + span[middle].length > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low < span_count() ? &span[low] : NULL;
}

/* Leaves alone whatever another thread of the parent has mapped there since the snapshot. */
static int install(uint64_t copy, uint64_t address, uint64_t length, int protection)
{
    long result = system_call(SYS_mmap, address, length, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);

    if (result >= 0)
        result =
            system_call(SYS_mremap, copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, address);
    if (result >= 0)
        result = system_call(SYS_mprotect, address, length, protection);
    return (int)result;
}

/* In the child. Returns 0 or a negative errno. */
static int snapshot_install(void)
{
    const struct span *span = spans.data;
    uint64_t copy = (uintptr_t)copies.data;

    if (!pending)
        return install_error;
    pending = false;
    /* The copies leave their mapping one by one, and others may take the addresses. */
    copies = (struct array){0};

    for (size_t i = 0; i < span_count(); copy += span[i++].length) {
        uint64_t step = span[i].length;

        for (uint64_t done = 0; done < span[i].length;) {
            int result = install(copy + done, span[i].address + done, step, span[i].protection);

            if (result == -EEXIST && step > page_size) {
                step = page_size;
                continue;
            }
            if (result == -EEXIST)
                system_call(SYS_munmap, copy + done, step);
            else if (result < 0)
                install_error = result;
            done += step;
        }
    }
    return install_error;
}

/* The C library, and fork handlers installed before ours, may touch the pages first. */
static void on_fault(int signal, siginfo_t *information, void *context)
{
    if (pending && system_call(SYS_getpid) != parent) {
        snapshot_install();
    } else if (program_action.sa_handler == SIG_DFL || program_action.sa_handler == SIG_IGN ||
               (program_action.sa_flags & SA_RESETHAND)) {
        /* A fault repeats by itself, and a signal that someone sent does not. */
        sigaction(SIGSEGV, &program_action, NULL);
        if (information->si_code <= 0)
            raise(SIGSEGV);
    } else if (program_action.sa_flags & SA_SIGINFO) {
        program_action.sa_sigaction(signal, information, context);
    } else {
        program_action.sa_handler(signal);
    }
}

static void catch_faults(void)
{
    struct sigaction action;
    sigset_t fault;

    parent = system_call(SYS_getpid);
    sigaction(SIGSEGV, NULL, &program_action);
    action = program_action;
    action.sa_sigaction = on_fault;
    action.sa_flags = (action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND;
    sigaction(SIGSEGV, &action, NULL);

    sigemptyset(&fault);
    sigaddset(&fault, SIGSEGV);
    pthread_sigmask(SIG_UNBLOCK, &fault, &program_mask);
    catching = true;
}

static void stop_catching_faults(void)
{
    struct sigaction current;

    sigaction(SIGSEGV, NULL, &current);
    if (current.sa_sigaction == on_fault)
        sigaction(SIGSEGV, &program_action, NULL);
    if (sigismember(&program_mask, SIGSEGV)) {
        sigemptyset(&program_mask);
        sigaddset(&program_mask, SIGSEGV);
        pthread_sigmask(SIG_BLOCK, &program_mask, NULL);
    }
    catching = false;
}

static int snapshot_take(void)
{
    const struct span *span = spans.data;
    uint64_t total = 0, copy;

    for (size_t i = 0; i < span_count(); i++)
        total += span[i].length;
    if (total == 0)
        return 0;
    copy = (uintptr_t)array_extend(&copies, total);
    if (!copy)
        return -ENOMEM;

    for (size_t i = 0; i < span_count(); copy += span[i++].length) {
        int result = pages_read(span[i], copy);

        if (result < 0)
            return result;
    }
    pending = true;
    catch_faults();
    return 0;
}

static void snapshot_finish(void)
{
    if (catching)
        stop_catching_faults();
    pending = false;
    array_clear(&spans);
    array_clear(&copies);
}

static int make_private(struct span span)
{
    uint64_t position = originals.size;
    void *original = array_extend(&originals, span.length);
    struct private_span *entry = original ? array_extend(&private_spans, sizeof(*entry)) : NULL;
    long result;

    if (!entry)
        return -ENOMEM;
    *entry = (struct private_span){span, position};

    result = system_call(SYS_mmap, span.address, span.length, span.protection | READ_WRITE,
                         MAP_PRIVATE | MAP_FIXED, store.fd, span.offset);
    if (result < 0) {
        private_spans.size -= sizeof(*entry);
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

/* Makes a private span and the store agree. */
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

static int share_again(struct span span, void *original)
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
    const struct private_span *all = private_spans.data;
    size_t count = private_spans.size / sizeof(*all), first = walk->next;
    struct interval mapped = offsets_of(mapping);
    uint64_t left = mapped.end - mapped.start;

    if (mapping->shared || !store_backs(mapping))
        return 0;

    for (size_t i = 0; i < count && left > 0; i++) {
        const struct private_span *entry = &all[(first + i) % count];
        struct interval pages = {MAX(mapped.start, entry->span.offset),
                                 MIN(mapped.end, entry->span.offset + entry->span.length)};
        int result;

        if (pages.start >= pages.end)
            continue;
        result = walk->action(span_in(mapping, pages), (char *)originals.data + entry->original +
                                                           (pages.start - entry->span.offset));
        if (result < 0)
            return result;
        left -= pages.end - pages.start;
        walk->next = (first + i) % count;
    }
    return 0;
}

/* A job for pause_run(). */
static int for_each_private_span(void *action)
{
    struct walk walk = {.action = action};

    return maps_walk(0, UINT64_MAX, act_on_mapping, &walk);
}

static bool is_near(uint64_t address, uint64_t other)
{
    return address + OWN_REACH > other && address < other + OWN_REACH;
}

/* The child needs some pages before it could even take a signal, and its stack in any case. */
static bool must_be_private(uint64_t address, const struct survey *survey)
{
    return is_near(address, survey->stack) || is_near(address, survey->thread_block) ||
           (survey->skip_copies && system_in_main_stack(address));
}

static int add_to_snapshot(struct span span, struct survey *survey)
{
    struct span run = span;

    run.length = 0;
    for (uint64_t done = 0; done <= span.length; done += page_size) {
        uint64_t address = span.address + done;

        if (done < span.length) {
            if (!must_be_private(address, survey)) {
                run.length += page_size;
                continue;
            }
            survey->any_private = true;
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
        gap = survey->all_private ? rest : store_next_gap(rest, COVERAGE_FILLED);
        survey->any_private |= gap.start < gap.end;
        result =
            add_to_snapshot(span_in(mapping, (struct interval){rest.start, gap.start}), survey);
    }
    return result;
}

/* Takes whatever the snapshot lacks, which includes pages that have moved since it was taken. */
static int make_mapping_private(const struct mapping *mapping, void *unused)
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
            int result = make_private(span_in(mapping, (struct interval){next, copied->offset}));

            if (result < 0)
                return result;
        }
        next = copied->offset + copied->length;
    }
    return next < all.end ? make_private(span_in(mapping, (struct interval){next, all.end})) : 0;
}

static int make_rest_private(void *unused)
{
    /* What mremap() has added to a region may be large, and need not be shared at all. */
    int result = maps_walk(0, UINT64_MAX, pages_restore_unheld, NULL);

    return result < 0 ? result : maps_walk(0, UINT64_MAX, make_mapping_private, NULL);
}

static int prepare_memory(void)
{
    bool skip_copies = copies_unwanted || getenv("RDMAV_FORK_SAFE") || getenv("IBV_FORK_SAFE");
    struct survey survey = {
        .stack = (uintptr_t)__builtin_frame_address(0),
        .thread_block = (uintptr_t)pthread_self(),
        .skip_copies = skip_copies,
        .all_private =
            !skip_copies && store.held_bytes <= ALL_PRIVATE_LIMIT && threads_caller_is_alone(),
    };
    int result = maps_walk(0, UINT64_MAX, survey_mapping, &survey);

    if (result == 0 && (survey.any_private || snapshot_find(0)) && !store_is_open())
        return -EBADF;
    if (result == 0 && !skip_copies)
        result = snapshot_take();
    if (result < 0 || !survey.any_private)
        return result;

    pthread_mutex_lock(&private_lock);
    atomic_store(&diverged, 1);
    result = pause_run(make_rest_private, NULL);
    pthread_mutex_unlock(&private_lock);
    return result;
}

/* Going on without this would have the program and the daemon use different bytes. */
static void run_or_abort(span_action *action)
{
    for (unsigned attempt = 0;
         private_spans.size > 0 && pause_run(for_each_private_span, action) < 0; attempt++) {
        if (attempt == MAX_SHARE_RETRIES) {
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

    if (atomic_load(&diverged)) {
        pthread_mutex_lock(&private_lock);
        run_or_abort(share_again);
        array_clear(&private_spans);
        array_clear(&originals);
        atomic_store(&diverged, 0);
        pthread_mutex_unlock(&private_lock);
        system_call(SYS_futex, &diverged, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    snapshot_finish();
    pthread_mutex_unlock(&store_lock);
    errno = saved_errno;
}

static void in_child(void)
{
    int saved_errno = errno;

    pause_forget();
    discard_forget_watcher();
    if (child_error < 0 || snapshot_install() < 0 ||
        (private_spans.size > 0 && pause_run(for_each_private_span, pages_detach) < 0)) {
        system_complain("verbsd: cannot copy registered memory for a forked child, which exits; "
                        "use posix_spawn\n");
        _exit(127);
    }
    snapshot_finish();
    array_clear(&private_spans);
    array_clear(&originals);
    store_forget();
    atomic_store(&diverged, 0);
    /* A thread that the child does not have may have held it. */
    pthread_mutex_init(&private_lock, NULL);
    pthread_mutex_unlock(&store_lock);
    errno = saved_errno;
}

void fork_skip_copies(void)
{
    copies_unwanted = true;
}

/* Before the constructors of the containing library, so that its fork handlers nest around ours. */
__attribute__((constructor(102))) static void install_handlers(void)
{
    installed = pthread_atfork(before_fork, in_parent, in_child) == 0;
}

bool fork_handlers_installed(void)
{
    return installed;
}

/*
 * Pages go private and are shared again while this thread is paused. So if it finds the flag clear,
 * the store has all that it wrote before, and it sees all that the store had.
 */
void fork_synchronize(void)
{
    const struct timespec patience = {.tv_nsec = FORK_PATIENCE_NS};
    int saved_errno;

    if (!atomic_load_explicit(&diverged, memory_order_acquire))
        return;

    /* The fork may be waiting for a lock that this thread holds, so waiting alone could hang. */
    system_call(SYS_futex, &diverged, FUTEX_WAIT_PRIVATE, 1, &patience);
    saved_errno = errno;
    pthread_mutex_lock(&private_lock);
    if (atomic_load(&diverged))
        run_or_abort(reconcile);
    pthread_mutex_unlock(&private_lock);
    errno = saved_errno;
}
