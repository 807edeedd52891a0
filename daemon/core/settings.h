/* The configuration in force. */
#pragma once

#include "daemon/config/config.h"

/* Takes ownership, and frees the one before. NULL at exit. */
void settings_adopt(struct config *config);
const struct config *settings(void);

/* The configured ceilings, lowered to the descriptors and mappings that the process can have. */
const struct limits *settings_ceilings(void);

/* Reads the process's limits, raising those that it may. Before settings_adopt(). */
int settings_measure_process(struct error *error);

/* --private: the daemon serves its own user alone. */
void settings_make_private(void);
bool settings_is_private(void);

/* --soft outranks the file. */
void settings_force_soft_mode(enum soft_mode mode);
enum soft_mode settings_soft_mode(void);
