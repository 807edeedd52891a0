#include "tests/bench/measures.h"
#include "tests/bench/samples.h"

#include <err.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define ECHO_SIZE 24    /* about that of a request */
#define STREAM_BATCH 32 /* far more than the sockets hold */
#define STOP UINT64_MAX

void pin_to(uint64_t cpu)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof(set), &set) < 0)
        err(1, "sched_setaffinity");
}

static bool is_child(void)
{
    pid_t child = fork();

    if (child < 0)
        err(1, "fork");
    return child == 0;
}

static _Noreturn void serve_echoes(int fd)
{
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create1(0);
    char bytes[ECHO_SIZE];

    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event);
    while (epoll_wait(poller, &event, 1, -1) == 1 && read(fd, bytes, sizeof(bytes)) > 0 &&
           write(fd, bytes, sizeof(bytes)) > 0)
        continue;
    _exit(0);
}

void measure_socket_echo(uint64_t client_cpu, uint64_t server_cpu)
{
    char bytes[ECHO_SIZE] = "";
    struct samples samples;
    uint64_t since;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) < 0)
        err(1, "socketpair");
    if (is_child()) {
        close(ends[0]);
        pin_to(server_cpu);
        serve_echoes(ends[1]);
    }
    pin_to(client_cpu);
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    do {
        if (write(ends[0], bytes, sizeof(bytes)) < 0 || read(ends[0], bytes, sizeof(bytes)) <= 0)
            err(1, "echo");
    } while (samples_add(&samples, &since, 1));
    close(ends[0]);
    wait(NULL);
    samples_report(&samples);
}

static void *map_shared(size_t size)
{
    void *memory =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

    if (memory == MAP_FAILED)
        err(1, "mmap");
    return memory;
}

void measure_shared_echo(uint64_t client_cpu, uint64_t server_cpu)
{
    _Atomic uint64_t *ping = map_shared(4096), *pong = ping + 256;
    uint64_t since, turn = 0;
    struct samples samples;

    if (is_child()) {
        pin_to(server_cpu);
        while (turn != STOP) {
            uint64_t seen = atomic_load_explicit(ping, memory_order_acquire);

            if (seen != turn)
                atomic_store_explicit(pong, turn = seen, memory_order_release);
        }
        _exit(0);
    }
    pin_to(client_cpu);
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    do {
        atomic_store_explicit(ping, ++turn, memory_order_release);
        while (atomic_load_explicit(pong, memory_order_acquire) != turn)
            continue;
    } while (samples_add(&samples, &since, 1));
    atomic_store(ping, STOP);
    wait(NULL);
    samples_report(&samples);
}

void measure_tcp_stream(uint64_t size, uint64_t unused)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
    char *memory = memset(map_shared(2 * size), 1, 2 * size);
    struct samples samples;
    uint64_t since;

    if (bind(listener, &address, sizeof(address)) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, &address, &(socklen_t){sizeof(address)}) < 0 ||
        connect(sender, &address, sizeof(address)) < 0)
        err(1, "TCP on loopback");
    if (is_child()) {
        int receiver = accept(listener, NULL, NULL);

        close(sender);
        while (recv(receiver, memory + size, size, MSG_WAITALL) > 0)
            continue;
        _exit(0);
    }
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    do {
        for (int i = 0; i < STREAM_BATCH; i++)
            if (write(sender, memory, size) != (ssize_t)size)
                err(1, "write");
    } while (samples_add(&samples, &since, STREAM_BATCH));
    close(sender);
    wait(NULL);
    samples_report(&samples);
}

void measure_memcpy(uint64_t size, uint64_t unused)
{
    char *memory = map_shared(2 * size);
    struct samples samples;
    uint64_t since;

    memset(memory, 1, 2 * size);
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    do
        memcpy(memory + size, memory, size);
    while (samples_add(&samples, &since, 1));
    samples_report(&samples);
}
