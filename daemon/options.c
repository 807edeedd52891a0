#include "daemon/options.h"

#include "proto/frame.h"
#include "util/macros.h"

#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#define EXIT_USAGE 2

static const char help[] =
    "Usage: verbsd [OPTION]...\n"
    "Own RDMA verbs objects on behalf of other processes. Runs in the foreground.\n"
    "\n"
    "      --socket PATH   listen here (default: $VERBSD_SOCKET, or else\n"
    "                      " DEFAULT_SOCKET_PATH ")\n"
    "      --config FILE   read this configuration (default: " CONFIG_DEFAULT_PATH ")\n"
    "      --soft MODE     offer the built-in device soft0: auto (if the host has no\n"
    "                      usable device), on, off, or only (and no other device)\n"
    "      --private       serve only the daemon's own user, which is faster on soft0\n"
    "      --check-config  print the effective settings, or what is wrong, and exit\n"
    "  -h, --help          show this help\n"
    "      --version       show the version\n"
    "\n"
    "SIGHUP reloads the configuration. SIGTERM and SIGINT clean up and stop.\n"
    "VERBSD_LOG_LEVEL=error|warning|notice|info|debug overrides the configured log level.\n";

static _Noreturn void exit_with_hint(void)
{
    fputs("Try 'verbsd --help'.\n", stderr);
    exit(EXIT_USAGE);
}

static enum soft_mode parse_soft_mode(const char *text)
{
    static const char *const names[] = {
        [SOFT_AUTO] = "auto", [SOFT_ON] = "on", [SOFT_OFF] = "off", [SOFT_ONLY] = "only"};

    for (enum soft_mode mode = 0; mode < ARRAY_SIZE(names); mode++)
        if (strcmp(text, names[mode]) == 0)
            return mode;
    fputs("verbsd: --soft takes auto, on, off or only\n", stderr);
    exit_with_hint();
}

void options_parse(int count, char **arguments, struct options *options)
{
    static const struct option known[] = {
        {"socket", required_argument, NULL, 's'}, {"config", required_argument, NULL, 'c'},
        {"soft", required_argument, NULL, 'S'},   {"private", no_argument, NULL, 'p'},
        {"check-config", no_argument, NULL, 'C'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},      {0},
    };
    int option;

    *options = (struct options){0};
    while ((option = getopt_long(count, arguments, "h", known, NULL)) != -1) {
        switch (option) {
        case 's':
            options->socket_path = optarg;
            break;
        case 'c':
            options->config_path = optarg;
            break;
        case 'S':
            options->has_soft_mode = true;
            options->soft_mode = parse_soft_mode(optarg);
            break;
        case 'p':
            options->is_private = true;
            break;
        case 'C':
            options->check_config = true;
            break;
        case 'h':
            fputs(help, stdout);
            exit(EXIT_SUCCESS);
        case 'V':
            puts("verbsd " VERBSD_VERSION);
            exit(EXIT_SUCCESS);
        default:
            exit_with_hint();
        }
    }
    if (optind < count) {
        fputs("verbsd: it takes options only\n", stderr);
        exit_with_hint();
    }
}
