"""Plans the operations that carry values: copies, fills, conversions, gathers, file reads and writes."""

from libcpp.algorithm cimport reverse

from aiotensor._native.coherence cimport reclaim, rely_on, source_side
from aiotensor._native.devices.device cimport HOST
from aiotensor._native.failure cimport BAD_VALUE, new_failure
from aiotensor._native.graph cimport ERRORS, advance, depend, satisfy
from aiotensor._native.hazards cimport add_reader, record_write
from aiotensor._native.lanes cimport Job, add_step, set_up_job
from aiotensor._native.memory cimport Buffer
from aiotensor._native.scheduler cimport admit, check_open, check_usable, follow_gates, request_memory
from aiotensor._native.statuses cimport check_watches
from aiotensor._native.steps cimport COPY, Place, Step
from aiotensor._native.storage cimport Span, cut, find, following
from aiotensor._native.syncs cimport after_write, check_side


cdef inline Side preferred_side(Move* move) noexcept nogil:
    # Only a plain copy can stay on the device, and only within one runtime.
    cdef Storage* target = move.target.storage
    if target == NULL or move.recipe.kind != COPY or target.memory != move.source.storage.memory:
        return HOST
    return target.home


cdef void add_part(Job* job, Move* move, Buffer* source, size_t first, size_t stop) noexcept nogil:
    cdef Storage* target = move.target.storage
    cdef Recipe* recipe = move.recipe
    if source != NULL and &source.memory.agenda != job.lanes.agenda:
        if not source.present and source.grant == NULL:  # another runtime's, and never written
            return
    cdef Place written = Place(NULL, move.target.offset + first * recipe.target_size)
    cdef Place read = Place(source, move.source.offset + first * recipe.source_size)
    if target != NULL:
        written.buffer = target.buffers[<int>target.home]
    if first < stop:
        add_step(job, Step(recipe, written, read, move.position + first, stop - first))


cdef void add_steps(Job* job, Move* move) noexcept nogil:
    """One step for each run of the source that is read from the same buffer."""
    cdef Storage* source = move.source.storage
    cdef Range range = source_range(move)
    cdef Span* span = find(source, range) if source != NULL else NULL
    cdef Buffer* buffer = NULL
    cdef Buffer* chosen
    cdef size_t stop, first = 0
    while span != NULL:
        chosen = source.buffers[<int>source_side(source, span, preferred_side(move))]
        if buffer != NULL and chosen != buffer:
            stop = (span.begin - range.begin) // move.recipe.source_size
            add_part(job, move, buffer, first, stop)
            first = stop
        buffer = chosen
        span = following(span, range)
    add_part(job, move, buffer, first, move.count)


cdef void allow_overlap(Job* job, Move* move) noexcept nogil:
    if move.target.storage == NULL or move.target.storage != move.source.storage:
        return
    cdef Range target = target_range(move), source = source_range(move)
    job.manner.overlapping = target.begin < source.end and source.begin < target.end
    if job.manner.overlapping and target.begin > source.begin:
        job.backwards = True
        reverse(job.steps.begin(), job.steps.end())


cdef void record_source(Job* job, Move* move) noexcept nogil:
    cdef Storage* source = move.source.storage
    cdef Range range = source_range(move)
    cdef Span* span = cut(source, range)
    while span != NULL:
        depend(job, span.writer, ERRORS)
        rely_on(span, source_side(source, span, preferred_side(move)), job)
        add_reader(span, job)
        span = following(span, range)


cdef bint check_operands(Call* call, vector[Move]& moves) noexcept nogil:
    for move in moves:
        if move.target.storage != NULL and not check_usable(call, move.target.storage):
            return False
        if move.source.storage != NULL and not check_usable(call, move.source.storage):
            return False
    return True


cdef void submit_moves(Call* call, vector[Move]& moves, PyObject* borrowed) noexcept nogil:
    if not (check_open(call) and check_operands(call, moves)):
        return
    cdef Job* job = new Job()
    set_up_job(job, &call.scheduler.lanes)
    for move in moves:
        add_steps(job, &move)
    if moves.size() == 1:
        allow_overlap(job, &moves[0])
    if not admit(call, job):
        return

    job.borrowed = borrowed
    follow_gates(call, job, ERRORS)
    for move in moves:
        if move.source.storage != NULL:
            record_source(job, &move)
    cdef Storage* target
    for move in moves:
        target = move.target.storage
        if target != NULL:
            record_write(target, target_range(&move), target.home, job)
    if job.failure == NULL:  # or it would wait for memory only to fail
        request_memory(call, job)
    for move in moves:
        if move.target.storage != NULL:
            after_write(call, move.target.storage, target_range(&move), move.target.storage.home)
    for move in moves:
        if move.target.storage != NULL:
            check_watches(move.target.storage, target_range(&move))

    call.node = job
    job.in_call = True
    job.ahead = call.only_if_free
    satisfy(job)
    advance()
    job.in_call = False


cdef void submit_mark(Call* call, Storage* storage, Range range, Side side) noexcept nogil:
    """Record a write that somebody else has made."""
    if not (check_open(call) and check_usable(call, storage) and check_side(call, storage, side)):
        return
    if not storage.buffers[<int>side].present:
        call.refusal = new_failure(
            BAD_VALUE, b"mark_written: that side has no memory, so nobody can have written it"
        )
        return
    cdef Job* job = new Job()
    set_up_job(job, &call.scheduler.lanes)
    admit(call, job)
    reclaim(storage, side)
    follow_gates(call, job, ERRORS)
    record_write(storage, range, side, job)
    after_write(call, storage, range, side)
    check_watches(storage, range)
    satisfy(job)
    call.node = job


cdef inline bint have_same_sides(Span* one, Span* other) noexcept nogil:
    return (
        one.current == other.current
        and one.carrier[0] == other.carrier[0]
        and one.carrier[1] == other.carrier[1]
    )


cdef bint splits_an_element(Storage* storage, Range range, size_t itemsize) noexcept nogil:
    """Whether a narrower view has left an element whose parts may have to be read from different sides.

    A sync may end before the caller plans its read, so only parts that will stay alike count as one.
    """
    cdef Span* span = find(storage, range)
    while span != NULL and span.end < range.end:
        if (span.end - range.begin) % itemsize and not have_same_sides(span, span.after):
            return True
        span = span.after
    return False
