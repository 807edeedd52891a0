/*
 * Keeps a device's unanswered packets, over all its QPs, to what a peer's socket holds by default.
 * QPs that wait for room get a burst each: users in turn, and each user's QPs in turn. A QP whose
 * peer has gone silent soon stops counting, so that it holds up nobody else.
 */
#pragma once

#include "daemon/device/roce/roce.h"

/* False if memory ran out. */
bool roce_flow_init(struct roce_device *device);

/* Takes room for at most a burst. If there is none, the QP is woken when there is. */
bool roce_flow_take(struct roce_qp *qp, uint32_t packets);
/* That many were answered. */
void roce_flow_return(struct roce_qp *qp, uint32_t packets);
/* Gives back all that the QP has, and ends its wait. */
void roce_flow_leave(struct roce_qp *qp);
