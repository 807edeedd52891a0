/* Any text is a configuration or gets a printable error, and what prints loads to the same. */
#include "daemon/config/config.h"
#include "tests/fuzz/fuzzer.h"
#include "util/macros.h"

#include <string.h>

static char *print(const struct config *config, size_t *size)
{
    char *text = NULL;
    FILE *stream = open_memstream(&text, size);

    require(stream, "out of memory");
    config_print(config, stream);
    fclose(stream);
    return text;
}

/* What a configuration means for one client. */
struct verdict {
    struct limits quota;
    uint16_t ports[8];
    bool admitted, has_device, has_address, allows[FABRIC_PORT + 1];
};

static void judge(const struct config *config, const char *tenant, struct verdict *verdict)
{
    const struct identity who = {1, 1, (const gid_t[]){0, 2}, 2, tenant};

    memset(verdict, 0, sizeof(*verdict));
    config_quota(config, &who, &verdict->quota);
    config_pick_ports(config, &who, 1024, 7, verdict->ports, ARRAY_SIZE(verdict->ports));
    verdict->admitted = config_admits(config, &who, 0);
    verdict->has_device = config_allows_device(config, &who, "soft0");
    verdict->has_address = config_tenant_address(config, &who, 0);
    for (enum fabric_field field = 0; field <= FABRIC_PORT; field++)
        verdict->allows[field] = config_allows(config, &who, field, 1);
}

static void compare_meanings(const struct config *first, const struct config *second)
{
    size_t tenants = config_tenant_count(first);

    for (size_t i = 0; i <= tenants; i++) {
        const char *tenant = i < tenants ? tenant_name(config_tenant_at(first, i)) : NULL;
        struct verdict before, after;

        judge(first, tenant, &before);
        judge(second, tenant, &after);
        require(memcmp((char *)&before, (char *)&after, sizeof(before)) == 0,
                "printing changed the meaning");
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct config *first, *second;
    char *printed, *again;
    struct error error;

    if (config_parse("input", (const char *)data, size, &first, &error) < 0) {
        require(strncmp(error.text, "input:", 6) == 0, "the error does not name the file");
        for (const char *letter = error.text; *letter; letter++)
            require(*letter >= ' ' && *letter <= '~', "the error has byte %#x", *letter);
        return 0;
    }
    printed = print(first, &size);
    require(config_parse("printed", printed, size, &second, &error) == 0, "%s\n%s", printed,
            error.text);
    again = print(second, &size);
    require(strcmp(printed, again) == 0, "this:\n%s\nprints as:\n%s", printed, again);
    compare_meanings(first, second);
    free(printed);
    free(again);
    config_free(first);
    config_free(second);
    return 0;
}
