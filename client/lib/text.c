/* String forms. */
#include "proto/names.h"
#include "proto/work.h"
#include "util/macros.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <verbsd.h>

/* Words with a space between them, cut to the room that there is. */
struct line {
    char *text;
    size_t size, length;
};

static struct line line_start(char *text, size_t size)
{
    if (size)
        *text = '\0';
    return (struct line){.text = text, .size = size};
}

__attribute__((format(printf, 2, 3))) static void add(struct line *line, const char *format, ...)
{
    va_list arguments;

    if (line->length + 1 >= line->size)
        return;
    if (line->length)
        line->text[line->length++] = ' ';
    va_start(arguments, format);
    line->length +=
        vsnprintf(line->text + line->length, line->size - line->length, format, arguments);
    va_end(arguments);
}

static void add_flags(struct line *line, const char *name, enum flag_set set, uint32_t flags)
{
    char text[FLAGS_TEXT_SIZE];

    add(line, "%s=%s", name, flags_text(set, flags, text, sizeof(text)));
}

const char *verbsd_name(enum verbsd_constants set, int value)
{
    static const char *(*const namers[])(unsigned) = {
        [VERBSD_KINDS] = kind_name,
        [VERBSD_WR_OPCODES] = wr_opcode_name,
        [VERBSD_WC_OPCODES] = wc_opcode_name,
        [VERBSD_WC_STATUSES] = wc_status_name,
        [VERBSD_QP_STATES] = qp_state_name,
        [VERBSD_QP_TYPES] = qp_type_name,
        [VERBSD_EVENT_TYPES] = event_type_name,
        [VERBSD_PORT_STATES] = port_state_name,
    };

    return (unsigned)set < ARRAY_SIZE(namers) ? namers[set](value) : "unknown";
}

const char *verbsd_format_flags(enum verbsd_flags set, unsigned flags, char *text, size_t size)
{
    static const enum flag_set sets[] = {
        [VERBSD_ACCESS_FLAGS] = FLAGS_ACCESS,
        [VERBSD_SEND_FLAGS] = FLAGS_SEND,
        [VERBSD_WC_FLAGS] = FLAGS_WC,
        [VERBSD_QP_ATTR_MASK] = FLAGS_QP_ATTR,
    };
    struct line line = line_start(text, size);
    char whole[FLAGS_TEXT_SIZE];

    if ((unsigned)set < ARRAY_SIZE(sets))
        add(&line, "%s", flags_text(sets[set], flags, whole, sizeof(whole)));
    else
        add(&line, "%#x", flags);
    return text;
}

static void add_sges(struct line *line, const struct ibv_sge *sges, int count)
{
    for (int index = 0; index < count; index++)
        add(line, "sge=%#" PRIx64 "+%u,lkey=%#x", sges[index].addr, sges[index].length,
            sges[index].lkey);
}

static void add_bind(struct line *line, const struct verbsd_mw_bind *bind, uint32_t rkey)
{
    add(line, "mw=%#" PRIx64 " mr=%#" PRIx64 " range=%#" PRIx64 "+%" PRIu64 " rkey=%#x",
        bind->mw.id, bind->mr.id, bind->addr, bind->length, rkey);
    add_flags(line, "access", FLAGS_ACCESS, bind->access);
}

const char *verbsd_format_send_wr(const struct verbsd_send_wr *request, char *text, size_t size)
{
    struct line line = line_start(text, size);
    unsigned opcode = request->opcode;

    add(&line, "%s wr_id=%" PRIu64, wr_opcode_name(opcode), request->wr_id);
    if (request->send_flags)
        add_flags(&line, "flags", FLAGS_SEND, request->send_flags);
    if (!work_is(opcode, WORK_LOCAL))
        add_sges(&line, request->sg_list, request->num_sge);
    if (work_opcode(opcode).right)
        add(&line, "remote_addr=%#" PRIx64 " rkey=%#x", request->remote_addr, request->rkey);
    if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
        add(&line, "compare=%#" PRIx64 " swap=%#" PRIx64, request->compare_add, request->swap);
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        add(&line, "add=%" PRIu64, request->compare_add);
    if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        add(&line, "imm_data=%#x", be32toh(request->imm_data));
    if (opcode == IBV_WR_SEND_WITH_INV || opcode == IBV_WR_LOCAL_INV)
        add(&line, "invalidate_rkey=%#x", request->invalidate_rkey);
    if (opcode == IBV_WR_BIND_MW && request->bind)
        add_bind(&line, request->bind, request->rkey);
    if (request->ah.id)
        add(&line, "ah=%#" PRIx64 " remote_qpn=%u remote_qkey=%#x", request->ah.id,
            request->remote_qpn, request->remote_qkey);
    if (request->remote_srqn)
        add(&line, "remote_srqn=%u", request->remote_srqn);
    return text;
}

