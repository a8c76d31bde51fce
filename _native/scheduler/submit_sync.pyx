"""Plans the operations that change no value: syncs, moves, frees, and waiting for a range."""

from libcpp.string cimport string

from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport BAD_VALUE, new_failure
from aiotensor._native.core.graph cimport (
    AS_OWN,
    ERRORS,
    ORDER,
    Node,
    depend,
    end,
    new_node,
    register_node,
    release,
    release_weak,
    retain,
    retain_weak,
    satisfy,
)
from aiotensor._native.devices.device cimport DEVICE, HOST
from aiotensor._native.executor.commands cimport Place
from aiotensor._native.executor.lanes cimport (
    Job,
    add_step,
    dispatch,
    release_operands,
    set_up_job,
    use_buffer,
)
from aiotensor._native.executor.staging cimport Step, plain_copy
from aiotensor._native.memory.buffers cimport Buffer
from aiotensor._native.scheduler.scheduler cimport (
    admit,
    check_open,
    check_running,
    check_usable,
    drop_storage,
    follow_gates,
    request_memory,
    start_call,
)
from aiotensor._native.storage.coherence cimport begin_eviction, end_eviction, is_stale, reclaim, rely_on
from aiotensor._native.storage.hazards cimport add_reader, follow_everything
from aiotensor._native.storage.storage cimport (
    Span,
    cut,
    find,
    following,
    is_freed,
    other_side,
    release_storage,
)
from aiotensor._native.storage.sync_status cimport check_watches


cdef void start_sync(Node* node) noexcept nogil:
    cdef Sync* sync = <Sync*>node
    if not sync.withdrawn and (sync.failure == NULL or sync.needed and not sync.broken):
        dispatch(sync)
    else:
        end(sync)


cdef void end_sync(Node* node) noexcept nogil:
    cdef Sync* sync = <Sync*>node
    release_operands(sync)
    sync.settled = True
    end_eviction(sync)
    if not is_freed(sync.storage):
        if sync.failure != NULL:
            find(sync.storage, sync.range)  # so that its spans drop the failure, which can then be logged
        check_watches(sync.storage, sync.range)
    release_storage(sync.storage)


cdef void destroy_sync(Node* node) noexcept nogil:
    cdef Sync* sync = <Sync*>node
    del sync


cdef void add_transfer(Sync* sync, Buffer* target, Buffer* source, Range range) noexcept nogil:
    if target == source:
        return
    if not sync.steps.empty() and sync.steps.back().target.offset + sync.steps.back().count == range.begin:
        range.begin = sync.steps.back().target.offset
        sync.weight -= min(sync.weight, sync.steps.back().count)
        sync.steps.pop_back()
    cdef size_t nbytes = range.end - range.begin
    add_step(sync, Step(plain_copy(), Place(target, range.begin), Place(source, range.begin), 0, nbytes))


cdef Sync* plan_sync(Call* call, Storage* storage, Range range, Side side) noexcept nogil:
    cdef Side other = other_side(side)
    cdef Sync* sync = new Sync()
    set_up_job(sync, &call.scheduler.lanes)
    sync.on_ready = start_sync
    sync.on_end = end_sync
    sync.destroy = destroy_sync
    use_buffer(sync, storage.buffers[<int>side])
    cdef Span* span = find(storage, range)
    while span != NULL:
        if is_stale(storage, span, side):
            add_transfer(
                sync, storage.buffers[<int>side], storage.buffers[<int>other],
                Range(max(span.begin, range.begin), min(span.end, range.end)),
            )
        span = following(span, range)
    if not admit(call, sync):
        return NULL

    sync.storage = storage
    storage.references += 1
    sync.range = range
    sync.side = side
    for gate in call.after:
        sync.gated |= not gate.ended.load()
    reclaim(storage, side)
    span = cut(storage, range)
    while span != NULL:
        depend(sync, span.writer, ERRORS)
        if is_stale(storage, span, side):
            rely_on(span, other, sync)
            span.pending_sync[<int>side] = <Sync*>retain(sync)
        else:
            rely_on(span, side, sync)
        if span.latest[<int>side] != NULL:
            depend(sync, span.latest[<int>side], ORDER)
            release_weak(span.latest[<int>side])
        span.latest[<int>side] = retain_weak(sync)
        add_reader(span, sync)
        span = following(span, range)
    return sync


