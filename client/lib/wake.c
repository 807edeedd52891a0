#include "client/lib/wake.h"

#include "client/lib/rpc.h"

#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

int wake_attach(struct verbsd *connection, uint64_t buffer_id, void *address)
{
    Verbsd__Extent extent = VERBSD__EXTENT__INIT;
    Verbsd__Request request = REQUEST(ATTACH_WAKE_PAGE, attach_wake_page, &extent);
    int doorbell, error;

    if (!(connection->features & VERBSD__FEATURE__FEATURE_RINGS))
        return fail(EOPNOTSUPP, "verbsd at %s offers no rings", connection->path);
    doorbell = process_avoid_standard_streams(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (doorbell < 0)
        return fail_errno("cannot make an eventfd");
    extent.buffer = buffer_id;
    extent.length = sizeof(struct ring_wake_page);
    memset(address, 0, extent.length); /* faults it in */
    error = rpc_call(connection, &request, doorbell, NULL);
    if (error) {
        close(doorbell);
        return error;
    }
    connection_lock(connection);
    connection->doorbell = doorbell;
    connection->wake_page = address;
    connection_unlock(connection);
    return 0;
}

/* Gives the slot, or NULL if none was free. */
static _Atomic uint64_t *put_kick(struct verbsd *connection, uint64_t id)
{
    _Atomic uint64_t *slot;
    bool is_free;

    spinlock_take(&connection->kick_lock);
    slot = &connection->wake_page->kicks[connection->next_kick % RING_KICK_SLOTS];
    is_free = !atomic_load_explicit(slot, memory_order_acquire);
    if (is_free) {
        atomic_store_explicit(slot, id, memory_order_release);
        connection->next_kick++;
    }
    spinlock_give(&connection->kick_lock);
    atomic_thread_fence(memory_order_seq_cst);
    return is_free ? slot : NULL;
}

bool wake_kick(struct verbsd *connection, struct ring_header *header, uint64_t id)
{
    atomic_store_explicit(&header->watched, 1, memory_order_relaxed);
    return put_kick(connection, id) != NULL;
}

_Atomic uint64_t *wake_probe(struct verbsd *connection)
{
    _Atomic uint64_t *slot = put_kick(connection, WAKE_PROBE);

    wake_ring_doorbell(connection);
    return slot;
}

void wake_ring_doorbell(struct verbsd *connection)
{
    const eventfd_t one = 1;

    /* Not write(), where a cancellation would leave `watched` set and the daemon asleep. */
    if (!atomic_exchange(&connection->wake_page->watched, 1))
        syscall(SYS_write, connection->doorbell, &one, sizeof(one));
}

void wake_by_request(struct verbsd *connection, uint64_t id)
{
    Verbsd__Request request = REQUEST(KICK_QUEUE, kick_queue, TARGET(id));

    /* The work is posted either way. If the queue or the daemon is gone, the next call says so. */
    rpc_call(connection, &request, -1, NULL);
}