const char *verbsd_format_recv_wr(const struct ibv_recv_wr *request, char *text, size_t size)
{
    struct line line = line_start(text, size);

    add(&line, "RECV wr_id=%" PRIu64, request->wr_id);
    add_sges(&line, request->sg_list, request->num_sge);
    return text;
}

const char *verbsd_format_wc(const struct ibv_wc *completion, char *text, size_t size)
{
    struct line line = line_start(text, size);

    add(&line, "%s wr_id=%" PRIu64 " status=%s qp_num=%u", wc_opcode_name(completion->opcode),
        completion->wr_id, wc_status_name(completion->status), completion->qp_num);
    if (completion->status != IBV_WC_SUCCESS) {
        if (completion->vendor_err)
            add(&line, "vendor_err=%#x", completion->vendor_err);
        add(&line, "(%s)", wc_status_meaning(completion->status));
        return text;
    }
    add(&line, "byte_len=%u", completion->byte_len);
    if (completion->wc_flags)
        add_flags(&line, "flags", FLAGS_WC, completion->wc_flags);
    if (completion->wc_flags & IBV_WC_WITH_IMM)
        add(&line, "imm_data=%#x", be32toh(completion->imm_data));
    if (completion->wc_flags & IBV_WC_WITH_INV)
        add(&line, "invalidated_rkey=%#x", completion->invalidated_rkey);
    if ((completion->opcode & IBV_WC_RECV) && completion->src_qp)
        add(&line, "src_qp=%u slid=%u", completion->src_qp, completion->slid);
    return text;
}

static void add_path(struct line *line, const char *prefix, const struct ibv_ah_attr *path)
{
    char gid[INET6_ADDRSTRLEN];

    add(line, "%sdlid=%u %ssl=%u", prefix, path->dlid, prefix, path->sl);
    if (path->is_global)
        add(line, "%sdgid=%s %ssgid_index=%u", prefix,
            inet_ntop(AF_INET6, path->grh.dgid.raw, gid, sizeof(gid)), prefix,
            path->grh.sgid_index);
}

static void add_numbers(struct line *line, const struct ibv_qp_attr *attr, unsigned mask)
{
    const struct {
        unsigned bit;
        const char *name;
        uint32_t value;
    } numbers[] = {
#define NUMBER(BIT, field) {IBV_QP_##BIT, #field, attr->field}
        NUMBER(EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify),
        NUMBER(PKEY_INDEX, pkey_index),
        NUMBER(PORT, port_num),
        NUMBER(DEST_QPN, dest_qp_num),
        NUMBER(RQ_PSN, rq_psn),
        NUMBER(SQ_PSN, sq_psn),
        NUMBER(TIMEOUT, timeout),
        NUMBER(RETRY_CNT, retry_cnt),
        NUMBER(RNR_RETRY, rnr_retry),
        NUMBER(MIN_RNR_TIMER, min_rnr_timer),
        NUMBER(MAX_QP_RD_ATOMIC, max_rd_atomic),
        NUMBER(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
        NUMBER(ALT_PATH, alt_port_num),
        NUMBER(ALT_PATH, alt_pkey_index),
        NUMBER(ALT_PATH, alt_timeout),
        NUMBER(PATH_MIG_STATE, path_mig_state),
        NUMBER(CAP, cap.max_send_wr),
        NUMBER(CAP, cap.max_recv_wr),
        NUMBER(CAP, cap.max_send_sge),
        NUMBER(CAP, cap.max_recv_sge),
        NUMBER(CAP, cap.max_inline_data),
        NUMBER(RATE_LIMIT, rate_limit),
#undef NUMBER
    };

    for (size_t index = 0; index < ARRAY_SIZE(numbers); index++) {
        if (mask & numbers[index].bit)
            add(line, "%s=%u", numbers[index].name, numbers[index].value);
    }
}

const char *verbsd_format_qp_attr(const struct ibv_qp_attr *attr, unsigned mask, char *text,
                                  size_t size)
{
    struct line line = line_start(text, size);

    if (mask & IBV_QP_STATE)
        add(&line, "qp_state=%s", qp_state_name(attr->qp_state));
    if (mask & IBV_QP_CUR_STATE)
        add(&line, "cur_qp_state=%s", qp_state_name(attr->cur_qp_state));
    if (mask & IBV_QP_ACCESS_FLAGS)
        add_flags(&line, "qp_access_flags", FLAGS_ACCESS, attr->qp_access_flags);
    if (mask & IBV_QP_QKEY)
        add(&line, "qkey=%#x", attr->qkey);
    if ((mask & IBV_QP_PATH_MTU) && attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096)
        add(&line, "path_mtu=%u", 128U << attr->path_mtu);
    else if (mask & IBV_QP_PATH_MTU)
        add(&line, "path_mtu=unknown");
    if (mask & IBV_QP_AV)
        add_path(&line, "", &attr->ah_attr);
    if (mask & IBV_QP_ALT_PATH)
        add_path(&line, "alt_", &attr->alt_ah_attr);
    add_numbers(&line, attr, mask);
    return text;
}