cdef bint check_side(Call* call, Storage* storage, Side side) noexcept nogil:
    if not storage.wrapped or side == storage.home:
        return True
    cdef string message = string(call.name).append(": wrapped memory stays on the ")
    message.append("host" if storage.home == HOST else "device")
    message.append(", since its owner may write it again. Copy it with numpy() or rt.tensor()")
    call.refusal = new_failure(BAD_VALUE, message)
    return False


cdef void submit_sync(Call* call, Storage* storage, Range range, Side side, bint keep_other) noexcept nogil:
    if not (check_open(call) and check_usable(call, storage) and check_side(call, storage, side)):
        return
    cdef bint moves = not keep_other and not storage.wrapped
    if moves:
        range = Range(0, storage.nbytes)
    cdef Sync* sync = plan_sync(call, storage, range, side)
    if sync == NULL:
        return
    follow_gates(call, sync, ERRORS)
    if moves:
        follow_everything(storage, range, sync)  # so that the memory is back by the time it ends
    request_memory(call, sync)
    if moves:
        begin_eviction(sync)
    if moves or side == DEVICE:
        storage.home = side
        storage.last_placed = sync.sequence
        storage.placing_leases = 0
    check_watches(storage, range)
    satisfy(sync)
    call.node = sync


cdef void after_write(Call* call, Storage* storage, Range range, Side side) noexcept nogil:
    cdef Call download
    cdef Sync* sync
    if storage.auto_download and side == DEVICE:
        start_call(&download, call.scheduler, "auto_download")
        download.caller = call.caller
        sync = plan_sync(&download, storage, range, HOST)
        drop_failure(download.refusal)  # logged: the write itself stands
        if sync != NULL:
            request_memory(&download, sync)
            call.short_of_memory |= download.short_of_memory
            sync.automatic = True
            satisfy(sync)
            release(sync)


cdef void submit_free(Call* call, Storage* storage) noexcept nogil:
    if is_freed(storage) or storage.freeing != NULL:  # a second free waits for the first
        if storage.freeing != NULL and not storage.freeing.ended.load():
            call.node = retain(storage.freeing)
        return
    cdef Job* job = new Job()
    set_up_job(job, &call.scheduler.lanes)
    job.on_ready = NULL
    register_node(job, &storage.memory.pending, call.name, True)
    use_buffer(job, storage.buffers[0])
    use_buffer(job, storage.buffers[1])
    for buffer in job.buffers:
        buffer.last_use = job.sequence
    follow_gates(call, job, ORDER)
    follow_everything(storage, Range(0, storage.nbytes), job)
    storage.freeing = retain_weak(job)
    drop_storage(call.scheduler, storage)
    satisfy(job)
    call.node = job


cdef bint is_settled(Storage* storage, Range range) noexcept nogil:
    cdef Span* span = find(storage, range)
    while span != NULL:
        if span.writer != NULL or span.latest[0] != NULL or span.latest[1] != NULL:
            return False
        span = following(span, range)
    return True


cdef void submit_wait(Call* call, Storage* storage, Range range) noexcept nogil:
    if not (check_running(call) and check_usable(call, storage)) or is_settled(storage, range):
        return
    cdef Node* node = new_node(&storage.memory.pending, call.name)
    cdef Span* span = find(storage, range)
    while span != NULL:
        depend(node, span.writer, ERRORS | AS_OWN)
        depend(node, span.latest[0], ORDER)
        depend(node, span.latest[1], ORDER)
        span = following(span, range)
    satisfy(node)
    call.node = node
