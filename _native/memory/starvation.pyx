"""Keeps a stream of later requests from starving a waiter.

Small requests can pass a large one for ever, if each takes the room that the last has just given back. We
call a buffer that was granted ahead of a waiter a *passer*. Once passers are all that a waiter lacks, it
becomes the *claimant*: later requests wait behind it while the passers come back. The claim lapses after an
interval in which none does. Those that are left then count as long-lived, and no waiter waits for them again.

Whoever holds a passer may need more memory before giving it back, as inside a lease. So half way through that
interval such callers are excused from waiting.
"""

from cython.operator cimport dereference

from aiotensor._native.core.threads cimport now
from aiotensor._native.memory.accounts cimport (
    OWNED,
    Budget,
    Holdings,
    Priority,
    available,
    intervals_since,
    oldest_waiter,
)
from aiotensor._native.memory.forecast cimport room_for
from aiotensor._native.memory.ledger cimport (
    Amount,
    Entry,
    add_plain,
    first_below,
    last_plain,
    remove_entry,
    total_from,
)


cdef void note_grant(Buffer* buffer, uint64_t turn, uintptr_t caller) noexcept nogil:
    cdef Budget* budget = &buffer.memory.budgets[<int>buffer.side]
    if budget.waiting.empty() or oldest_waiter(budget).turn >= turn:
        return
    buffer.passer_entry = add_plain(&budget.passers, turn, buffer.nbytes, buffer)
    buffer.caller = caller
    buffer.is_kept = True
    cdef Holdings* holdings = &buffer.memory.priority.holdings[caller]
    holdings.count += 1
    holdings.kept += 1
    if buffer.outlook != OWNED:
        note_release(buffer)


cdef void note_release(Buffer* buffer) noexcept nogil:
    if not buffer.is_kept:
        return
    buffer.is_kept = False
    cdef Holdings* holdings = &buffer.memory.priority.holdings[buffer.caller]
    holdings.kept -= 1
    holdings.last_use = max(holdings.last_use, buffer.last_use)


cdef void forget_passer(Buffer* buffer) noexcept nogil:
    remove_entry(&buffer.memory.budgets[<int>buffer.side].passers, &buffer.passer_entry)
    note_release(buffer)
    cdef Holdings* holdings = &buffer.memory.priority.holdings[buffer.caller]
    holdings.count -= 1
    if holdings.count == 0:
        buffer.memory.priority.holdings.erase(buffer.caller)


cdef void note_return(Buffer* buffer) noexcept nogil:
    cdef Priority* priority = &buffer.memory.priority
    # Only what was granted before the claim counts as progress, so every claim comes to an end.
    if priority.claimant != NULL and priority.claimant.needs.nbytes[<int>buffer.side]:
        if buffer.passer_entry.position <= priority.newest_passer:
            priority.last_progress = now()
    forget_passer(buffer)


cdef bint note_end(AllocationRequest* request) noexcept nogil:
    if request.memory.priority.claimant != request:
        return False
    request.memory.priority.claimant = NULL
    return True


cdef AllocationRequest* candidate(Memory* memory, int side) noexcept nogil:
    """The oldest waiter that would be served if the buffers that passed it came back."""
    cdef Budget* budget = &memory.budgets[side]
    # need <= available + passers after it; or, as the ledger has it, need + passers before it <= this.
    cdef Amount most = total_from(&budget.passers, 0) + available(budget)
    cdef Entry* entry = first_below(&budget.passers, most + 1, 0)
    if entry == NULL:
        return NULL
    cdef AllocationRequest* request = <AllocationRequest*>entry.owner
    cdef Amount passed = total_from(&budget.passers, request.turn)
    if passed == 0 or room_for(memory, side, request.turn) + passed < <Amount>request.needs.nbytes[side]:
        return NULL
    # A claim holds everybody up, so it is for a wait that has lasted, in a pool whose memory is moving.
    if intervals_since(request.since) < 0.5 or intervals_since(budget.last_return) >= 1:
        return NULL
    return request


cdef void choose_claimant(Memory* memory) noexcept nogil:
    cdef Priority* priority = &memory.priority
    cdef int side
    for side in range(2):
        request = candidate(memory, side)
        if request != NULL and (priority.claimant == NULL or request.turn < priority.claimant.turn):
            priority.claimant = request
            priority.newest_passer = last_plain(&memory.budgets[side].passers).position
            priority.last_progress = now()
            priority.excuses = False


cdef void review_priority(Memory* memory) noexcept nogil:
    cdef Priority* priority = &memory.priority
    cdef int side
    if priority.claimant == NULL:
        choose_claimant(memory)
    elif intervals_since(priority.last_progress) >= 0.5 and not priority.excuses:
        priority.excuses = True
    elif intervals_since(priority.last_progress) >= 1:
        priority.claimant = NULL
        for side in range(2):
            while last_plain(&memory.budgets[side].passers) != NULL:
                forget_passer(<Buffer*>last_plain(&memory.budgets[side].passers).owner)


cdef bint is_behind_claimant(Memory* memory, int side, uint64_t turn) noexcept nogil:
    cdef AllocationRequest* claimant = memory.priority.claimant
    return claimant != NULL and claimant.turn < turn and claimant.needs.nbytes[side] != 0


cdef bint is_excused(Priority* priority, uint64_t turn, uintptr_t caller) noexcept nogil:
    found = priority.holdings.find(caller)
    if not priority.excuses or found == priority.holdings.end():
        return False
    # A passer that has been given up still cannot come back before the calls that use it have run.
    return dereference(found).second.kept or turn <= dereference(found).second.last_use


cdef bint is_held_back(Memory* memory, int side, uint64_t turn, uintptr_t caller) noexcept nogil:
    return is_behind_claimant(memory, side, turn) and not is_excused(&memory.priority, turn, caller)
