/* Runs the cases, each named FILE.CASE, against the daemon at $VERBSD_SOCKET. */
#include "tests/conformance/suite.h"

enum {
    MAX_CASES = 256
};

static struct CMUnitTest tests[MAX_CASES];
static char names[MAX_CASES][128];
static size_t test_count;

static void run_case(void **state)
{
    const struct test_case *test_case = *state;

    open_peers();
    test_case->run();
    check_all_memory();
}

static int end_case(void **state)
{
    close_peers();
    return 0;
}

void add_case(const struct test_case *test_case)
{
    const char *file = basename(test_case->file);

    if (test_count == MAX_CASES)
        abort();
    snprintf(names[test_count], sizeof(names[0]), "%.*s.%s", (int)strcspn(file, "."), file,
             test_case->name);
    tests[test_count] = (struct CMUnitTest){
        .name = names[test_count],
        .test_func = run_case,
        .teardown_func = end_case,
        .initial_state = (void *)test_case,
    };
    test_count++;
}

static void keep_cases_of(const char *topics)
{
    size_t kept = 0;

    for (size_t i = 0; i < test_count; i++) {
        char topic[sizeof(names[0])];

        snprintf(topic, sizeof(topic), "%.*s", (int)strcspn(tests[i].name, "."), tests[i].name);
        if (strstr(topics, topic))
            tests[kept++] = tests[i];
    }
    test_count = kept;
}

static void print_attributes(void **state)
{
    struct ibv_port_attr port;

    open_peer(near, NULL);
    OK(verbsd_query_port(near->connection, near->context, PORT, &port, sizeof(port)));
    printf("attribute: fw_ver %.*s\n", (int)sizeof(near->limits.fw_ver), near->limits.fw_ver);
#define SHOW(owner, field, form) printf("attribute: " #field " " form "\n", (long)(owner).field)
    SHOW(near->limits, vendor_id, "%#lx");
    SHOW(near->limits, vendor_part_id, "%#lx");
    SHOW(near->limits, hw_ver, "%#lx");
    SHOW(near->limits, device_cap_flags, "%#lx");
    SHOW(near->limits, page_size_cap, "%#lx");
    SHOW(near->limits, max_mr_size, "%#lx");
    SHOW(near->limits, phys_port_cnt, "%ld");
    SHOW(near->limits, max_qp, "%ld");
    SHOW(near->limits, max_qp_wr, "%ld");
    SHOW(near->limits, max_sge, "%ld");
    SHOW(near->limits, max_qp_rd_atom, "%ld");
    SHOW(near->limits, max_cqe, "%ld");
    SHOW(near->limits, max_mw, "%ld");
    SHOW(near->limits, max_srq, "%ld");
    SHOW(near->limits, max_mcast_grp, "%ld");
    SHOW(near->limits, atomic_cap, "%ld");
    SHOW(port, gid_tbl_len, "%ld");
    SHOW(port, pkey_tbl_len, "%ld");
    SHOW(port, max_msg_sz, "%ld");
#undef SHOW
}

/* What card_report.py needs before it runs the cases. */
static int describe(void)
{
    const struct CMUnitTest query[] = {cmocka_unit_test_teardown(print_attributes, end_case)};

    print_difference_values();
    for (size_t i = 0; i < test_count; i++)
        printf("case: %s\n", tests[i].name);
    return cmocka_run_group_tests(query, NULL, NULL);
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--differences") == 0) {
        print_differences();
        return EXIT_SUCCESS;
    }
    if (argc != 3 && argc != 4) {
        fprintf(stderr, "usage: conformance DEVICE TENANT-SOCKET [PATTERN] | DEVICE --describe | "
                        "--differences\n");
        return 2;
    }
    device_name = argv[1];
    if (strcmp(argv[2], "--describe") == 0)
        return describe();
    other_socket = argv[2];
    survey = getenv("VERBSD_TEST_SURVEY");
    far_socket = getenv("VERBSD_TEST_FAR_SOCKET");
    by_address = getenv("VERBSD_TEST_BY_ADDRESS");
    if (getenv("VERBSD_TEST_TOPICS"))
        keep_cases_of(getenv("VERBSD_TEST_TOPICS"));
    if (argc == 4)
        cmocka_set_test_filter(argv[3]);
    return _cmocka_run_group_tests(device_name, tests, test_count, NULL, NULL) ? EXIT_FAILURE : 0;
}
