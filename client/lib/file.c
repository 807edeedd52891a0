#include "client/lib/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

struct area {
    uint64_t start, end, offset;
    struct file_identity file; /* none unless it is shared */
};

struct file_identity file_identify(int fd)
{
    struct stat status;

    if (fstat(fd, &status) < 0)
        return (struct file_identity){0};
    return (struct file_identity){status.st_dev, status.st_ino};
}

/* "START-END rw-s OFFSET MAJOR:MINOR INODE PATH" */
static struct area parse_area(char *line)
{
    struct area area = {.start = strtoull(line, &line, 16)};
    unsigned device_major, device_minor;

    area.end = strtoull(line + 1, &line, 16);
    line += strlen(" rw-");
    if (*line != 's')
        return area;
    area.offset = strtoull(line + 1, &line, 16);
    device_major = strtoul(line, &line, 16);
    device_minor = strtoul(line + 1, &line, 16);
    area.file =
        (struct file_identity){makedev(device_major, device_minor), strtoull(line, NULL, 10)};
    return area;
}

static bool continues(const struct area *run, const struct area *next)
{
    return next->start == run->end && file_is_same(next->file, run->file) &&
           next->offset == run->offset + (run->end - run->start);
}

struct file_identity file_mapped_at(const void *address, size_t length, uint64_t *offset)
{
    const uint64_t start = (uintptr_t)address;
    FILE *maps = fopen("/proc/thread-self/maps", "rce");
    struct area run = {0};
    char *line = NULL;
    size_t size = 0;

    if (!maps)
        return run.file;
    while (getline(&line, &size, maps) > 0) {
        struct area area = parse_area(line);

        if (continues(&run, &area))
            run.end = area.end;
        else if (area.start <= start)
            run = area;
        else
            break;
    }
    free(line);
    fclose(maps);
    if (start >= run.end || length > run.end - start)
        return (struct file_identity){0};
    *offset = run.offset + (start - run.start);
    return run.file;
}
