"""The thread that does a pool's slow work: growing, shrinking, and timing its waiters."""

from cython.operator cimport dereference
from libcpp.vector cimport vector

from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport OUT_OF_MEMORY, Failure, share_failure
from aiotensor._native.core.graph cimport (
    POOL_THREAD,
    advance,
    advance_and_unlock,
    all_ended_before,
    leave_active,
    new_node,
    note_if_lost,
    resolve,
)
from aiotensor._native.core.threads cimport generation, lock, now, sleep, start_thread, stopping
from aiotensor._native.devices.cpu cimport is_pageable
from aiotensor._native.devices.device cimport Region
from aiotensor._native.memory.accounts cimport AllocationRequest, Budget, Buffer, has_waiters, oldest_of_all
from aiotensor._native.memory.admission cimport allow_retry
from aiotensor._native.memory.asan cimport poison
from aiotensor._native.memory.buffers cimport (
    enqueue,
    release_memory,
    retry_oldest_refused,
    revoke,
    serve,
    serve_excused,
)
from aiotensor._native.memory.fences cimport start_fencer
from aiotensor._native.memory.placement cimport make_room, place
from aiotensor._native.memory.shrinking cimport empty_caches, hand_back, purge_to_limit, set_tolerance, sweep
from aiotensor._native.memory.slab_allocator cimport add_slab, shed_slabs
from aiotensor._native.memory.starvation cimport review_priority
from aiotensor._native.memory.timeouts cimport expire_one, has_work_running_before

cdef enum:
    HOST_ALIGNMENT = 64  # a cache line, and what JAX asks for
    DEVICE_ALIGNMENT = 256

# How often waiters are looked at. Claims and timeouts go by time, and other libraries do not say when they
# give memory back to the driver.
cdef double REVIEW_SECONDS = 0.1
cdef double SHORTEST_REVIEW = 0.001  # under a shorter `memory_timeout`


cdef Memory* new_memory(
    Device* device, size_t host_limit, size_t device_limit, double timeout
) noexcept nogil:
    cdef Memory* memory = new Memory()
    memory.device = device
    memory.timeout = timeout
    memory.generation = generation()
    memory.references = 1
    memory.wake_pool_thread = wake_pool_thread
    memory.pending.on_progress = note_progress
    memory.pending.context = memory
    memory.budgets[0].limit = host_limit
    memory.budgets[0].pool.alignment = HOST_ALIGNMENT
    memory.budgets[1].limit = device_limit
    memory.budgets[1].pool.alignment = DEVICE_ALIGNMENT
    cdef int side
    for side in range(2):
        memory.budgets[side].pool.pageable = is_pageable(device)
        set_tolerance(&memory.budgets[side])
    return memory


cdef Node* trim(Memory* memory) noexcept nogil:
    cdef Node* node = new_node(&memory.pending, "trim")
    node.trigger = POOL_THREAD
    memory.trims.push_back(node)
    wake_pool_thread(memory)
    return node


