/* Completion channels and asynchronous events. */
#pragma once

/* Event descriptors block until the program sets O_NONBLOCK. Returns `fd`. */
int events_make_blocking(int fd);
