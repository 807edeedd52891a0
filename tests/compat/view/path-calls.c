/* Every function of the C library that the view stands in for, called by its exported name. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#define NODE "/dev/infiniband/rdma_cm"
#define DEVICE "/sys/class/infiniband/soft0"
#define STATE DEVICE "/ports/1/state"

/* Runs the statement after it once for each name, with `call` as that function. */
#define EACH(type, parameters, ...)                                                                \
    for (const char *const *name = (const char *const[]){__VA_ARGS__, NULL}; *name; name++)        \
        for (__typeof__(type parameters) *call = find(*name); call; call = NULL)

static void *find(const char *name)
{
    void *function = dlsym(RTLD_DEFAULT, name);

    assert_non_null(function);
    return function;
}

static void expect_state(int fd)
{
    char text[32] = "";

    assert_true(read(fd, text, sizeof(text) - 1) > 0);
    assert_string_equal(text, "4: ACTIVE\n");
    close(fd);
}

static void opening(void **state)
{
    EACH (int, (const char *, int, ...), "open", "open64", "__open_2", "__open64_2")
        expect_state(call(STATE, O_RDONLY));
    EACH (int, (int, const char *, int, ...), "openat", "openat64", "__openat_2", "__openat64_2")
        expect_state(call(AT_FDCWD, STATE, O_RDONLY));
    EACH (FILE *, (const char *, const char *), "fopen", "fopen64") {
        FILE *file = call(STATE, "r");

        assert_non_null(file);
        file = freopen(STATE, "r", file);
        assert_non_null(file);
        expect_state(dup(fileno(file)));
        fclose(file);
    }
    expect_state(open("//sys//class///infiniband/soft0/ports/1/state", O_RDONLY));
}

static void expect_node(int result, struct stat *status)
{
    assert_int_equal(result, 0);
    assert_true(S_ISCHR(status->st_mode));
    status->st_mode = 0;
}

static void examining(void **state)
{
    struct stat status;
    struct statx extended;

    EACH (int, (const char *, void *), "stat", "stat64", "lstat", "lstat64")
        expect_node(call(NODE, &status), &status);
    EACH (int, (int, const char *, void *), "__xstat", "__xstat64", "__lxstat", "__lxstat64")
        expect_node(call(1, NODE, &status), &status);
    EACH (int, (int, const char *, void *, int), "fstatat", "fstatat64")
        expect_node(call(AT_FDCWD, NODE, &status, AT_SYMLINK_NOFOLLOW), &status);
    EACH (int, (int, int, const char *, void *, int), "__fxstatat", "__fxstatat64")
        expect_node(call(1, AT_FDCWD, NODE, &status, 0), &status);
    EACH (int, (const char *, int), "access", "eaccess", "euidaccess")
        assert_int_equal(call(NODE, R_OK | W_OK), 0);
    assert_int_equal(faccessat(AT_FDCWD, NODE, R_OK | W_OK, 0), 0);
    assert_int_equal(statx(AT_FDCWD, NODE, 0, STATX_TYPE, &extended), 0);
    assert_true(S_ISCHR(extended.stx_mode));
}

static void resolving(void **state)
{
    char text[PATH_MAX];

    EACH (char *, (const char *, char *, size_t), "realpath", "__realpath_chk")
        expect_state(open(call(STATE, text, sizeof(text)), O_RDONLY));
    EACH (ssize_t, (const char *, char *, size_t, size_t), "readlink", "__readlink_chk") {
        assert_int_equal(call(STATE, text, sizeof(text), sizeof(text)), -1);
        assert_int_equal(errno, EINVAL);
    }
}

static void listing(void **state)
{
    struct dirent **entries;
    glob_t found;

    EACH (int, (const char *, void *, void *, void *), "scandir", "scandir64") {
        assert_int_equal(call(DEVICE "/ports", &entries, NULL, alphasort), 3);
        assert_string_equal(entries[2]->d_name, "1");
        for (int i = 0; i < 3; i++)
            free(entries[i]);
        free(entries);
    }
    EACH (int, (const char *, int, void *, glob_t *), "glob", "glob64") {
        assert_int_equal(call("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found), 0);
        assert_string_equal(found.gl_pathv[0], STATE);
        globfree(&found);
    }
    assert_int_equal(chdir(DEVICE), 0);
    expect_state(open("ports/1/state", O_RDONLY));
}

static void other_paths_are_untouched(void **state)
{
    char long_path[2 * PATH_MAX] = DEVICE;
    struct stat status;
    int fd;

    umask(0);
    fd = open(P_tmpdir, O_TMPFILE | O_WRONLY, 0642);
    assert_int_equal(fstat(fd, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0642);
    close(fd);

    EACH (int, (const char *, int), "access") {
        assert_int_equal(call(NULL, F_OK), -1);
        assert_int_equal(errno, EFAULT);
    }
    memset(long_path + strlen(DEVICE), '/', PATH_MAX);
    assert_int_equal(access(long_path, F_OK), -1);
    assert_int_equal(errno, ENAMETOOLONG);
}

static void a_pending_dlerror_survives(void **state)
{
    assert_null(dlopen("/nonexistent.so", RTLD_NOW));
    free(canonicalize_file_name(DEVICE));
    assert_non_null(dlerror());
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(opening),
        cmocka_unit_test(examining),
        cmocka_unit_test(resolving),
        cmocka_unit_test(listing),
        cmocka_unit_test(other_paths_are_untouched),
        cmocka_unit_test(a_pending_dlerror_survives),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
