/* Which addresses verbsd_reg_mr() takes. */
#include "tests/library/fixture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define ACCESS IBV_ACCESS_LOCAL_WRITE

static void expect_region_reaches(const struct client *client, char *address, size_t length)
{
    char last = 0;
    verbsd_mr mr;

    expect_ok(verbsd_reg_mr(client->verbsd, client->pd, address, length, ACCESS, &mr));
    address[length - 1]++;
    expect_ok(verbsd_read_mr(client->verbsd, mr, length - 1, &last, 1));
    assert_int_equal(last, address[length - 1]);
}

static void a_shared_memfd_is_registered_where_the_program_mapped_it(void **state)
{
    const size_t page = getpagesize();
    struct client *client = *state;
    int fd = memfd_create("own", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    char *shared, *private;
    verbsd_buffer buffer;
    verbsd_mr mr;

    assert_return_code(ftruncate(fd, (off_t)(4 * page)), errno);
    assert_return_code(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), errno);
    shared = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)page);
    private = mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    expect_error(verbsd_reg_mr(client->verbsd, client->pd, shared, 8, ACCESS, &mr), EINVAL,
                 "no buffer");
    expect_ok(verbsd_share_buffer(client->verbsd, fd, &buffer));
    /* This splits the mapping in three. */
    assert_return_code(madvise(shared + page, page, MADV_DONTFORK), errno);
    expect_region_reaches(client, shared + 5, 2 * page);
    expect_error(verbsd_reg_mr(client->verbsd, client->pd, private, 8, ACCESS, &mr), EINVAL,
                 "no buffer");
    expect_error(verbsd_reg_mr(client->verbsd, client->pd, buffer.addr, 8, ACCESS, &mr), EINVAL,
                 "MAP_SHARED");

    assert_ptr_equal(mmap(shared + 2 * page, page, PROT_READ, MAP_SHARED | MAP_FIXED, fd, 0),
                     shared + 2 * page);
    expect_error(verbsd_reg_mr(client->verbsd, client->pd, shared, 3 * page, ACCESS, &mr), EINVAL,
                 "no buffer");
    assert_int_equal(verbsd_destroy(client->verbsd, buffer.id, 0, NULL), 2);
    expect_error(verbsd_reg_mr(client->verbsd, client->pd, shared, 8, ACCESS, &mr), EINVAL,
                 "no buffer");
    close(fd);
}

static void a_buffer_is_registered_again_after_reconnecting(void **state)
{
    int before = count_descriptors();
    struct client first, second, third;
    verbsd_buffer unused;

    client_open(&first);
    expect_ok(verbsd_alloc_buffer(first.verbsd, 1, &unused));
    memset(first.buffer.addr, 7, BUFFER_SIZE);
    verbsd_disconnect(first.verbsd);
    client_open(&second);
    expect_region_reaches(&second, first.buffer.addr, 100);
    client_close(&second);

    client_open(&third);
    expect_region_reaches(&third, first.buffer.addr, 100);
    expect_region_reaches(&third, first.buffer.addr, BUFFER_SIZE);
    assert_int_equal(((char *)first.buffer.addr)[99], 9);
    expect_ok(verbsd_free_buffer(third.verbsd, first.buffer));
    expect_ok(verbsd_free_buffer(third.verbsd, unused));
    /* The PD and the fixture's MR are all that is left. */
    assert_int_equal(verbsd_destroy(third.verbsd, third.pd.id, 0, NULL), 2);
    client_close(&third);
    assert_int_equal(count_descriptors(), before);
}

static void buffers_leave_most_descriptors_to_the_program(void **state)
{
    verbsd_buffer buffers[100];
    struct client first, second;
    struct rlimit usual;
    verbsd_mr mr;

    getrlimit(RLIMIT_NOFILE, &usual);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, usual.rlim_max});
    client_open(&first);
    for (size_t index = 0; index < ARRAY_SIZE(buffers); index++)
        expect_ok(verbsd_alloc_buffer(first.verbsd, 1, &buffers[index]));
    client_close(&first);
    client_open(&second);
    expect_region_reaches(&second, buffers[0].addr, 1);
    expect_error(verbsd_reg_mr(second.verbsd, second.pd, buffers[99].addr, 1, ACCESS, &mr), EINVAL,
                 "RLIMIT_NOFILE");
    for (size_t index = 0; index < ARRAY_SIZE(buffers); index++)
        expect_ok(verbsd_free_buffer(second.verbsd, buffers[index]));
    client_close(&second);
    setrlimit(RLIMIT_NOFILE, &usual);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(a_shared_memfd_is_registered_where_the_program_mapped_it),
        cmocka_unit_test(a_buffer_is_registered_again_after_reconnecting),
        cmocka_unit_test(buffers_leave_most_descriptors_to_the_program),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
