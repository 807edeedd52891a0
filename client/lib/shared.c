#include "client/lib/shared.h"

#include "client/lib/error.h"
#include "client/lib/process.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

int shared_memory_create(const char *name, size_t size, void **address)
{
    int fd = process_avoid_standard_streams(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    int error;

    if (fd < 0)
        return fail_errno("cannot make a memfd");
    if (!ftruncate(fd, (off_t)size) &&
        !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (*address != MAP_FAILED)
            return fd;
    }
    error = fail_errno("cannot map shared memory");
    close(fd);
    return error;
}

int shared_memory_populate(void *address, size_t size)
{
    const size_t page_size = getpagesize();

    if (!madvise(address, size, MADV_POPULATE_WRITE))
        return 0;
    if (errno != EINVAL)
        return fail(ENOMEM, "there is no memory for %zu shared bytes", size);
    /* Linux before 5.14 */
    for (size_t offset = 0; offset < size; offset += page_size)
        ((volatile char *)address)[offset] = 0;
    return 0;
}
