/* Reads the file. inih does the syntax, on lines that are first tidied of what editors add. */
#include "daemon/config/settings.h"
#include "proto/macros.h"

#include <ini.h>
#include <stdlib.h>
#include <string.h>

/* Both are below inih's buffers, which cut longer text short without a word. */
#define LINE_MAX_BYTES 190
#define HEADER_MAX_BYTES 50

struct parser {
    const char *cursor;
    const char *end;
    unsigned line;
    /* inih reports a section only with a key, so each header is followed by a made-up one. */
    enum {
        AT_LINE,
        AT_HEADER,
        AT_MADE_UP_KEY
    } position;
    bool awaits_key; /* inih was given a line and has not passed it on */
    struct config *config;
    struct section *section;
    int result;
    struct error cause;
};

/* Consumes one character and returns its plain form. */
static char next_character(struct parser *parser)
{
    static const struct {
        const char *typed;
        char plain;
    } forms[] = {
        {"\r\n", '\n'},  {"\r", '\n'},    {"\t", ' '},      {"\u00a0", ' '},  {"\ufeff", ' '},
        {"\u201c", '"'}, {"\u201d", '"'}, {"\u2018", '\''}, {"\u2019", '\''},
    };

    for (size_t i = 0; i < ARRAY_SIZE(forms); i++) {
        size_t length = strlen(forms[i].typed);

        if (length <= (size_t)(parser->end - parser->cursor) &&
            memcmp(parser->cursor, forms[i].typed, length) == 0) {
            parser->cursor += length;
            return forms[i].plain;
        }
    }
    return *parser->cursor++;
}

/* Copies the next line without its comment and outer spaces, and returns its length. */
static int tidy_line(struct parser *parser, char line[LINE_MAX_BYTES + 1])
{
    char character, previous = ' ', quote = '\0';
    bool in_comment = false;
    int length = 0;

    while (parser->cursor < parser->end && (character = next_character(parser)) != '\n') {
        if (character == '\0')
            return refuse(&parser->cause, EINVAL, "this is not plain text; save it as UTF-8");
        if (!quote && (character == '#' || character == ';') && strchr(" ]\"'", previous))
            in_comment = true;
        if (in_comment || (!quote && character == ' ' && previous == ' '))
            continue;
        if ((unsigned char)character < ' ' || character == '\x7f')
            return refuse(&parser->cause, EINVAL, "the line has control character %#04x",
                          character);
        if (length == LINE_MAX_BYTES)
            return refuse(&parser->cause, EINVAL,
                          "the line is longer than %d bytes; repeat the key to continue a list",
                          LINE_MAX_BYTES);
        if (character == quote)
            quote = '\0';
        else if (!quote && (character == '"' || character == '\''))
            quote = character;
        line[length++] = previous = character;
    }
    if (length > 0 && previous == ' ')
        length--;
    line[length] = '\0';
    return length;
}

static int check_line(struct parser *parser, const char *line, int length)
{
    /* inih would take it for a comment, even between quotes. */
    if (strstr(line, " ;"))
        return refuse(&parser->cause, EINVAL, "a value cannot contain ' ;'");
    if (line[0] != '[')
        return 0;
    if (strchr(line, ']') != &line[length - 1])
        return refuse(&parser->cause, EINVAL, "expected [SECTION] alone on the line");
    if (length > HEADER_MAX_BYTES)
        return refuse(&parser->cause, EINVAL, "a section's header has at most %d bytes",
                      HEADER_MAX_BYTES);
    parser->position = AT_HEADER;
    return 0;
}

