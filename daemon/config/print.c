/* Writes a configuration back as a file. */
#include "daemon/config/settings.h"
#include "daemon/config/value.h"

#include <string.h>

#define LIST_WIDTH 80

static int print_word(const char *word, FILE *stream)
{
    const char *quote = "";

    if (strpbrk(word, " #;'\""))
        quote = strchr(word, '"') ? "'" : "\"";
    return fprintf(stream, "%s%s%s", quote, word, quote);
}

static void print_items(const char *key, const struct items *items, FILE *stream)
{
    for (size_t i = 0; i < items->count;) {
        size_t width = fprintf(stream, "%s = ", key);

        width += print_word(items->at[i++].text, stream);
        while (i < items->count && width + strlen(items->at[i].text) < LIST_WIDTH) {
            width += fprintf(stream, ", ");
            width += print_word(items->at[i++].text, stream);
        }
        fputc('\n', stream);
    }
}

static void print_section(const struct section *section, FILE *stream)
{
    fprintf(stream, "[%s%s", section_types[section->kind].name, *section->name.text ? " " : "");
    print_word(section->name.text, stream);
    fputs("]\n", stream);
    if (section->kind == SECTION_ACCESS)
        fputs("# root and the daemon's own user are always admitted\n", stream);
    for (enum key key = 0; key < KEY_COUNT; key++)
        print_items(key_types[key].name, &section->values[key], stream);
    for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++) {
        if (!section->sets_limit[resource])
            continue;
        fprintf(stream, "%s = ", resource_name(resource));
        value_print_limit(section->limits.of[resource], resource_is_bytes(resource), stream);
        fputc('\n', stream);
    }
}

void config_print(const struct config *config, FILE *stream)
{
    for (enum section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++) {
        for (size_t i = 0; i < config->of[kind].count; i++) {
            if (kind > 0)
                fputc('\n', stream);
            print_section(config->of[kind].at[i], stream);
        }
    }
}
