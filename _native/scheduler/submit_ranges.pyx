"""Plans syncs, waits and marks of a view that is several ranges of its storage."""

from aiotensor._native.core.failure cimport BAD_VALUE, new_failure
from aiotensor._native.core.graph cimport AS_OWN, ERRORS, SUPPLY, depend, new_node, release, satisfy
from aiotensor._native.executor.lanes cimport Job, set_up_job
from aiotensor._native.scheduler.scheduler cimport (
    admit,
    check_open,
    check_usable,
    follow_gates,
    request_memory,
    start_call,
)
from aiotensor._native.scheduler.submit_sync cimport (
    after_write,
    check_side,
    plan_sync,
    submit_sync,
    submit_wait,
)
from aiotensor._native.storage.coherence cimport is_stale, reclaim, rely_on
from aiotensor._native.storage.hazards cimport record_read, record_write
from aiotensor._native.storage.storage cimport Span, find, following
from aiotensor._native.storage.sync_status cimport check_watches


cdef void collect(Call* call, vector[Node*]& parts) noexcept nogil:
    if call.node != NULL:
        parts.push_back(call.node)
        call.node = NULL


cdef void answer_with_all(Call* call, vector[Node*]& parts) noexcept nogil:
    if not parts.empty() and call.refusal == NULL:
        call.node = new_node(&call.scheduler.memory.pending, call.name)
    for part in parts:
        if call.node != NULL:
            depend(call.node, part, ERRORS | AS_OWN)
        release(part)
    if call.node != NULL:
        satisfy(call.node)


cdef void submit_syncs(Call* call, Storage* storage, const vector[Range]& ranges, Side side) noexcept nogil:
    if ranges.size() == 1:
        submit_sync(call, storage, ranges[0], side, True)
        return
    cdef vector[Node*] parts
    cdef size_t i
    for i in range(ranges.size()):
        if call.refusal == NULL:
            submit_sync(call, storage, ranges[i], side, True)
            collect(call, parts)
    answer_with_all(call, parts)


cdef void submit_waits(Call* call, Storage* storage, const vector[Range]& ranges) noexcept nogil:
    if ranges.size() == 1:
        submit_wait(call, storage, ranges[0])
        return
    cdef vector[Node*] parts
    cdef size_t i
    for i in range(ranges.size()):
        if call.refusal == NULL:
            submit_wait(call, storage, ranges[i])
            collect(call, parts)
    answer_with_all(call, parts)


cdef bint has_stale_bytes(Storage* storage, Range range, Side side) noexcept nogil:
    cdef Span* span = find(storage, range)
    while span != NULL and not is_stale(storage, span, side):
        span = following(span, range)
    return span != NULL


cdef bint sync_stale(
    Call* call, Storage* storage, const vector[Range]& ranges, Side side, vector[Node*]& syncs
) noexcept nogil:
    cdef Call ungated  # a sync changes no value, so it need not wait for the operation's `after`
    cdef size_t i
    start_call(&ungated, call.scheduler, call.name)
    ungated.caller = call.caller
    for i in range(ranges.size()):
        if has_stale_bytes(storage, ranges[i], side):
            sync = plan_sync(&ungated, storage, ranges[i], side)
            if sync == NULL:
                call.refusal = ungated.refusal
                return False
            request_memory(&ungated, sync)
            call.short_of_memory |= ungated.short_of_memory
            satisfy(sync)
            syncs.push_back(sync)
    return True


cdef void follow_syncs(Node* node, vector[Node*]& syncs) noexcept nogil:
    for sync in syncs:
        if node != NULL:
            depend(node, sync, SUPPLY | AS_OWN)
        release(sync)


cdef void rely_on_range(Storage* storage, Range range, Side side, Node* node) noexcept nogil:
    cdef Span* span = find(storage, range)
    while span != NULL:
        rely_on(span, side, node)
        span = following(span, range)


cdef bint check_markable(Call* call, Storage* storage, Footprint* written, Side side) noexcept nogil:
    if not storage.buffers[<int>side].present:
        call.refusal = new_failure(
            BAD_VALUE, b"mark_written: that side has no memory, so nobody can have written it"
        )
    elif written.has_gaps and has_stale_bytes(storage, written.ranges[0], side):
        # Marking them would lose the other side's values, and syncing them the caller's.
        call.refusal = new_failure(
            BAD_VALUE,
            b"mark_written: this view has too many pieces to be marked apart from the bytes between them, "
            b"and some of those are stale on that side. Write it in a lease or with rt.run",
        )
    return call.refusal == NULL


cdef void submit_mark(Call* call, Storage* storage, Footprint* written, Side side) noexcept nogil:
    if not (check_open(call) and check_usable(call, storage) and check_side(call, storage, side)):
        return
    if not check_markable(call, storage, written, side):
        return
    cdef Job* job = new Job()
    set_up_job(job, &call.scheduler.lanes)
    admit(call, job)
    reclaim(storage, side)
    follow_gates(call, job, ERRORS)
    for range in written.ranges:
        if written.has_gaps:
            record_read(storage, range, job)
            rely_on_range(storage, range, side, job)
        record_write(storage, range, side, job)
        after_write(call, storage, range, side)
    for range in written.ranges:
        check_watches(storage, range)
    satisfy(job)
    call.node = job
