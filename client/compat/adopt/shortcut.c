#include "client/compat/adopt/shortcut.h"

#include "client/compat/adopt/discard.h"
#include "client/compat/adopt/store.h"
#include "client/compat/adopt/system.h"

#include <fcntl.h>

#define MAX_PLAIN_PAGES 16
/* No probe shows PROT_EXEC, so a noted mapping is trusted only this often to be without it. */
#define USES_PER_LOOKUP 256
/* Above vm.mmap_min_addr and below any program, so first in the list. */
#define LOW_ADDRESS UINT64_C(0x20000)

static struct mapping noted;
static unsigned uses_left;

void shortcut_remember(const struct mapping *mapping)
{
    if (mapping->inode != 0 || mapping->protection != READ_WRITE) {
        if (!store_backs(mapping))
            uses_left = 0;
        return;
    }
    noted = *mapping;
    uses_left = USES_PER_LOOKUP;
}

bool shortcut_find_plain(uint64_t start, uint64_t end, struct mapping *mapping)
{
    bool anonymous;

    if (!maps_are_slow() || uses_left == 0 || start < noted.whole_start || end > noted.end ||
        end - start > MAX_PLAIN_PAGES * page_size)
        return false;
    uses_left--;

    /* Only private anonymous memory takes this advice, and only writable memory the last. */
    anonymous = system_call(SYS_madvise, start, end - start, MADV_WIPEONFORK) == 0;
    system_call(SYS_madvise, start, end - start, MADV_KEEPONFORK);
    if (!anonymous || system_call(SYS_madvise, start, end - start, MADV_POPULATE_WRITE) < 0)
        return false;

    *mapping = noted;
    mapping->start = start;
    mapping->end = end;
    return true;
}

/* Writes backwards from `end`, and returns the first digit. */
static char *prepend_hex(char *end, uint64_t value)
{
    do
        *--end = "0123456789abcdef"[value % 16];
    while (value /= 16);
    return end;
}

/* /proc/self/map_files has a link for each mapping of a file, named by its bounds. */
static bool is_store_link(uint64_t start, uint64_t end)
{
    static const char folder[] = "/proc/self/map_files/", wanted[] = "/memfd:" STORE_NAME " ";
    char buffer[64] = {0}, target[sizeof(wanted) - 1] = {0};
    char *path = prepend_hex(&buffer[sizeof(buffer) - 1], end);

    *--path = '-';
    path = prepend_hex(path, start);
    for (size_t i = sizeof(folder) - 1; i-- > 0;)
        *--path = folder[i];

    system_call(SYS_readlinkat, AT_FDCWD, path, target, sizeof(target));
    for (size_t i = 0; i < sizeof(target); i++)
        if (target[i] != wanted[i])
            return false;
    return true;
}

static int copy_mapping(const struct mapping *mapping, void *copy)
{
    *(struct mapping *)copy = *mapping;
    return 1;
}

/* mremap() of no bytes maps a shared page a second time, here where the list starts. */
bool shortcut_find_stored(uint64_t start, uint64_t end, struct mapping *mapping)
{
    long low;
    bool found;

    if (!maps_are_slow() || !is_store_link(start, end))
        return false;
    low = system_call(SYS_mmap, LOW_ADDRESS, page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
                      0);
    if (low < 0)
        return false;

    /* Nobody could take a report of this mremap(). */
    discard_unwatch(start, end - start);
    found =
        system_call(SYS_mremap, start, 0, page_size, MREMAP_MAYMOVE | MREMAP_FIXED, low) == low &&
        maps_walk(low, low + page_size, copy_mapping, mapping) == 1 && store_backs(mapping);
    system_call(SYS_munmap, low, page_size);
    discard_watch(start, end - start);
    mapping->start = start;
    mapping->end = end;
    return found;
}
