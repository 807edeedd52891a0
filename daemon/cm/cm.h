/* The handlers of the connection manager's requests. */
#pragma once

#include "daemon/verbs/call.h"

int serve_cm_create_channel(struct call *call, const Verbsd__Empty *request);
int serve_cm_get_event(struct call *call, const Verbsd__CmGetEvent *request);
int serve_cm_migrate(struct call *call, const Verbsd__CmMigrate *request);

int serve_cm_create_id(struct call *call, const Verbsd__CmCreateId *request);
int serve_cm_query(struct call *call, const Verbsd__Target *request);

int serve_cm_set_option(struct call *call, const Verbsd__CmSetOption *request);
int serve_cm_bind(struct call *call, const Verbsd__CmBind *request);
int serve_cm_listen(struct call *call, const Verbsd__CmListen *request);
int serve_cm_resolve_addr(struct call *call, const Verbsd__CmResolve *request);
int serve_cm_resolve_route(struct call *call, const Verbsd__CmResolve *request);
int serve_cm_init_qp_attr(struct call *call, const Verbsd__CmInitQpAttr *request);
int serve_cm_connect(struct call *call, const Verbsd__CmHandshake *request);
int serve_cm_accept(struct call *call, const Verbsd__CmHandshake *request);
int serve_cm_reject(struct call *call, const Verbsd__CmHandshake *request);
int serve_cm_establish(struct call *call, const Verbsd__Target *request);
int serve_cm_notify(struct call *call, const Verbsd__CmNotify *request);
int serve_cm_disconnect(struct call *call, const Verbsd__Target *request);
