/*
 * How a configuration is held; private to this folder. Sections hold limits and lists of items,
 * and a table of keys drives parsing and printing. A new setting is an entry in enum key, a row
 * in keys.c and an accessor in config.c.
 */
#pragma once

#include "daemon/config/config.h"

#define CONFIG_MAX_BYTES (1 << 20)
#define CONFIG_MAX_SECTIONS 1024 /* of each kind */
#define CONFIG_MAX_ITEMS 1024    /* in one list */

enum section_kind {
    SECTION_DAEMON,
    SECTION_ACCESS,
    SECTION_CEILINGS,
    SECTION_QUOTA,
    /* There is one of each kind above. Those below have names: [user alice]. */
    SECTION_USER,
    SECTION_GROUP,
    SECTION_DEVICE,
    SECTION_TENANT,
    SECTION_KIND_COUNT,
};

enum key {
    KEY_SOFT,
    KEY_LOG_LEVEL,
    KEY_SOCKET,
    KEY_USERS,
    KEY_GROUPS,
    KEY_DEVICES,
    KEY_GID_INDEXES,
    KEY_PKEYS,
    KEY_TRAFFIC_CLASSES,
    KEY_ADDRESSES,
    KEY_PORTS,
    KEY_COUNT,
};

/* One word of a value. An id, a number or a choice is a range of one. */
struct item {
    char *text; /* as it is printed; owned by the list or section that holds the item */
    uint32_t first;
    uint32_t last;
    unsigned line;    /* 0 for a default */
    bool is_adjoined; /* only a comma stands between it and the item before */
};

struct items {
    struct item *at;
    size_t count; /* zero if the file does not set the key */
};

struct section {
    enum section_kind kind;
    struct item name;
    struct items values[KEY_COUNT];
    struct limits limits;
    bool sets_limit[RESOURCE_COUNT];
    unsigned limit_lines[RESOURCE_COUNT]; /* 0 for a default */
    unsigned repeated_line;               /* of its last header, if it has several */
};

struct sections {
    struct section **at;
    size_t count;
};

struct config {
    char *file_name;
    struct sections of[SECTION_KIND_COUNT];
};

/* Fills `item`, whose text it leaves pointing into `word` or at a constant. */
typedef int item_parser(char *word, struct item *item, struct error *error);

struct key_type {
    const char *name;
    unsigned sections; /* a bit for each kind that takes the key */
    bool is_list;
    item_parser *parse;
};

struct section_type {
    const char *name;
    item_parser *parse_name; /* NULL if it has none */
    bool has_limits;
};

/* keys.c */
extern const struct key_type key_types[KEY_COUNT];
extern const struct section_type section_types[SECTION_KIND_COUNT];

/* resource.c */
void limits_set_defaults(struct limits *quota, struct limits *ceilings);

/* section.c. `header` is the text between the brackets. Both may change the text they are given. */
int section_open(struct config *config, char *header, unsigned line, struct section **section,
                 struct error *error);
int section_set(struct section *section, char *key, char *value, unsigned line,
                struct error *error);
/* Fills in what the file left out, and checks what no single line shows. */
int sections_finish(struct config *config, struct error *error);
void section_free(struct section *section);

static inline struct section *config_only(const struct config *config, enum section_kind kind)
{
    return config->of[kind].at[0];
}
