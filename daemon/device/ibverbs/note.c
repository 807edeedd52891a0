/* Notes about the few requests whose completions need more than passing on. */
#include "daemon/device/ibverbs/backend.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* For one queue. The first failure stops it, so later reasons are seldom read. */
#define MAX_REASONS 64

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

    return (a > b) - (a < b);
}

struct ibverbs_note *ibverbs_note_new(uint64_t wr_id, enum ibv_wc_status status, const char *reason)
{
    size_t length = reason ? strnlen(reason, ERROR_TEXT_SIZE - 1) : 0;
    struct ibverbs_note *note = calloc(1, sizeof(*note) + length + 1);

    if (!note)
        return NULL;
    note->wr_id = wr_id;
    note->status = status;
    if (reason)
        memcpy(note->reason, reason, length);
    return note;
}

bool ibverbs_note_file(struct ibverbs_context *context, struct ibverbs_notebook *notebook,
                       struct ibverbs_note *note)
{
    struct ibverbs_note **filed = tsearch(note, &context->notes, compare_ids);

    if (!filed || *filed != note) {
        free(note);
        return false;
    }
    note->notebook = notebook;
    notebook->reasons += note->reason[0] != '\0';
    list_append(&notebook->notes, &note->link);
    return true;
}

void ibverbs_note_failure(struct ibverbs_context *context, struct ibverbs_notebook *notebook,
                          uint64_t wr_id, enum ibv_wc_status status, const char *reason)
{
    struct ibverbs_note *note =
        ibverbs_note_new(wr_id, status, notebook->reasons < MAX_REASONS ? reason : NULL);

    if (note)
        ibverbs_note_file(context, notebook, note);
}

static void unfile(struct ibverbs_context *context, struct ibverbs_note *note)
{
    tdelete(note, &context->notes, compare_ids);
    list_remove(&note->link);
    note->notebook->reasons -= note->reason[0] != '\0';
    if (note->hidden_in)
        note->hidden_in->hidden--;
}

struct ibverbs_note *ibverbs_note_take(struct ibverbs_context *context, uint64_t wr_id)
{
    struct ibverbs_note **filed = tfind(&wr_id, &context->notes, compare_ids);
    struct ibverbs_note *note = filed ? *filed : NULL;

    if (note)
        unfile(context, note);
    return note;
}

void ibverbs_notebook_clear(struct ibverbs_context *context, struct ibverbs_notebook *notebook)
{
    list_for_each_safe (note, &notebook->notes, struct ibverbs_note, link) {
        unfile(context, note);
        list_remove(&note->window_link);
        free(note);
    }
}

void ibverbs_notes_free(struct list *notes)
{
    while (!list_is_empty(notes))
        free(container_of(list_shift(notes), struct ibverbs_note, link));
}
