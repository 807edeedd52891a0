#include "daemon/device/software/keys.h"

#include <inttypes.h>
#include <stdio.h>

enum denial {
    GRANTED,
    NO_SUCH_KEY,
    OTHER_PD,
    WINDOW_AS_LKEY,
    WINDOW_UNBOUND,
    WINDOW_OF_OTHER_QP,
    RIGHT_MISSING,
    OUT_OF_BOUNDS,
};

static inline enum denial judge(const struct soft_grant *grant, const struct device_pd *pd,
                                const struct soft_range *range)
{
    if (!grant || grant->key != range->key)
        return NO_SUCH_KEY;
    if (grant->pd != pd)
        return OTHER_PD;
    if (grant->window_type && range->qp_num == 0)
        return WINDOW_AS_LKEY;
    if (!grant->valid)
        return WINDOW_UNBOUND;
    if (grant->qp_num && grant->qp_num != range->qp_num)
        return WINDOW_OF_OTHER_QP;
    if (range->access & ~grant->access)
        return RIGHT_MISSING;
    /* An address below the start wraps to an offset that no grant reaches. */
    if (!range_fits(range->addr - grant->iova, range->length, grant->length))
        return OUT_OF_BOUNDS;
    return GRANTED;
}

const char *soft_right_name(unsigned access)
{
    switch (access) {
    case IBV_ACCESS_REMOTE_WRITE:
        return "IBV_ACCESS_REMOTE_WRITE";
    case IBV_ACCESS_REMOTE_READ:
        return "IBV_ACCESS_REMOTE_READ";
    case IBV_ACCESS_REMOTE_ATOMIC:
        return "IBV_ACCESS_REMOTE_ATOMIC";
    default:
        return "IBV_ACCESS_LOCAL_WRITE";
    }
}

static void describe_bounds(const struct soft_grant *grant, const struct soft_range *range,
                            const char *subject, struct error *text)
{
    uint64_t end = grant->iova + grant->length;
    bool before = range->addr<grant->iova, after = range->addr> end;
    uint64_t distance = before  ? grant->iova - range->addr
                        : after ? range->addr - end
                                : range->length - (end - range->addr);

    error_format(text, "covers 0x%" PRIx64 "..0x%" PRIx64 "; %s %s %" PRIu64 " byte%s %s it",
                 grant->iova, end, subject, before || after ? "starts" : "ends", distance,
                 soft_plural(distance), before ? "before" : "past");
}

/* Writes what follows "rkey 0x1a02" for the PD's owner, and returns what others are told. */
static const char *describe(const struct soft_grant *grant, const struct device_pd *pd,
                            const struct soft_range *range, const char *subject, struct error *text)
{
    static const char invalid[] = "the key is not valid there";

    /* Another owner's key must look like no key at all. */
    if (!grant || soft_owner_of(grant->pd->context) != soft_owner_of(pd->context) ||
        (grant->key != range->key && !grant->window_type)) {
        error_format(text, "names no region or window: it is wrong, or was deregistered");
        return invalid;
    }

    switch (judge(grant, pd, range)) {
    case OUT_OF_BOUNDS:
        describe_bounds(grant, range, subject, text);
        return "the range is not inside what the key covers";
    case RIGHT_MISSING:
        error_format(text, "lacks %s, which %s needs", soft_right_name(range->access), subject);
        return "the key does not allow this kind of access";
    case OTHER_PD:
        error_format(text, "belongs to another PD than the queue does");
        break;
    case WINDOW_AS_LKEY:
        error_format(text, "names a window, and only MRs have local keys");
        break;
    case WINDOW_UNBOUND:
        error_format(text, "names a window that is not bound, or was invalidated");
        break;
    case WINDOW_OF_OTHER_QP:
        error_format(text, "names a type 2 window that serves only QP %u", grant->qp_num);
        break;
    default:
        error_format(text, "is out of date: the window's key is 0x%x", grant->key);
    }
    return invalid;
}

static bool explain(const struct device_pd *pd, const struct soft_range *range, const char *subject,
                    struct soft_fault *fault)
{
    struct error text;
    const char *summary = describe(soft_find_grant(pd, range->key), pd, range, subject, &text);

    if (range->qp_num)
        return soft_fault_private(fault, soft_owner_of(pd->context), summary, "rkey 0x%x %s",
                                  range->key, text.text);
    return soft_fault_private(fault, soft_owner_of(pd->context),
                              "the receive that was posted there has a bad key or range",
                              "lkey 0x%x %s", range->key, text.text);
}

static inline bool append_range(const struct device_pd *pd, const struct soft_range *range,
                                struct soft_spans *spans)
{
    /* As on hardware, no key is checked for no bytes. */
    if (range->length == 0)
        return true;

    const struct soft_grant *grant = soft_find_grant(pd, range->key);

    if (judge(grant, pd, range) != GRANTED)
        return false;
    soft_spans_append(spans, soft_grant_location(grant, range->addr), range->length);
    return true;
}

bool soft_access_local(const struct device_pd *pd, const struct ibv_sge *sg_list, unsigned num_sge,
                       unsigned access, uint64_t limit, struct soft_spans *spans,
                       struct soft_fault *fault)
{
    soft_spans_clear(spans);
    for (unsigned i = 0; i < num_sge; i++) {
        struct soft_range range = {
            .addr = sg_list[i].addr,
            .length = MIN(sg_list[i].length, limit - spans->length),
            .key = sg_list[i].lkey,
            .access = access,
        };

        if (!append_range(pd, &range, spans)) {
            char subject[sizeof("SGE 4294967295")];

            snprintf(subject, sizeof(subject), "SGE %u", i);
            return explain(pd, &range, subject, fault);
        }
    }
    return true;
}

bool soft_access_remote(const struct device_pd *pd, const struct soft_range *range,
                        struct soft_spans *spans, struct soft_fault *fault)
{
    soft_spans_clear(spans);
    if (append_range(pd, range, spans))
        return true;
    return explain(pd, range,
                   range->access == IBV_ACCESS_REMOTE_WRITE  ? "the write"
                   : range->access == IBV_ACCESS_REMOTE_READ ? "the read"
                                                             : "the atomic operation",
                   fault);
}
