/* What every command of verbsctl is given, and gives. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define EXIT_USAGE 2

enum option_bit {
    OPTION_JSON = 1 << 0,
    OPTION_PID = 1 << 1,
    OPTION_USER = 1 << 2,
    OPTION_DEVICE = 1 << 3,
    OPTION_PRIVATE = 1 << 4,
    OPTION_EXPLAIN = 1 << 5,
    OPTION_ZERO_COPY = 1 << 6,
    /* Every command takes the rest. */
    OPTION_SOCKET = 1 << 7,
    OPTION_HELP = 1 << 8,
    OPTION_VERSION = 1 << 9,
};

struct arguments {
    unsigned given;     /* enum option_bit */
    const char *socket; /* NULL for $VERBSD_SOCKET or the default */
    const char *device;
    uint32_t pid;
    uid_t uid;
    char **operands; /* Ends in NULL. */
};

struct command {
    const char *name;
    const char *operands; /* For the usage line; NULL if it takes none. */
    const char *summary;  /* One line. */
    const char *details;  /* Whole lines for its --help, or NULL. */
    unsigned options;     /* enum option_bit */
    bool runs_program;    /* The first operand ends the options. */
    /* Returns the exit status. */
    int (*run)(const struct arguments *arguments);
};

extern const struct command devices_command, kick_command, metrics_command, reload_command,
    run_command, selftest_command, status_command, tree_command, watch_command;

/* Print "verbsctl: ..." on standard error. They return EXIT_FAILURE and EXIT_USAGE. */
__attribute__((format(printf, 1, 2))) int fail(const char *format, ...);
__attribute__((format(printf, 1, 2))) int fail_usage(const char *format, ...);

/* Returns `pointer`, or exits with a message if it is NULL because memory ran out. */
void *allocated(void *pointer);

/* Whether `text` is all decimal digits, and at most `maximum`. */
bool parse_number(const char *text, uint64_t maximum, uint64_t *number);
