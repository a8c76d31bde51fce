"""A buffer's life: requested, granted, shared by reference count, and returned to its pool.

admission.pyx decides whose turn it is, and placement.pyx finds the block.
"""

from cython.operator cimport dereference
from libc.stdint cimport uintptr_t
from libcpp.unordered_set cimport unordered_set

from aiotensor._native.core.deferred_release cimport (
    drop_failure,
    hasten_releases,
    release_later,
    releases_are_due,
)
from aiotensor._native.core.failure cimport CLOSED, Failure, new_failure, share_failure
from aiotensor._native.core.graph cimport (
    ALLOCATION,
    AS_OWN,
    POOL_CHANGED,
    SUPPLY,
    advance,
    depend,
    observe,
    register_node,
    release,
    resolve,
)
from aiotensor._native.core.threads cimport generation, now
from aiotensor._native.memory.accounts cimport CERTAIN, OWNED, Needs, all_fits, has_waiters, this_thread
from aiotensor._native.memory.admission cimport (
    add_waiter,
    allow_retry,
    file_waiter,
    may_have,
    next_excused,
    next_to_serve,
    remove_waiter,
)
from aiotensor._native.memory.forecast cimport outlook_of, set_outlook
from aiotensor._native.memory.placement cimport place, unplace
from aiotensor._native.memory.starvation cimport note_end, note_grant, note_release, note_return

ctypedef Memory* MemoryPointer

cdef unordered_set[MemoryPointer]* waited_for = new unordered_set[MemoryPointer]()


cdef void release_memory(Memory* memory) noexcept nogil:
    memory.references -= 1
    if memory.references == 0:
        drop_failure(memory.pending.refusal)
        drop_failure(memory.pending.lost)
        for node in memory.pending.others:  # joins that still wait for another runtime's work
            node.pending = NULL
        del memory


cdef Buffer* new_buffer(Memory* memory, Side side, size_t nbytes, uint64_t tensor_id) noexcept nogil:
    cdef Buffer* buffer = new Buffer()
    buffer.memory = memory
    buffer.side = side
    buffer.nbytes = nbytes
    buffer.tensor_id = tensor_id
    buffer.present = nbytes == 0
    buffer.references = 1
    memory.references += 1
    return buffer


# Giving memory back

cdef void expect_return(Buffer* buffer, bint may_stay) noexcept nogil:
    buffer.may_stay = may_stay
    if buffer.block != NULL or buffer.request != NULL:
        note_release(buffer)
        set_outlook(buffer, outlook_of(buffer))
        serve(buffer.memory)


cdef void cancel_return(Buffer* buffer) noexcept nogil:
    buffer.may_stay = False
    set_outlook(buffer, OWNED)
    serve(buffer.memory)


cdef void release_buffer(Buffer* buffer) noexcept nogil:
    buffer.references -= 1
    if buffer.memory.generation != generation():
        return
    if buffer.references == 0:
        dispose(buffer)
    else:
        review_outlook(buffer)


cdef inline void review_outlook(Buffer* buffer) noexcept nogil:
    if buffer.outlook != OWNED and buffer.outlook != outlook_of(buffer):
        expect_return(buffer, buffer.may_stay)


cdef void dispose(Buffer* buffer) noexcept nogil:
    cdef Memory* memory = buffer.memory
    if buffer.streams.empty():
        recycle(buffer)
        return
    # A consumer has let go, but kernels that it queued may not have run yet.
    memory.behind_streams.push_back(buffer)
    memory.fencer_wakeup.notify_one()
    memory.unfenced += 1
    memory.wake_pool_thread(memory)
    if buffer.outlook != CERTAIN:  # it may have come straight from its storage
        expect_return(buffer, False)


