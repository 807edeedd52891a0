#include "daemon/device/roce/capture.h"

bool roce_is_capturing(void)
{
    return false;
}

void roce_capture(const struct roce_envelope *envelope, const struct iovec *parts, size_t count)
{
}
