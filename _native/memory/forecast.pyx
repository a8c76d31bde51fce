"""How much room each waiter will have once all the calls before it have ended.

A waiter's slack is what is available now, plus what earlier calls will give back, less what it and the
waiters before it need. A budget's `forecast` lists those amounts in call order, so slack is a running total.
admission.pyx explains what it is for.

An export is outside the runtime's control, so some returns are guesses (see `Outlook`). A wrong guess can
deadlock a program that fits serially only if a call after the waiter gives up memory that has not come back
yet: otherwise the waiter and whoever passes it are both alive in the serial run, and so fit together. Only
then is the forecast "in doubt", and a request must be harmless however the guesses turn out. So that doubt
seldom holds a lease up for long, after `DOUBT_SECONDS` just three outcomes count: none returns, the likely
ones do, all do.

Memory that only exports hold can return with a call only if that call is a *keeper*: one that has a function,
a wrap, or an array on memory that is not NumPy's. An export may also outlive its last call by a moment, as a
variable of the task that awaited it; the array of a lease does. At all other times that memory is sure to
stay.
"""

from aiotensor._native.core.graph cimport all_ended_before
from aiotensor._native.core.threads cimport now
from aiotensor._native.memory.accounts cimport (
    CERTAIN,
    LIKELY,
    OWNED,
    UNLIKELY,
    Budget,
    all_fits,
    available,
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

cdef double DOUBT_SECONDS = 0.5

# These are of every runtime, since one may borrow another's export.
cdef size_t keepers = 0
cdef double last_let_go = 0  # when a call last ended and may have left an export in a variable


cdef enum Estimate:
    WORST
    EXPECTED
    BEST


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
    remove_entry(&budget.forecast, &buffer.forecast_entry)
    budget.likely += buffer.nbytes * (outlook == LIKELY) - buffer.nbytes * (buffer.outlook == LIKELY)
    budget.unlikely += buffer.nbytes * (outlook == UNLIKELY) - buffer.nbytes * (buffer.outlook == UNLIKELY)
    if outlook == OWNED and buffer.outlook != OWNED:
        buffer.caller = 0  # starvation.pyx has stopped counting it as its caller's
    if outlook == UNLIKELY and buffer.outlook in (CERTAIN, LIKELY):
        note_letting_go(buffer.memory, buffer.last_use)
    buffer.outlook = outlook
    if outlook != OWNED:
        buffer.forecast_entry = add_plain(
            &budget.forecast, start_of(buffer.last_use) + 1, buffer.nbytes * (outlook != UNLIKELY), buffer
        )


cdef void add_keeper() noexcept nogil:
    global keepers
    keepers += 1


cdef void remove_keeper() noexcept nogil:
    global keepers, last_let_go
    keepers -= 1
    last_let_go = now()


cdef void note_letting_go(Memory* memory, uint64_t turn) noexcept nogil:
    global last_let_go
    last_let_go = now()
    cdef AllocationRequest* oldest = oldest_of_all(memory)
    if oldest == NULL or turn < oldest.turn:  # or else later traffic could keep a stuck waiter in doubt
        memory.last_let_go = last_let_go


cdef inline bint is_recent(double time) noexcept nogil:
    return now() - time < DOUBT_SECONDS


cdef Amount unlikely_returns(Memory* memory, Budget* budget) noexcept nogil:
    # What a keeper held may yet have to pass a fence, and to be dropped by Python.
    if budget.unlikely and (keepers or memory.unfenced or memory.unreleased or is_recent(last_let_go)):
        return budget.unlikely
    return 0


cdef Amount opening_balance(Memory* memory, Budget* budget, Estimate estimate) noexcept nogil:
    """What to add to the forecast's running total to get a slack."""
    cdef Amount balance = available(budget)
    if estimate == WORST:  # once the driver has refused, what the limit leaves may not exist
        return (balance if budget.refused.empty() else 0) - <Amount>budget.likely
    return balance + unlikely_returns(memory, budget) if estimate == BEST else balance


cdef uint64_t horizon(Memory* memory, uint64_t turn, Estimate estimate) noexcept nogil:
    """Where the waiters that a request must respect end: at its turn, or at the first that will not fit."""
    cdef uint64_t position = start_of(turn)
    cdef Entry* stuck
    cdef int side
    for side in range(2):
        stuck = first_below(
            &memory.budgets[side].forecast, -opening_balance(memory, &memory.budgets[side], estimate), 0
        )
        if stuck != NULL:
            position = min(position, stuck.position)
    return position


cdef Amount least_slack(Memory* memory, Budget* budget, uint64_t position, Estimate estimate) noexcept nogil:
    return opening_balance(memory, budget, estimate) + lowest_before(&budget.forecast, position)


cdef AllocationRequest* oldest_of_all(Memory* memory) noexcept nogil:
    cdef AllocationRequest* host = oldest_waiter(&memory.budgets[0])
    cdef AllocationRequest* device = oldest_waiter(&memory.budgets[1])
    return host if device == NULL or host != NULL and host.turn < device.turn else device


cdef bint is_known_stuck(AllocationRequest* request) noexcept nogil:
    cdef Memory* memory = request.memory
    if not all_ended_before(&memory.pending, request.turn) or memory.unfenced or memory.unreleased:
        return False
    if (memory.budgets[0].unlikely or memory.budgets[1].unlikely) and is_recent(memory.last_let_go):
        return False
    return request.refused or not all_fits(memory, request.needs)


cdef bint is_in_doubt(Memory* memory, AllocationRequest* oldest) noexcept nogil:
    cdef bint guesses = False, later_returns = False
    cdef Budget* budget
    cdef Entry* last
    cdef int side
    for side in range(2):
        budget = &memory.budgets[side]
        last = last_plain(&budget.forecast)
        guesses |= budget.likely != 0 or unlikely_returns(memory, budget) != 0 or not budget.refused.empty()
        later_returns |= last != NULL and last.position > start_of(oldest.turn)
    return guesses and later_returns and not is_known_stuck(oldest)


cdef Amount room_for(Memory* memory, int side, uint64_t turn) noexcept nogil:
    cdef Budget* budget = &memory.budgets[side]
    cdef Amount room = available(budget)
    if budget.waiting.empty() or oldest_waiter(budget).turn >= turn:
        return room
    cdef AllocationRequest* oldest = oldest_of_all(memory)
    if not is_in_doubt(memory, oldest):
        return min(room, least_slack(memory, budget, horizon(memory, turn, EXPECTED), EXPECTED))
    if is_recent(oldest.since):
        return min(room, least_slack(memory, budget, horizon(memory, turn, BEST), WORST))
    cdef Estimate estimate
    for estimate in range(WORST, <int>BEST + 1):
        room = min(room, least_slack(memory, budget, horizon(memory, turn, estimate), estimate))
    return room
