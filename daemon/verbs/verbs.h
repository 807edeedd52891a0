/* The handlers of requests about objects; see call.h, and verbsd.proto for what each does. */
#pragma once

#include "daemon/verbs/call.h"

int serve_destroy(struct call *call, const Verbsd__Destroy *request);

int serve_list_devices(struct call *call, const Verbsd__Page *request);
int serve_open_device(struct call *call, const Verbsd__OpenDevice *request);
int serve_query_device(struct call *call, const Verbsd__Target *request);
int serve_query_port(struct call *call, const Verbsd__QueryPort *request);
int serve_query_gid(struct call *call, const Verbsd__QueryPort *request);
int serve_query_pkey(struct call *call, const Verbsd__QueryPort *request);

int serve_share_buffer(struct call *call, const Verbsd__Empty *request);
int serve_share_file(struct call *call, const Verbsd__Empty *request);
int serve_share_address_space(struct call *call, const Verbsd__Empty *request);
int serve_alloc_pd(struct call *call, const Verbsd__Target *request);
int serve_reg_mr(struct call *call, const Verbsd__RegMr *request);
int serve_reg_range(struct call *call, const Verbsd__RegRange *request);
int serve_exchange_keys(struct call *call, const Verbsd__ExchangeKeys *request);
int serve_read_mr(struct call *call, const Verbsd__ReadMr *request);
int serve_write_mr(struct call *call, const Verbsd__WriteMr *request);
int serve_alloc_mw(struct call *call, const Verbsd__AllocMw *request);
int serve_open_xrcd(struct call *call, const Verbsd__OpenXrcd *request);
int serve_create_ah(struct call *call, const Verbsd__CreateAh *request);

int serve_create_channel(struct call *call, const Verbsd__Target *request);
int serve_create_cq(struct call *call, const Verbsd__CreateCq *request);
int serve_resize_cq(struct call *call, const Verbsd__ResizeCq *request);
int serve_arm_cq(struct call *call, const Verbsd__ArmCq *request);
int serve_poll_cq(struct call *call, const Verbsd__PollCq *request);
int serve_explain(struct call *call, const Verbsd__Explain *request);

int serve_create_srq(struct call *call, const Verbsd__CreateSrq *request);
int serve_modify_srq(struct call *call, const Verbsd__ModifySrq *request);
int serve_query_srq(struct call *call, const Verbsd__Target *request);
int serve_create_qp(struct call *call, const Verbsd__CreateQp *request);
int serve_open_qp(struct call *call, const Verbsd__OpenQp *request);
int serve_modify_qp(struct call *call, const Verbsd__ModifyQp *request);
int serve_query_qp(struct call *call, const Verbsd__Target *request);
int serve_attach_mcast(struct call *call, const Verbsd__Multicast *request);
int serve_detach_mcast(struct call *call, const Verbsd__Multicast *request);

int serve_post_send(struct call *call, const Verbsd__PostSend *request);
int serve_post_recv(struct call *call, const Verbsd__PostRecv *request);
int serve_attach_wake_page(struct call *call, const Verbsd__Extent *request);
int serve_kick_queue(struct call *call, const Verbsd__Target *request);
