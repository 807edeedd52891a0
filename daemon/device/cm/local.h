#pragma once

#include "proto/cm.h"

/* Loopback, or an address of one of the host's interfaces. */
bool cm_address_is_local(const union cm_address *address);
