#include "tests/library/fixture.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void expect_result(int result, int expected, const char *words, const char *file, int line)
{
    if (result == expected && strstr(verbsd_last_error(), words))
        return;
    print_error("got %d (%s); expected %d (%s)\n", result, verbsd_last_error(), expected, words);
    _fail(file, line);
}

void require_or_exit(bool condition, const char *text, int line)
{
    if (condition)
        return;
    fprintf(stderr, "line %d: not so: %s (last error: %s)\n", line, text, verbsd_last_error());
    _exit(1);
}

void client_open_with(struct client *client, const struct verbsd_options *options)
{
    const unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_MW_BIND;

    require(!verbsd_connect_with(NULL, options, &client->verbsd));
    require(!verbsd_open_device(client->verbsd, "soft0", &client->context));
    require(!verbsd_alloc_pd(client->verbsd, client->context, &client->pd));
    require(!verbsd_alloc_buffer(client->verbsd, BUFFER_SIZE, &client->buffer));
    require(!verbsd_reg_mr(client->verbsd, client->pd, client->buffer.addr, BUFFER_SIZE, access,
                           &client->mr));
}

void client_open(struct client *client)
{
    client_open_with(client, NULL);
}

void client_close(struct client *client)
{
    verbsd_disconnect(client->verbsd);
    require(!verbsd_free_buffer(NULL, client->buffer));
}

int client_setup(void **state)
{
    static struct client client;

    client_open(&client);
    *state = &client;
    return 0;
}

int client_teardown(void **state)
{
    client_close(*state);
    return 0;
}

int connect_to_itself(const struct client *client, verbsd_qp qp)
{
    struct verbsd_qp_address address;
    int error = verbsd_prepare_qp(client->verbsd, qp, &address);

    return error ? error : verbsd_connect_qp(client->verbsd, qp, &address);
}

int loop_open(const struct client *client, uint32_t depth, struct loop *loop)
{
    struct verbsd_qp_attr attr = {
        .type = IBV_QPT_RC,
        .pd = client->pd,
        .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = 1, .max_inline_data = 8},
    };
    int error = 0;

    if (!loop->cq.id)
        error = verbsd_create_cq(client->verbsd, client->context, depth, NULL, &loop->cq);
    attr.send_cq = attr.recv_cq = loop->cq;
    if (!error)
        error = verbsd_create_qp(client->verbsd, &attr, &loop->qp);
    return error ? error : connect_to_itself(client, loop->qp);
}

int post_write(const struct client *client, verbsd_qp qp, uint64_t value)
{
    struct ibv_sge sge = {.addr = (uintptr_t)&value, .length = sizeof(value)};
    struct verbsd_send_wr request = {.wr_id = value,
                                     .sg_list = &sge,
                                     .num_sge = 1,
                                     .opcode = IBV_WR_RDMA_WRITE,
                                     .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
                                     .remote_addr = (uintptr_t)client->buffer.addr,
                                     .rkey = client->mr.rkey};

    return verbsd_post_send(client->verbsd, qp, &request, NULL);
}

void round_trip(const struct client *client)
{
    require(verbsd_list_devices(client->verbsd, NULL, 0, 0) > 0);
}

int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;

    require(folder);
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

size_t resident_ring_bytes(void)
{
    FILE *maps = fopen("/proc/self/smaps", "re");
    bool is_ring = false;
    size_t total = 0;
    char line[512];

    require(maps);
    while (fgets(line, sizeof(line), maps)) {
        if (strstr(line, "/memfd:verbsd-rings")) {
            is_ring = true;
        } else if (is_ring && !strncmp(line, "Rss:", 4)) {
            total += strtoul(line + 4, NULL, 10) * 1024;
            is_ring = false;
        }
    }
    fclose(maps);
    return total;
}

void wait_until_stopped(pid_t process)
{
    char path[64], line[512] = "";

    snprintf(path, sizeof(path), "/proc/%d/stat", process);
    while (!strstr(line, ") T ")) {
        FILE *status = fopen(path, "re");

        require(status && fgets(line, sizeof(line), status));
        fclose(status);
        usleep(1000);
    }
}
