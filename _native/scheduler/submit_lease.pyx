"""Plans a lease, and undoes the plan if its entry is cancelled."""

from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport share_failure
from aiotensor._native.core.graph cimport (
    AS_OWN,
    BEGAN,
    ERRORS,
    LEASE,
    SUPPLY,
    depend,
    end,
    fail,
    mark_queued,
    new_node,
    observe,
    release,
    resolve,
    satisfy,
)
from aiotensor._native.devices.device cimport DEVICE
from aiotensor._native.executor.lanes cimport release_operands, set_up_job, use_buffer
from aiotensor._native.memory.buffers cimport reconsider
from aiotensor._native.scheduler.scheduler cimport (
    admit,
    check_open,
    check_usable,
    follow_gates,
    request_memory,
)
from aiotensor._native.scheduler.submit_sync cimport after_write, check_side, plan_sync
from aiotensor._native.storage.coherence cimport is_stale, reclaim, rely_on
from aiotensor._native.storage.hazards cimport add_reader, record_read, record_write
from aiotensor._native.storage.storage cimport (
    clear_span,
    copy_span,
    cut,
    cut_unfolded,
    find,
    following,
    forget_side,
    is_freed,
    release_storage,
)
from aiotensor._native.storage.sync_status cimport check_watches


cdef bint needs_sync(Storage* storage, Range range, Side side) noexcept nogil:
    cdef Span* span = find(storage, range)
    while span != NULL and not is_stale(storage, span, side):
        span = following(span, range)
    return span != NULL


cdef void submit_lease(Call* call, Storage* storage, Range range, Side side, bint writes) noexcept nogil:
    if not (check_open(call) and check_usable(call, storage) and check_side(call, storage, side)):
        return
    cdef Sync* sync = NULL
    if needs_sync(storage, range, side):
        sync = plan_sync(call, storage, range, side)
        if sync == NULL:
            return
    cdef LeaseNode* lease = new LeaseNode()
    set_up_job(lease, &call.scheduler.lanes)
    lease.role = LEASE
    lease.on_ready = open_lease
    lease.on_queued = NULL
    if side == DEVICE and call.scheduler.memory.device.order_stream != NULL:
        lease.on_queued = open_behind_streams
    lease.on_end = end_lease
    lease.destroy = destroy_lease
    use_buffer(lease, storage.buffers[<int>side])
    if not admit(call, lease):  # only without a sync, which needs this buffer too
        return

    lease.storage = storage
    storage.references += 1
    storage.leases += 1
    lease.range = range
    lease.writes = writes
    lease.sync = sync
    lease.opened = new_node(lease.pending, call.name)
    # The gates share one node, which a cancelled entry can end without them.
    lease.gates = new_node(lease.pending, "after")
    follow_gates(call, lease.gates, ERRORS)
    depend(lease, lease.gates, ERRORS)
    satisfy(lease.gates)
    if sync != NULL:
        depend(sync, lease.gates, ERRORS)
        request_memory(call, sync)
        depend(lease, sync, SUPPLY | AS_OWN)
        satisfy(sync)

    reclaim(storage, side)
    record_access(lease, side)
    request_memory(call, lease)
    lease.eviction_count[0] = storage.eviction_count[0]
    lease.eviction_count[1] = storage.eviction_count[1]
    if side == DEVICE:
        place_on_device(lease)
    if writes:
        after_write(call, storage, range, side)
    check_watches(storage, range)
    satisfy(lease)
    call.node = lease


cdef void place_on_device(LeaseNode* lease) noexcept nogil:
    cdef Storage* storage = lease.storage
    if storage.placing_leases == 0:
        storage.home_without_leases = storage.home
    storage.placing_leases += 1
    storage.home = DEVICE
    lease.places = True


cdef void undo_placing(LeaseNode* lease) noexcept nogil:
    cdef Storage* storage = lease.storage
    if lease.places and lease.sequence > storage.last_placed:
        storage.placing_leases -= 1
        if storage.placing_leases == 0:
            storage.home = storage.home_without_leases


cdef void record_access(LeaseNode* lease, Side side) noexcept nogil:
    # A write lease reads too: its holder sees the old bytes, and need not replace them all.
    record_read(lease.storage, lease.range, lease)
    cdef Span* span
    if lease.writes:
        span = cut_unfolded(lease.storage, lease.range)
    else:
        span = cut(lease.storage, lease.range)
    while span != NULL:
        if span.pending_sync[<int>side] != lease.sync:
            rely_on(span, side, lease)
        if lease.writes:
            remember(lease, span)
        span = following(span, lease.range)
    if lease.writes:
        record_write(lease.storage, lease.range, side, lease)


