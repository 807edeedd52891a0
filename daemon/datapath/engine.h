/* Drives the data path from the loop: rounds while anything is polled or has work, and sleep when
 * nothing is. */
#pragma once

struct client;

int engine_start(void);
void engine_stop(void);
/* Lets the devices act now on what the client has just posted, so that a request sees the effect.
 */
void engine_catch_up(struct client *client);
