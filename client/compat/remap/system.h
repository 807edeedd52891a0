/*
 * System calls without the C library. Its wrappers may be hooked (UCX, libfabric, sanitizers), and
 * they write errno, which may lie on the very page that is being replaced.
 */
#pragma once

#include "util/macros.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 8, "offsets in the sparse file are passed as longs");

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ALWAYS_INLINE inline __attribute__((always_inline))

/*
 * For code that runs while a page has the wrong contents, or that reads bytes between the program's
 * objects. It must not depend on thread-local or global data, as instrumentation does.
 */
#define UNINSTRUMENTED                                                                             \
    __attribute__((noinline, no_stack_protector, no_sanitize("address", "thread", "undefined")))

/* Returns the kernel's result: a negative errno on failure. */
static ALWAYS_INLINE long system_call6(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d;
    register long r8 __asm__("r8") = e;
    register long r9 __asm__("r9") = f;

    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    long result = syscall(number, a, b, c, d, e, f);

    return result == -1 ? -errno : result;
#endif
}

#define SYSTEM_CALL_PADDED(number, a, b, c, d, e, f, ...)                                          \
    system_call6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define system_call(...) SYSTEM_CALL_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

/* clone() under the name that sanitizers do not take for a fork. */
extern int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);

/* Set once, when the library is loaded. */
extern uint64_t page_size;

bool system_in_main_stack(uint64_t address);
bool system_in_heap(uint64_t address);
/* Whether a descriptor of ours is still that file: the program may close it, and reuse the number.
 */
bool system_is_file(int fd, uint64_t device, uint64_t inode);
/* Returns the descriptor, or a negative errno. */
int system_open_userfaultfd(int flags, uint64_t features);

/* Whether these can be tried: a seccomp filter may kill the process, rather than fail the call. */
bool seccomp_tolerates_ptrace(void);
bool seccomp_tolerates_userfaultfd(void);

/* Returns the address of new zeroed memory, or a negative errno. */
static inline long system_allocate(uint64_t size)
{
    return system_call(SYS_mmap, 0, size, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                       -1, 0);
}

/* In the place of a closed standard stream, a descriptor would get what the program prints. */
static inline long system_avoid_standard_streams(long fd)
{
    long moved;

    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    moved = system_call(SYS_fcntl, fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    system_call(SYS_close, fd);
    return moved;
}

/* SYS_pread64 or SYS_pwrite64 of all the bytes. Returns 0 or a negative errno. */
static ALWAYS_INLINE int system_transfer(long number, int fd, uint64_t address, uint64_t length,
                                         uint64_t offset)
{
    while (length > 0) {
        long done = system_call(number, fd, address, length, offset);

        if (done <= 0)
            return done < 0 ? (int)done : -EIO;
        address += done;
        offset += done;
        length -= done;
    }
    return 0;
}

/* Blocks every signal, the C library's own too, and returns the mask to restore. */
static inline uint64_t system_block_signals(void)
{
    uint64_t all = UINT64_MAX, previous = 0;

    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &previous, sizeof(all));
    return previous;
}

static inline void system_restore_signals(uint64_t mask)
{
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof(mask));
}

static inline void system_complain(const char *message)
{
    system_call(SYS_write, STDERR_FILENO, message, __builtin_strlen(message));
}

static inline void system_sleep(uint64_t nanoseconds)
{
    struct timespec duration = {.tv_sec = nanoseconds / NS_PER_S,
                                .tv_nsec = nanoseconds % NS_PER_S};

    system_call(SYS_nanosleep, &duration, NULL);
}

/*
 * A growing array that does without malloc(), whose lock a paused or forking thread may hold.
 * Zeroed, it is empty. Sizes are in bytes.
 */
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