cdef void remember(LeaseNode* lease, Span* span) noexcept nogil:
    lease.before.resize(lease.before.size() + 1)
    cdef Span* saved = &lease.before.back()
    saved.begin = span.begin
    saved.end = span.end
    copy_span(saved, span)


cdef void open_lease(Node* node) noexcept nogil:
    cdef LeaseNode* lease = <LeaseNode*>node
    if lease.pending.refusal != NULL:
        fail(lease, share_failure(lease.pending.refusal))
    if lease.failure != NULL or lease.withdrawn:
        end(lease)
        return
    lease.on_ready = lease.on_queued = NULL
    lease.unmet += 1
    lease.held = lease.in_block = True
    lease.buffers.front().leases += 1
    observe(lease.pending, BEGAN, lease, NULL)
    resolve(lease.opened, NULL)


cdef void open_behind_streams(Node* node) noexcept nogil:
    # Whoever enters the block first has its stream wait for the node's `points_ahead`.
    if node.pending.refusal == NULL and not node.withdrawn:
        open_lease(node)


cdef void end_block(LeaseNode* lease) noexcept nogil:
    if lease.in_block:
        lease.in_block = False
        lease.buffers.front().leases -= 1


cdef void end_lease(Node* node) noexcept nogil:
    cdef LeaseNode* lease = <LeaseNode*>node
    if lease.opened.unmet:
        lease.opened.inherited = lease.inherited
        resolve(lease.opened, share_failure(lease.failure) if lease.failure != NULL else NULL)
    if lease.withdrawn and not lease.relied_on:
        drop_failure(lease.failure)
        lease.failure = NULL
    enter_lease(lease)
    end_block(lease)
    release_operands(lease)
    release(lease.opened)
    lease.storage.leases -= 1
    release_storage(lease.storage)


cdef void destroy_lease(Node* node) noexcept nogil:
    cdef LeaseNode* lease = <LeaseNode*>node
    del lease


cdef void enter_lease(LeaseNode* lease) noexcept nogil:
    cdef size_t index
    for index in range(lease.before.size()):
        clear_span(&lease.before[index])
    lease.before.clear()
    release(lease.sync)
    release(lease.gates)
    lease.sync = NULL
    lease.gates = NULL


cdef void leave_lease(LeaseNode* lease, Failure* failure, Node* stream_event) noexcept nogil:
    if not lease.held:  # closing has failed it
        drop_failure(failure)
        return
    lease.held = False
    end_block(lease)
    lease.inherited = failure != NULL  # whoever waits for the range did not raise it
    fail(lease, failure)
    depend(lease, stream_event, ERRORS | AS_OWN)
    if stream_event != NULL and lease.failure == NULL and stream_event.failure == NULL:
        mark_queued(lease, stream_event)
    satisfy(lease)


cdef void redirect_awaits(LeaseNode* lease, Span* saved) noexcept nogil:
    for edge in lease.dependents:
        if edge.passes & ERRORS and edge.node.unmet and not edge.node.is_work:
            depend(edge.node, saved.writer, edge.passes)  # an await now waits for the write before


cdef void undo_write(LeaseNode* lease, Span* saved) noexcept nogil:
    cdef Range covered = Range(saved.begin, saved.end)
    cdef int side
    for side in range(2):
        if lease.storage.eviction_count[side] != lease.eviction_count[side]:  # a move has ended since
            forget_side(saved, side)
    cdef Span* span = cut_unfolded(lease.storage, covered)
    while span != NULL:
        if span.writer == lease and span.readers.empty():
            clear_span(span)
            copy_span(span, saved)
            add_reader(span, lease)
        elif span.writer == lease:
            lease.relied_on = True
        span = following(span, covered)


cdef void withdraw_lease(LeaseNode* lease) noexcept nogil:
    """Undo a lease whose block never began. Where later calls count on it, it stays as an empty write."""
    if lease.ended.load():
        return
    cdef Storage* storage = lease.storage
    cdef size_t index
    lease.withdrawn = True
    for edge in lease.dependents:
        if lease.writes and edge.node.is_work and edge.passes & ERRORS:
            lease.relied_on = True
    for index in range(lease.before.size()):  # even if the tensor has been freed since they began
        redirect_awaits(lease, &lease.before[index])
    if not is_freed(storage):
        for index in range(lease.before.size()):
            undo_write(lease, &lease.before[index])
        undo_placing(lease)

    cdef Sync* sync = lease.sync
    if sync != NULL and sync.unmet:
        sync.needed |= lease.relied_on
        sync.withdrawn = not sync.needed
    if not is_freed(storage):
        check_watches(storage, lease.range)
    reconsider(lease.buffers.front())
    resolve(lease.gates, NULL)
    if lease.held:
        leave_lease(lease, NULL, NULL)
