/* Creating, changing and destroying QPs. */
#pragma once

#include "daemon/device/software/link.h"

SOFT_OPERATION(create_qp);
SOFT_OPERATION(open_qp);
SOFT_OPERATION(query_qp);
SOFT_OPERATION(destroy_qp);
/* Changes nothing if it fails. */
SOFT_OPERATION(modify_qp);
