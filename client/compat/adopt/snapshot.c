#include "client/compat/adopt/snapshot.h"

#include "client/compat/adopt/array.h"

static struct array spans;  /* of struct span */
static struct array copies; /* their contents, end to end */
static bool pending;        /* taken, and not installed */
static int install_error;

static pid_t parent;
static struct sigaction program_action;
static sigset_t program_mask;
static bool catching;

static size_t span_count(void)
{
    return spans.size / sizeof(struct span);
}

int snapshot_add(struct span span)
{
    struct span *entry = array_extend(&spans, sizeof(span));

    if (!entry)
        return -ENOMEM;
    *entry = span;
    return 0;
}

const struct span *snapshot_find(uint64_t address)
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

int snapshot_install(void)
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

int snapshot_take(void)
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

void snapshot_finish(void)
{
    if (catching)
        stop_catching_faults();
    pending = false;
    array_clear(&spans);
    array_clear(&copies);
}
