#include "daemon/datapath/heat.h"

struct list hot_lanes = LIST_INITIALIZER(hot_lanes);
struct list hot_cqs = LIST_INITIALIZER(hot_cqs);
uint64_t round_ns, sends_posted;