cdef void note_progress(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    serve(memory)
    if not memory.trims.empty():
        wake_pool_thread(memory)


cdef void wake_pool_thread(Memory* memory) noexcept nogil:
    if memory.pool_thread_running:
        memory.wakeup.notify_one()
        return
    cdef Failure* failure = start_thread("at-pool", run_pool_thread, memory, &memory.wakeup)
    if failure == NULL:
        memory.pool_thread_running = True
        memory.references += 1
        return
    # Without a thread these would wait for ever.
    failure.seen = True
    while not memory.growing.empty():
        request = memory.growing.front()
        memory.growing.pop_front()
        revoke(request)
        memory.pending.active -= 1
        resolve(request, share_failure(failure))
    for node in memory.trims:
        resolve(node, share_failure(failure))
    memory.trims.clear()
    drop_failure(failure)


cdef void run_pool_thread(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    while not stopping():
        advance()
        start_fencer(memory)
        if hand_back(memory) or review_waiters(memory) or grow(memory):
            continue
        if memory.closed and memory.unfenced == 0:
            if retire(memory):
                break
            continue
        if not (run_trims(memory) or sweep(memory)):
            sleep(&memory.wakeup, time_to_spare(memory))
    memory.pool_thread_running = False
    advance()
    release_memory(memory)


cdef double time_to_spare(Memory* memory) noexcept nogil:
    """Until the next review or sweep. Negative if none is planned."""
    cdef double due = memory.next_review if has_waiters(memory) else 0
    cdef int side
    for side in range(2):
        if memory.budgets[side].next_sweep and (due == 0 or memory.budgets[side].next_sweep < due):
            due = memory.budgets[side].next_sweep
    return max(due - now(), 0.0) if due else -1


cdef bint grow(Memory* memory) noexcept nogil:
    if memory.growing.empty():
        return False
    cdef AllocationRequest* request = memory.growing.front()
    cdef Buffer* buffer = place(memory, request.buffers)
    cdef Failure* failure = NULL
    if buffer != NULL and buffer.block != NULL:
        if not hand_back(memory):
            purge_to_limit(memory, buffer.side)
        return True
    if buffer != NULL:
        failure = add_slab_for(buffer)
        if failure == NULL:
            return True
        revoke(request)

    memory.growing.pop_front()
    if failure != NULL and failure.kind == OUT_OF_MEMORY:
        del failure
        request.refused = True
        enqueue(request)
    else:
        resolve(request, note_if_lost(&memory.pending, failure))
        retry_oldest_refused(&memory.budgets[request.filed_under])  # the driver may have more
    serve(memory)
    leave_active(&memory.pending)
    return True


cdef Failure* add_slab_for(Buffer* buffer) noexcept nogil:
    """Ask the driver for a slab. NULL means "try again": there is a new slab, or idle ones to free first."""
    cdef Memory* memory = buffer.memory
    cdef Budget* budget = &memory.budgets[<int>buffer.side]
    cdef size_t nbytes = make_room(buffer)
    cdef size_t least = (buffer.nbytes + 4095) // 4096 * 4096
    cdef Region region
    if not budget.pool.surplus.empty():
        return NULL
    advance_and_unlock()
    cdef Failure* failure = memory.device.allocate(memory.device, buffer.side, nbytes, &region)
    if failure != NULL and failure.kind == OUT_OF_MEMORY and least < nbytes:
        del failure
        failure = memory.device.allocate(memory.device, buffer.side, least, &region)
    lock()
    if failure == NULL:
        poison(memory.device, buffer.side, &region, 0, region.nbytes)
        add_slab(&budget.pool, region)
    elif failure.kind == OUT_OF_MEMORY:
        shed_slabs(&budget.pool, 0)
        if not budget.pool.surplus.empty():
            del failure
            return NULL
    return failure


cdef bint trim_is_due(Memory* memory) noexcept nogil:
    # A trim waits while earlier work is running, since that may free memory; never for an event or a lease.
    if memory.trims.empty() or memory.unfenced:
        return False
    return memory.pending.active == 0 or all_ended_before(&memory.pending, memory.trims.back().sequence)


cdef void finish_trims(vector[Node*]& trims) noexcept nogil:
    for node in trims:
        resolve(node, NULL)
    trims.clear()


cdef bint run_trims(Memory* memory) noexcept nogil:
    if not trim_is_due(memory):
        return False
    cdef vector[Node*] trims
    trims.swap(memory.trims)  # one that arrives meanwhile may follow more frees
    empty_caches(memory)
    finish_trims(trims)
    return True


cdef bint retire(Memory* memory) noexcept nogil:
    """Give back all that a closed runtime can. False if more came back meanwhile."""
    cdef size_t references = memory.references  # each buffer has one
    cdef Device* device = memory.device
    empty_caches(memory)
    if memory.references != references or memory.unfenced:
        return False
    # While an export keeps a slab the device stays too; its release starts a new pool thread.
    if device != NULL and memory.budgets[0].pool.slabs.empty() and memory.budgets[1].pool.slabs.empty():
        memory.device = NULL
        advance_and_unlock()
        device.destroy(device)
        lock()
    finish_trims(memory.trims)
    return True


cdef void retry_refused(Memory* memory, Budget* budget) noexcept nogil:
    # The oldest, and one more in rotation: a smaller request may succeed, but trying them all would be slow.
    retry_oldest_refused(budget)
    position = budget.refused.upper_bound(memory.last_retried)
    if position == budget.refused.end():
        position = budget.refused.begin()
    if position != budget.refused.end():
        memory.last_retried = dereference(position).first
        allow_retry(dereference(position).second)


cdef bint review_waiters(Memory* memory) noexcept nogil:
    if not has_waiters(memory) or now() < memory.next_review:
        return False
    if expire_one(memory):  # its failure may free memory, so that comes before the next is judged
        return True
    cdef double period = REVIEW_SECONDS if memory.timeout < 0 else min(REVIEW_SECONDS, memory.timeout)
    memory.next_review = now() + max(period, SHORTEST_REVIEW)
    if memory.unreleased or has_work_running_before(memory, oldest_of_all(memory).turn):
        memory.last_progress = now()
    review_priority(memory)
    retry_refused(memory, &memory.budgets[0])
    retry_refused(memory, &memory.budgets[1])
    serve(memory)
    serve_excused(memory)
    return True
