/* libverbsd: choices that hold for a whole connection. verbsd.h has the conventions. */
#ifndef VERBSD_OPTIONS_H
#define VERBSD_OPTIONS_H

#include <verbsd.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * As on cards, a request keeps its place in a work queue until its completion has been polled, or
 * for a send that of a later one. Otherwise the place is free once that completion is in the CQ.
 */
#define VERBSD_FREE_ON_POLL 1U

struct verbsd_options {
    size_t size;
    uint32_t flags; /* VERBSD_FREE_ON_POLL */
    uint32_t stall_ms;
    /*
     * Called at most once, when the daemon has left a request unanswered for `stall_ms`, or shown
     * no life for that long to a program that posts or polls. It runs inside that call, which then
     * goes on, and must not use the connection. May be NULL.
     */
    void (*on_stall)(const char *sentence, void *user_data);
    void *user_data;
};

/* As verbsd_connect(). `options` may be NULL. */
int verbsd_connect_with(const char *socket_path, const struct verbsd_options *options,
                        struct verbsd **connection);

#ifdef __cplusplus
}
#endif

#endif
