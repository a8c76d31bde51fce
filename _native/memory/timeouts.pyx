"""Fails a waiter when no memory has come back to its pool for `memory_timeout`, and none is on its way."""

from aiotensor._native.core.deferred_release cimport note_stall
from aiotensor._native.core.graph cimport OPERATION, STREAM, Node, resolve
from aiotensor._native.core.threads cimport now
from aiotensor._native.memory.accounts cimport CERTAIN, LIKELY, AllocationRequest, Budget, fits
from aiotensor._native.memory.oom cimport timed_out


cdef bint has_a_waiter(Memory* memory, Node* function) noexcept nogil:
    cdef int side
    for side in range(2):
        for entry in memory.budgets[side].waiting:
            if entry.second.thread == function.thread:
                return True
    return False


cdef bint has_work_running_before(Memory* memory, uint64_t turn) noexcept nogil:
    # Not a lease, nor a function of rt.run that has asked for memory: either may be waiting for the waiter.
    for node in memory.pending.work:
        if node.sequence >= turn:
            break
        if node.role == STREAM or node.role == OPERATION and node.unmet == 0:
            if node.thread == 0 or not has_a_waiter(memory, node):
                return True
    return False


cdef AllocationRequest* first_without_room(Budget* budget, int side) noexcept nogil:
    """Those before it only wait their turn, or for the other pool."""
    cdef AllocationRequest* request
    for entry in budget.waiting:
        request = entry.second
        if request.held and not request.deferred:
            if request.refused or not fits(budget, request.needs.nbytes[side]):
                return request
    return NULL


cdef bint expire_one(Memory* memory) noexcept nogil:
    cdef double since
    cdef int side
    for side in range(2):
        budget = &memory.budgets[side]
        request = first_without_room(budget, side)
        if request == NULL or memory.unreleased:
            continue
        if budget.bytes_by_outlook[<int>CERTAIN] or budget.bytes_by_outlook[<int>LIKELY]:
            if has_work_running_before(memory, request.turn):
                request.last_expected = now()
                continue
        since = max(request.since, request.last_expected, budget.last_return)
        note_stall(since, memory.timeout)
        if 0 <= memory.timeout <= now() - since:
            resolve(request, timed_out(request, side))
            return True
    return False
