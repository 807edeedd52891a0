/* The command line. */
#pragma once

#include "daemon/config/config.h"

struct options {
    const char *socket_path, *config_path; /* NULL if not given */
    bool has_soft_mode;
    enum soft_mode soft_mode;
    bool check_config, is_private;
};

/* Exits for --help, --version and wrong usage. */
void options_parse(int count, char **arguments, struct options *options);