cdef void recycle(Buffer* buffer) noexcept nogil:
    cdef Memory* memory = buffer.memory
    cdef Budget* budget = &memory.budgets[<int>buffer.side]
    if buffer.outlook != OWNED:
        set_outlook(buffer, OWNED)
    if buffer.block != NULL:
        uncharge(buffer)
        observe(&memory.pending, POOL_CHANGED, NULL, NULL)
        if not budget.waiting.empty():
            budget.last_return = now()
            retry_oldest_refused(budget)
            serve(memory)
        if memory.closed:
            memory.wake_pool_thread(memory)
    release_borrowed(buffer.owner)
    del buffer
    release_memory(memory)


cdef void release_borrowed(PyObject* borrowed) noexcept nogil:
    """Have Python drop an object. It may be all that holds an export whose memory somebody awaits."""
    if borrowed == NULL:
        return
    release_later(borrowed)
    for memory in waited_for[0]:
        expect_release(memory)


cdef void expect_release(Memory* memory) noexcept nogil:
    if memory.exports and memory.generation == generation():
        memory.unreleased += 1
        memory.references += 1
        hasten_releases(after_release, memory)


cdef void after_release(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    if memory.generation == generation():
        memory.unreleased -= 1
        serve(memory)
        advance()
        release_memory(memory)


# Granting

cdef void charge(Memory* memory, vector[Buffer*]& buffers, uint64_t turn, uintptr_t caller) noexcept nogil:
    cdef Budget* budget
    for buffer in buffers:
        budget = &memory.budgets[<int>buffer.side]
        budget.in_use += buffer.nbytes
        budget.peak = max(budget.peak, budget.in_use)
        if not budget.waiting.empty():
            note_grant(buffer, turn, caller)
    observe(&memory.pending, POOL_CHANGED, NULL, NULL)


cdef void uncharge(Buffer* buffer) noexcept nogil:
    buffer.memory.budgets[<int>buffer.side].in_use -= buffer.nbytes
    if buffer.passer_entry != NULL:
        note_return(buffer)
    if buffer.block != NULL:
        unplace(buffer)


cdef void revoke(AllocationRequest* request) noexcept nogil:
    for buffer in request.buffers:
        uncharge(buffer)


cdef void send_to_pool_thread(AllocationRequest* request) noexcept nogil:
    request.memory.growing.push_back(request)
    request.memory.pending.active += 1
    request.memory.wake_pool_thread(request.memory)


cdef void grant(AllocationRequest* request) noexcept nogil:
    dequeue(request)
    charge(request.memory, request.buffers, request.turn, request.caller)
    if place(request.memory, request.buffers) == NULL:
        resolve(request, NULL)
    else:
        send_to_pool_thread(request)


cdef void serve(Memory* memory) noexcept nogil:
    cdef AllocationRequest* request
    while has_waiters(memory) and memory.pending.refusal == NULL:
        request = next_to_serve(memory)
        if request == NULL:
            break
        grant(request)


cdef void serve_excused(Memory* memory) noexcept nogil:
    cdef AllocationRequest* request
    cdef int side
    for side in range(2):
        request = next_excused(memory, side, 0)
        while request != NULL:
            grant(request)
            request = next_excused(memory, side, request.turn + 1)


cdef void retry_oldest_refused(Budget* budget) noexcept nogil:
    if not budget.refused.empty():
        allow_retry(dereference(budget.refused.begin()).second)


# Requests

cdef inline bint is_wanted(Memory* memory, Buffer* buffer) noexcept nogil:
    return not buffer.present and buffer.request == NULL and buffer.memory == memory


cdef Needs needs_of(Memory* memory, vector[Buffer*]& buffers) noexcept nogil:
    cdef Needs needs
    needs.nbytes[0] = needs.nbytes[1] = 0
    for buffer in buffers:
        if is_wanted(memory, buffer):
            needs.nbytes[<int>buffer.side] += buffer.nbytes
    return needs


cdef bint would_wait(Memory* memory, vector[Buffer*]& buffers) noexcept nogil:
    """Whether it does not fit, or would pass a waiter, which a request that can do without never does."""
    cdef Needs needs = needs_of(memory, buffers)
    cdef int side
    for side in range(2):
        if needs.nbytes[side] and not memory.budgets[side].waiting.empty():
            return True
    return not all_fits(memory, needs)


cdef void enqueue(AllocationRequest* request) noexcept nogil:
    cdef Memory* memory = request.memory
    if memory.pending.refusal != NULL:
        resolve(request, share_failure(memory.pending.refusal))
        return
    request.held = True
    cdef bint is_first = waited_for.insert(memory).second
    if is_first and releases_are_due():
        expect_release(memory)
    add_waiter(request)
    observe(&memory.pending, POOL_CHANGED, NULL, NULL)
    if is_first or not memory.pool_thread_running:
        memory.wake_pool_thread(memory)  # it reviews the waiters for as long as there are any


cdef bint dequeue(AllocationRequest* request) noexcept nogil:
    request.held = False
    cdef bint was_waiting = remove_waiter(request)
    if was_waiting and not has_waiters(request.memory):
        waited_for.erase(request.memory)
    return was_waiting


cdef void end_request(Node* node) noexcept nogil:
    cdef AllocationRequest* request = <AllocationRequest*>node
    cdef bint held_others_up = dequeue(request) | note_end(request)
    for buffer in request.buffers:
        buffer.request = NULL
        if not buffer.present:  # it got nothing, so nothing will come back
            set_outlook(buffer, OWNED)
    for buffer in request.buffers:
        release_buffer(buffer)
    if held_others_up:
        serve(request.memory)


cdef void destroy_request(Node* node) noexcept nogil:
    cdef AllocationRequest* request = <AllocationRequest*>node
    del request


cdef bint request_buffers(Memory* memory, vector[Buffer*]& buffers, Node* node, bint deferred) noexcept nogil:
    cdef vector[Buffer*] wanted
    cdef Needs needs = needs_of(memory, buffers)
    for buffer in buffers:
        if is_wanted(memory, buffer):
            wanted.push_back(buffer)
        elif buffer.request != NULL:
            depend(node, buffer.request, SUPPLY)
    if not deferred:  # another part of the same tensor may be what an earlier operation waits to write
        resume_requests(buffers)
    if wanted.empty():
        return False

    cdef bint allowed = not deferred and may_have(memory, needs, node.sequence, node.caller)
    if allowed:
        charge(memory, wanted, node.sequence, node.caller)
        if place(memory, wanted) == NULL:
            return False

    cdef AllocationRequest* request = new AllocationRequest()
    register_node(request, &memory.pending, "memory", False)
    request.role = ALLOCATION
    request.caller = node.caller
    request.thread = this_thread()
    request.shortages = not allowed
    request.deferred = deferred
    request.on_end = end_request
    request.destroy = destroy_request
    request.memory = memory
    request.needs = needs
    request.turn = node.sequence
    request.since = now()
    for buffer in wanted:
        buffer.request = request
        request.buffers.push_back(retain_buffer(buffer))
    depend(node, request, SUPPLY | AS_OWN)
    if allowed:
        send_to_pool_thread(request)
    else:
        enqueue(request)
    release(request)
    return not allowed


cdef void resume_requests(vector[Buffer*]& buffers) noexcept nogil:
    cdef AllocationRequest* request
    for buffer in buffers:
        request = buffer.request
        if request == NULL or not (request.deferred and request.held):
            continue
        request.deferred = False
        if may_have(request.memory, request.needs, request.turn, request.caller):
            grant(request)
        else:
            file_waiter(request)


cdef void reconsider(Buffer* buffer) noexcept nogil:
    """Drop the request for `buffer` if all who wanted it have withdrawn."""
    if buffer.request == NULL or not buffer.request.held:
        return
    for edge in buffer.request.dependents:
        if not edge.node.withdrawn:
            return
    cdef Failure* failure = new_failure(CLOSED, b"the request for memory was withdrawn")
    failure.seen = True
    resolve(buffer.request, failure)
