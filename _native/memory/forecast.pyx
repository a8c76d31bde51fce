"""How much room each waiter will have once all the calls before it have ended.

A waiter's slack is what is available now, plus what earlier calls will give back, less what it and the
waiters before it need. A budget's `forecast` lists those amounts in call order, so slack is a running total.
admission.pyx explains what it is for.

Some returns are guesses, since an export may outlive its tensor and a move may fail (see `Outlook`). A wrong
guess can deadlock a program that fits serially only if a call after the waiter gives up memory that has not
come back yet: otherwise the waiter and whoever passes it are both alive in the serial run, and so fit
together. Only then is the forecast "in doubt".

In doubt, a waiter first claims all the room that any mix of outcomes could make it need. That could hold up a
lease for good, so the claim lapses. Then a request need only be harmless for each outlook, if the memory up
to that one comes back and the rest does not.
"""

from aiotensor._native.core.threads cimport now
from aiotensor._native.memory.accounts cimport (
    CERTAIN,
    LIKELY,
    OWNED,
    UNLIKELY,
    Budget,
    available,
    intervals_since,
    oldest_of_all,
    oldest_waiter,
)
from aiotensor._native.memory.ledger cimport (
    Entry,
    add_plain,
    add_searchable,
    first_below,
    last_plain,
    lowest_before,
    remove_entry,
)


cdef inline uint64_t start_of(uint64_t turn) noexcept nogil:
    return 2 * turn  # a call takes its memory at this position, and gives memory back at the next


cdef void forecast_waiter(AllocationRequest* request) noexcept nogil:
    cdef int side
    for side in range(2):
        if request.needs.nbytes[side]:
            request.forecast_entries[side] = add_searchable(
                &request.memory.budgets[side].forecast, start_of(request.turn),
                -<Amount>request.needs.nbytes[side], 0, request,
            )


cdef void forget_waiter(AllocationRequest* request) noexcept nogil:
    cdef int side
    for side in range(2):
        remove_entry(&request.memory.budgets[side].forecast, &request.forecast_entries[side])


cdef Outlook outlook_of(Buffer* buffer) noexcept nogil:
    if buffer.exports and buffer.exports == buffer.references:
        return UNLIKELY
    return LIKELY if buffer.may_stay or buffer.exports > buffer.leases else CERTAIN


cdef void set_outlook(Buffer* buffer, Outlook outlook) noexcept nogil:
    cdef Budget* budget = &buffer.memory.budgets[<int>buffer.side]
    # The task that awaited its last call may drop the export in a moment, as it does the array of a lease.
    # That is progress only for later waiters, or else traffic could keep a stuck one's claim alive.
    if outlook == UNLIKELY and budget.waiting.upper_bound(buffer.last_use) != budget.waiting.end():
        buffer.memory.last_progress = now()
    if buffer.outlook != OWNED:
        budget.bytes_by_outlook[<int>buffer.outlook] -= buffer.nbytes
        remove_entry(&budget.forecast, &buffer.forecast_entry)
    buffer.outlook = outlook
    if outlook != OWNED:
        budget.bytes_by_outlook[<int>outlook] += buffer.nbytes
        buffer.forecast_entry = add_plain(
            &budget.forecast, start_of(buffer.last_use) + 1, buffer.nbytes * (outlook != UNLIKELY), buffer
        )


cdef Amount opening_balance(Budget* budget, Outlook counted) noexcept nogil:
    """What to add to the forecast's running total to get a slack, if memory up to `counted` comes back."""
    cdef Amount balance = available(budget)
    if counted == CERTAIN:  # once the driver has refused, what the limit leaves may not exist
        return (balance if budget.refused.empty() else 0) - <Amount>budget.bytes_by_outlook[<int>LIKELY]
    return balance + <Amount>budget.bytes_by_outlook[<int>UNLIKELY] if counted == UNLIKELY else balance


cdef uint64_t horizon(Memory* memory, uint64_t turn, Outlook counted) noexcept nogil:
    """Where the waiters that a request must respect end: at its turn, or at the first that will not fit."""
    cdef uint64_t position = start_of(turn)
    cdef Entry* stuck
    cdef int side
    for side in range(2):
        budget = &memory.budgets[side]
        stuck = first_below(&budget.forecast, -opening_balance(budget, counted), 0)
        if stuck != NULL:
            position = min(position, stuck.position)
    return position


cdef Amount least_slack(Budget* budget, uint64_t position, Outlook counted) noexcept nogil:
    return opening_balance(budget, counted) + lowest_before(&budget.forecast, position)


cdef bint is_in_doubt(Memory* memory, AllocationRequest* oldest) noexcept nogil:
    cdef bint guesses = False, later_returns = False
    cdef Entry* last
    cdef int side
    for side in range(2):
        budget = &memory.budgets[side]
        last = last_plain(&budget.forecast)
        guesses |= opening_balance(budget, CERTAIN) != opening_balance(budget, UNLIKELY)
        later_returns |= last != NULL and last.position > start_of(oldest.turn)
    return guesses and later_returns


cdef Amount room_for(Memory* memory, int side, uint64_t turn) noexcept nogil:
    cdef Budget* budget = &memory.budgets[side]
    cdef Amount room = available(budget)
    if budget.waiting.empty() or oldest_waiter(budget).turn >= turn:
        return room
    cdef AllocationRequest* oldest = oldest_of_all(memory)
    room = min(room, least_slack(budget, horizon(memory, turn, LIKELY), LIKELY))
    if not is_in_doubt(memory, oldest):
        return room
    if intervals_since(oldest.since) < 1:
        return min(room, least_slack(budget, horizon(memory, turn, UNLIKELY), CERTAIN))
    if intervals_since(memory.last_progress) < 1:
        room = min(room, least_slack(budget, horizon(memory, turn, UNLIKELY), UNLIKELY))
    return min(room, least_slack(budget, horizon(memory, turn, CERTAIN), CERTAIN))
