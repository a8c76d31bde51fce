"""Plans the operations that carry values: copies, fills, conversions, gathers, file reads and writes."""

from libcpp.algorithm cimport reverse

from aiotensor._native.core.graph cimport ERRORS, Node, advance, depend, satisfy
from aiotensor._native.devices.device cimport DEVICE, HOST, may_launch
from aiotensor._native.executor.commands cimport Place
from aiotensor._native.executor.host_kernel cimport COPY
from aiotensor._native.executor.lanes cimport Job, add_step, set_up_job, use_buffer
from aiotensor._native.executor.staging cimport Step
from aiotensor._native.executor.tiles cimport can_stay_on_device, is_serial, plan_tiles
from aiotensor._native.memory.buffers cimport Buffer
from aiotensor._native.scheduler.scheduler cimport (
    admit,
    check_open,
    check_usable,
    follow_gates,
    request_memory,
)
from aiotensor._native.scheduler.submit_ranges cimport follow_syncs, rely_on_range, sync_stale
from aiotensor._native.scheduler.submit_sync cimport after_write
from aiotensor._native.storage.coherence cimport rely_on, source_side
from aiotensor._native.storage.hazards cimport add_reader, record_read, record_write
from aiotensor._native.storage.storage cimport Span, cut, find, following
from aiotensor._native.storage.sync_status cimport check_watches


cdef inline Side preferred_side(CopySpec* spec) noexcept nogil:
    # Only a plain copy or conversion can stay on the device, and only within one runtime.
    cdef Storage* target = spec.target.storage
    if spec.kernel.kind == TILED:
        return (<StridedCopy*>spec.kernel).preferred
    if target == NULL or target.memory != spec.source.storage.memory:
        return HOST
    cdef bint converts = spec.kernel.conversion.length and spec.kernel.run_unconverted == NULL
    return target.home if spec.kernel.kind == COPY or converts and may_launch(target.memory.device) else HOST


cdef inline bint holds_nothing(Job* job, Buffer* source) noexcept nogil:
    """Whether it is another runtime's and was never written, so that there is no memory to read."""
    if source == NULL or &source.memory.pending == job.lanes.pending:
        return False
    return not source.present and source.request == NULL


cdef void add_part(Job* job, CopySpec* spec, Buffer* source, size_t first, size_t stop) noexcept nogil:
    cdef Storage* target = spec.target.storage
    cdef HostKernel* kernel = spec.kernel
    if holds_nothing(job, source):
        return
    cdef Place written = Place(NULL, spec.target.offset + first * kernel.target_size)
    cdef Place read = Place(source, spec.source.offset + first * kernel.source_size)
    if target != NULL:
        written.buffer = target.buffers[<int>target.home]
    if first < stop:
        add_step(job, Step(kernel, written, read, spec.position + first, stop - first))


cdef void add_steps(Job* job, CopySpec* spec) noexcept nogil:
    """One step for each run of the source that is read from the same buffer."""
    cdef Storage* source = spec.source.storage
    cdef Range range = source_range(spec, 0)
    cdef Span* span = find(source, range) if source != NULL else NULL
    cdef Buffer* buffer = NULL
    cdef Buffer* chosen
    cdef size_t stop, first = 0
    while span != NULL:
        chosen = source.buffers[<int>source_side(source, span, preferred_side(spec))]
        if buffer != NULL and chosen != buffer:
            stop = (span.begin - range.begin) // spec.kernel.source_size
            add_part(job, spec, buffer, first, stop)
            first = stop
        buffer = chosen
        span = following(span, range)
    add_part(job, spec, buffer, first, spec.count)


cdef Buffer* choose_source(Storage* source, StridedCopy* copy) noexcept nogil:
    """The buffer that a strided copy reads. If that is the device's, note the parts to read from the host."""
    cdef Buffer* chosen = NULL
    cdef Buffer* buffer
    cdef Span* span
    for range in copy.read.ranges:
        span = find(source, range)
        while span != NULL:
            buffer = source.buffers[<int>source_side(source, span, copy.preferred)]
            if buffer.side == HOST:
                copy.host_copy = buffer
                copy.host_parts.push_back(max(span.begin, range.begin))
                copy.host_parts.push_back(min(span.end, range.end))
            if chosen == NULL or buffer.side == DEVICE:
                chosen = buffer
            span = following(span, range)
    if chosen.side == HOST:
        copy.host_parts.clear()
    return chosen


