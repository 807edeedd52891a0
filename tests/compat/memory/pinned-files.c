/* A host device pins shared mappings of files in memory, and soft0 reaches them by address. */
#include "tests/compat/cases.h"

#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)

static void write_into_file(int file)
{
    char *pages, byte = 0;
    struct ibv_mr *mr;

    assert_int_equal(ftruncate(file, 3 * HUGE_PAGE), 0);
    pages = mmap(NULL, 2 * HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, HUGE_PAGE);
    assert_ptr_not_equal(pages, MAP_FAILED);
    mr = ibv_reg_mr(pair.pd, pages + 5000, HUGE_PAGE, WRITABLE);
    assert_non_null(mr);
    expect_write(mr, (uintptr_t)pages + 5000, pages + 5000);
    expect_write(mr, (uintptr_t)pages + HUGE_PAGE, pages + HUGE_PAGE);
    assert_int_equal(pread(file, &byte, 1, 2 * HUGE_PAGE), 1);
    assert_int_equal(byte, 1);
    assert_int_equal(ibv_dereg_mr(mr), 0);
    munmap(pages, 2 * HUGE_PAGE);
    close(file);
}

static void an_unsealed_memfd(void **state)
{
    write_into_file(memfd_create("pool", 0));
}

static void huge_pages(void **state)
{
    write_into_file(memfd_create("pool", MFD_HUGETLB));
}

int main(void)
{
    const struct CMUnitTest tests[] = {CASE(an_unsealed_memfd), CASE(huge_pages)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
