"""Decides which requests get memory at a limit, and in what order.

The rule. A request is granted whole or not at all. One that fits now may pass the earlier waiters if each of
them will still fit beside it once the calls before that waiter have ended (forecast.pyx). Waiters from the
first one that will not fit even then have no such claim. Either way it may have to wait behind one waiter
that has been passed for too long (starvation.pyx).

A request is *deferred* while its operation follows one that waits for memory. It is a waiter, but is not
served: that memory would lie idle, and might be what another task needs before it frees the first.

A program that fits when run one call at a time cannot deadlock. Take its oldest waiter. The calls before it
have their memory and depend only on earlier calls, so they end. What is in use then is what the serial run
has in use at that call, beside which the waiter fits, and what has passed it, which the rule kept within its
slack. So it is served, and the next waiter is the oldest.

Nobody waits in vain. The user's code can make an earlier call depend on a later one, by allocating inside a
lease or before setting an event. Such a request waits only if it does not fit, if it would take room that an
earlier waiter is about to get, or behind the claimant, which lasts only while memory keeps coming back.

The cost is logarithmic. A grant or a return changes the slack of every later waiter, but slack is a running
total in a `Ledger`, so that is one update. The room that a request may take only shrinks with its turn, so
the next one to serve is the oldest whose size is within a bound: one search, repeated only when the bound
drops. A waiter for both pools is searched for only in the one that it last lacked. If the pools take turns at
being full, all such waiters would change sides each time; so a search moves only a few, and the pool thread's
review finds whoever it has overlooked.
"""

from cython.operator cimport dereference, preincrement

from aiotensor._native.memory.accounts cimport Budget, available, fits
from aiotensor._native.memory.forecast cimport forecast_waiter, forget_waiter, room_for
from aiotensor._native.memory.ledger cimport Amount, Entry, add_searchable, first_below, remove_entry
from aiotensor._native.memory.starvation cimport is_behind_claimant, is_held_back

cdef enum:
    MOST_REFILED = 8  # by one search


cdef bint may_take(Memory* memory, int side, size_t nbytes, uint64_t turn, uintptr_t caller) noexcept nogil:
    if nbytes == 0:
        return True
    if not fits(&memory.budgets[side], nbytes):
        return False
    if memory.budgets[side].waiting.empty():
        return True
    if is_held_back(memory, side, turn, caller):
        return False
    return <Amount>nbytes <= room_for(memory, side, turn)


cdef bint may_have(Memory* memory, Needs needs, uint64_t turn, uintptr_t caller) noexcept nogil:
    return (
        may_take(memory, 0, needs.nbytes[0], turn, caller)
        and may_take(memory, 1, needs.nbytes[1], turn, caller)
    )


cdef void unfile(AllocationRequest* request) noexcept nogil:
    cdef Budget* budget = &request.memory.budgets[request.filed_under]
    remove_entry(&budget.sizes, &request.size_entry)
    remove_entry(&budget.passers, &request.claim_entry)


cdef void file_under(AllocationRequest* request, int side) noexcept nogil:
    cdef Budget* budget = &request.memory.budgets[side]
    cdef size_t nbytes = request.needs.nbytes[side]
    unfile(request)
    request.filed_under = side
    request.claim_entry = add_searchable(&budget.passers, request.turn, 0, nbytes, request)
    if not request.refused:
        request.size_entry = add_searchable(&budget.sizes, request.turn, 0, nbytes, request)


cdef void add_waiter(AllocationRequest* request) noexcept nogil:
    cdef Budget* budget
    cdef int side
    for side in range(2):
        budget = &request.memory.budgets[side]
        if request.needs.nbytes[side]:
            budget.waiting[request.turn] = request
            if request.refused:
                budget.refused[request.turn] = request
    request.is_waiter = True
    forecast_waiter(request)
    if not request.deferred:
        file_waiter(request)


cdef void file_waiter(AllocationRequest* request) noexcept nogil:
    cdef size_t on_host = request.needs.nbytes[0], on_device = request.needs.nbytes[1]
    cdef bint lacks_device = not may_take(request.memory, 1, on_device, request.turn, request.caller)
    file_under(request, on_host == 0 or lacks_device)


cdef bint remove_waiter(AllocationRequest* request) noexcept nogil:
    if not request.is_waiter:
        return False
    request.is_waiter = False
    cdef int side
    for side in range(2):
        request.memory.budgets[side].waiting.erase(request.turn)
        request.memory.budgets[side].refused.erase(request.turn)
    forget_waiter(request)
    unfile(request)
    return True


cdef void allow_retry(AllocationRequest* request) noexcept nogil:
    request.refused = False
    request.memory.budgets[0].refused.erase(request.turn)
    request.memory.budgets[1].refused.erase(request.turn)
    file_under(request, request.filed_under)


cdef AllocationRequest* next_on_side(Memory* memory, int side) noexcept nogil:
    cdef Budget* budget = &memory.budgets[side]
    cdef Amount room = available(budget)
    cdef AllocationRequest* request
    cdef Entry* entry = first_below(&budget.sizes, room + 1, 0)
    cdef int refiled = 0
    while entry != NULL and refiled < MOST_REFILED and not is_behind_claimant(memory, side, entry.position):
        request = <AllocationRequest*>entry.owner
        room = room_for(memory, side, request.turn)
        if request.held and <Amount>request.needs.nbytes[side] <= room:  # not held: it has just failed
            if may_take(memory, 1 - side, request.needs.nbytes[1 - side], request.turn, request.caller):
                return request
            file_under(request, 1 - side)
            refiled += 1
        entry = first_below(&budget.sizes, room + 1, request.turn + 1)
    return NULL


cdef AllocationRequest* next_to_serve(Memory* memory) noexcept nogil:
    cdef AllocationRequest* request = next_on_side(memory, 0)
    return request if request != NULL else next_on_side(memory, 1)


cdef bint is_within(Needs needs, Amount* rooms) noexcept nogil:
    return <Amount>needs.nbytes[0] <= rooms[0] and <Amount>needs.nbytes[1] <= rooms[1]


cdef AllocationRequest* next_excused(Memory* memory, int side, uint64_t turn) noexcept nogil:
    cdef bint excuses = memory.priority.claimant != NULL and memory.priority.excuses
    if not excuses and memory.budgets[1 - side].waiting.empty():
        return NULL
    cdef AllocationRequest* request
    cdef Amount rooms[2]  # no later waiter may take more
    cdef int each
    for each in range(2):
        rooms[each] = available(&memory.budgets[each])
    position = memory.budgets[side].waiting.lower_bound(turn)
    while position != memory.budgets[side].waiting.end():
        request = dereference(position).second
        preincrement(position)
        if not request.held or request.refused or request.deferred or not is_within(request.needs, rooms):
            continue
        if is_held_back(memory, side, request.turn, request.caller):
            continue
        if may_have(memory, request.needs, request.turn, request.caller):
            return request
        for each in range(2):
            rooms[each] = max(room_for(memory, each, request.turn), <Amount>0)
    return NULL