cdef void add_strided_step(Job* job, CopySpec* spec) noexcept nogil:
    cdef StridedCopy* copy = <StridedCopy*>spec.kernel
    cdef Storage* target = spec.target.storage
    cdef Storage* source = spec.source.storage
    cdef Step step = Step(copy, Place(NULL, spec.target.offset), Place(NULL, spec.source.offset), 0, 0)
    copy.preferred = HOST
    if target != NULL:
        step.target.buffer = target.buffers[<int>target.home]
        if source != NULL and source.memory == target.memory and can_stay_on_device(job.lanes.device, copy):
            copy.preferred = target.home
    if source != NULL:
        step.source.buffer = choose_source(source, copy)
    if holds_nothing(job, step.source.buffer):
        return
    plan_tiles(&step)
    add_step(job, step)
    use_buffer(job, copy.host_copy)
    job.flags.overlapping |= is_serial(&step)


cdef inline bint writes_round_gaps(CopySpec* spec) noexcept nogil:
    """Whether the range that it is ordered by holds other bytes, which must keep their values."""
    return spec.kernel.kind == TILED and (<StridedCopy*>spec.kernel).written.has_gaps


cdef bint sync_gaps(Call* call, vector[CopySpec]& specs, vector[Node*]& syncs) noexcept nogil:
    # The whole range will count as current on the side that is written, so it must be so beforehand.
    cdef Storage* target
    for spec in specs:
        target = spec.target.storage
        if writes_round_gaps(&spec):
            if not sync_stale(call, target, (<StridedCopy*>spec.kernel).written.ranges, target.home, syncs):
                return False
    return True


cdef void allow_overlap(Job* job, CopySpec* spec) noexcept nogil:
    if spec.target.storage == NULL or spec.target.storage != spec.source.storage or spec.kernel.kind == TILED:
        return
    cdef Range target = target_range(spec, 0), source = source_range(spec, 0)
    job.flags.overlapping = target.begin < source.end and source.begin < target.end
    if job.flags.overlapping and target.begin > source.begin:
        job.backwards = True
        reverse(job.steps.begin(), job.steps.end())


cdef void record_source(Job* job, CopySpec* spec, Range range) noexcept nogil:
    cdef Storage* source = spec.source.storage
    cdef Span* span = cut(source, range)
    while span != NULL:
        depend(job, span.writer, ERRORS)
        rely_on(span, source_side(source, span, preferred_side(spec)), job)
        add_reader(span, job)
        span = following(span, range)


cdef bint check_operands(Call* call, vector[CopySpec]& specs) noexcept nogil:
    for spec in specs:
        if spec.target.storage != NULL and not check_usable(call, spec.target.storage):
            return False
        if spec.source.storage != NULL and not check_usable(call, spec.source.storage):
            return False
    return True


cdef void record_accesses(Job* job, vector[CopySpec]& specs) noexcept nogil:
    cdef Storage* target
    cdef size_t i
    for spec in specs:
        for i in range(source_ranges(&spec)):
            record_source(job, &spec, source_range(&spec, i))
        if writes_round_gaps(&spec):
            target = spec.target.storage
            record_read(target, target_range(&spec, 0), job)
            rely_on_range(target, target_range(&spec, 0), target.home, job)
    for spec in specs:
        for i in range(target_ranges(&spec)):
            record_write(spec.target.storage, target_range(&spec, i), spec.target.storage.home, job)


cdef void submit_copies(Call* call, vector[CopySpec]& specs, PyObject* borrowed) noexcept nogil:
    cdef vector[Node*] syncs
    if not (check_open(call) and check_operands(call, specs) and sync_gaps(call, specs, syncs)):
        follow_syncs(NULL, syncs)
        return
    cdef Job* job = new Job()
    set_up_job(job, &call.scheduler.lanes)
    for spec in specs:
        if spec.kernel.kind == TILED:
            add_strided_step(job, &spec)
        else:
            add_steps(job, &spec)
    if specs.size() == 1:
        allow_overlap(job, &specs[0])
    if not admit(call, job):
        follow_syncs(NULL, syncs)
        return

    job.borrowed = borrowed
    if not syncs.empty():
        follow_syncs(job, syncs)
    follow_gates(call, job, ERRORS)
    record_accesses(job, specs)
    if job.failure == NULL:  # or it would wait for memory only to fail
        request_memory(call, job)
    cdef size_t i
    for spec in specs:
        for i in range(target_ranges(&spec)):
            after_write(call, spec.target.storage, target_range(&spec, i), spec.target.storage.home)
    for spec in specs:
        for i in range(target_ranges(&spec)):
            check_watches(spec.target.storage, target_range(&spec, i))

    call.node = job
    job.in_call = True
    job.ahead = call.only_if_free
    satisfy(job)
    advance()
    job.in_call = False


cdef inline bint have_same_sides(Span* one, Span* other) noexcept nogil:
    return (
        one.current == other.current
        and one.pending_sync[0] == other.pending_sync[0]
        and one.pending_sync[1] == other.pending_sync[1]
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