static char *read_line(char *buffer, int size, void *context)
{
    struct parser *parser = context;
    char line[LINE_MAX_BYTES + 1];
    int length = 0;

    if (parser->position == AT_HEADER) {
        parser->position = AT_MADE_UP_KEY;
        snprintf(buffer, size, "made = up\n");
        return buffer;
    }
    parser->position = AT_LINE;
    if (parser->awaits_key)
        parser->result = refuse(&parser->cause, EINVAL, "expected KEY = VALUE or [SECTION]");
    while (parser->result == 0 && length == 0 && parser->cursor < parser->end) {
        parser->line++;
        length = tidy_line(parser, line);
    }
    if (length != 0)
        parser->result = length < 0 ? length : check_line(parser, line, length);
    if (length == 0 || parser->result < 0)
        return NULL;
    parser->awaits_key = true;
    snprintf(buffer, size, "%s\n", line);
    return buffer;
}

static int on_key(void *context, const char *header, const char *key, const char *value)
{
    struct parser *parser = context;
    bool is_header = parser->position == AT_MADE_UP_KEY;
    char name[LINE_MAX_BYTES + 1], text[LINE_MAX_BYTES + 1];

    parser->awaits_key = false;
    snprintf(name, sizeof(name), "%s", is_header ? header : key);
    snprintf(text, sizeof(text), "%s", value ? value : "");
    if (is_header)
        parser->result = section_open(parser->config, name, &parser->section, &parser->cause);
    else if (parser->section)
        parser->result = section_set(parser->section, name, text, &parser->cause);
    else
        parser->result = refuse(&parser->cause, EINVAL, "%s comes before any [SECTION]", name);
    return parser->result == 0;
}

static int report(struct parser *parser, const char *name, struct error *error)
{
    /* The cause quotes the file, and goes to terminals and logs. */
    for (char *character = parser->cause.text; *character; character++)
        if ((unsigned char)*character > '~')
            *character = '?';
    if (parser->line > 0)
        error_format(error, "%s:%u: %s", name, parser->line, parser->cause.text);
    else
        error_format(error, "%s: %s", name, parser->cause.text);
    return parser->result;
}

int config_parse(const char *name, const char *text, size_t length, struct config **config,
                 struct error *error)
{
    struct parser parser = {.cursor = text, .end = text + length};

    if (length > CONFIG_MAX_BYTES)
        return refuse(error, EFBIG, "%s: the file is larger than %d bytes", name, CONFIG_MAX_BYTES);
    parser.config = calloc(1, sizeof(*parser.config));
    if (!parser.config)
        return refuse_no_memory(error);

    /* Every other failure has passed through read_line() or on_key(). */
    if (ini_parse_stream(read_line, &parser, on_key, &parser) < 0)
        parser.result = refuse_no_memory(&parser.cause);
    if (parser.result == 0) {
        parser.line = 0;
        parser.result = sections_finish(parser.config, &parser.cause);
    }
    if (parser.result < 0) {
        config_free(parser.config);
        return report(&parser, name, error);
    }
    *config = parser.config;
    return 0;
}

static int load_stream(FILE *stream, const char *name, struct config **config, struct error *error)
{
    char *text = malloc(CONFIG_MAX_BYTES + 1);
    size_t length;
    int result;

    if (!text)
        return refuse_no_memory(error);
    length = fread(text, 1, CONFIG_MAX_BYTES + 1, stream);
    if (ferror(stream))
        result = refuse(error, errno, "%s: %s", name, strerror(errno));
    else
        result = config_parse(name, text, length, config, error);
    free(text);
    return result;
}

int config_load(const char *path, struct config **config, struct error *error)
{
    const char *name = path ? path : CONFIG_DEFAULT_PATH;
    FILE *stream = fopen(name, "re");
    int result;

    if (!stream && !path && errno == ENOENT)
        return config_parse(name, "", 0, config, error);
    if (!stream)
        return refuse(error, errno, "%s: %s", name, strerror(errno));
    result = load_stream(stream, name, config, error);
    fclose(stream);
    return result;
}

void config_free(struct config *config)
{
    if (!config)
        return;
    for (enum section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++) {
        for (size_t i = 0; i < config->of[kind].count; i++)
            section_free(config->of[kind].at[i]);
        free(config->of[kind].at);
    }
    free(config);
}
