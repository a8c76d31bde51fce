"""Which side of a range is current, which one to read, and the statuses that follow from it."""

from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport DEVICE, HOST
from aiotensor._native.failure cimport CLOSED, Failure, new_failure
from aiotensor._native.graph cimport (
    ERRORS,
    SUPPLY,
    depend,
    new_node,
    release_weak,
    resolve,
    retain_weak,
    satisfy,
)
from aiotensor._native.hazards cimport follow_writers
from aiotensor._native.memory cimport new_buffer, release_buffer
from aiotensor._native.storage cimport Watch, bit, empty_storage, find, following, forget_side, other_side


cdef inline bint is_current(Storage* storage, Span* span, Side side) noexcept nogil:
    return span.current & bit(side) and storage.leaving[<int>side] == NULL


cdef bint is_stale(Storage* storage, Span* span, Side side) noexcept nogil:
    """Whether a call that wants `side` would have to move these bytes itself."""
    if not span.written or is_current(storage, span, side):
        return False
    return span.carrier[<int>side] == NULL or storage.leaving[<int>side] != NULL


cdef Side source_side(Storage* storage, Span* span, Side preferred) noexcept nogil:
    cdef Side other = other_side(preferred)
    if not span.written:
        return storage.home
    if is_stale(storage, span, preferred):
        return other
    if is_current(storage, span, preferred) or not is_current(storage, span, other):
        return preferred
    # Waiting for a sync saves a crossing, unless there is none to save or the wait may be long.
    if storage.buffers[0] == storage.buffers[1] or span.carrier[<int>preferred].gated:
        return other
    return preferred


cdef void rely_on(Span* span, Side side, Node* node) noexcept nogil:
    cdef Sync* sync = span.carrier[<int>side]
    if sync != NULL and sync != node:
        sync.needed = True
        depend(node, sync, SUPPLY)


# A move gives a copy up at the call, so that later calls ask for memory as they would one by one. The
# side's bits stay until it has succeeded or the side is wanted again, so that a failure loses nothing.

cdef void begin_leaving(Sync* move) noexcept nogil:
    cdef Storage* storage = move.storage
    cdef Side side = other_side(move.side)
    reclaim(storage, side)
    storage.leaving[<int>side] = move
    if storage.buffers[0] != storage.buffers[1]:
        move.left = storage.buffers[<int>side]
        storage.buffers[<int>side] = new_buffer(storage.memory, side, storage.nbytes, storage.id)


cdef void end_leaving(Sync* move) noexcept nogil:
    cdef Storage* storage = move.storage
    cdef Side side = other_side(move.side)
    if storage.leaving[<int>side] == move:
        if move.delivered:
            reclaim(storage, side)
        else:
            storage.leaving[<int>side] = NULL
            if move.left != NULL:
                storage.buffers[<int>side], move.left = move.left, storage.buffers[<int>side]
    if move.left != NULL:
        release_buffer(move.left)
        move.left = NULL


cdef void review_leaving(Storage* storage) noexcept nogil:
    """Put a copy back as soon as the move that gave it up is certain to fail."""
    cdef int side
    for side in range(2):
        if storage.leaving[side] != NULL and storage.leaving[side].broken:
            end_leaving(storage.leaving[side])


cdef void reclaim(Storage* storage, Side side) noexcept nogil:
    """Forget what a side held before it was given up."""
    if storage.leaving[<int>side] == NULL:
        return
    storage.leaving[<int>side].needed = True
    storage.leaving[<int>side] = NULL
    storage.departures[<int>side] += 1
    cdef Span* span = find(storage, Range(0, storage.nbytes))
    while span != NULL:
        forget_side(span, side)
        span = span.after


cdef Status status_of(Storage* storage, Range range) noexcept nogil:
    cdef Status status = NO_NEED_SYNC
    cdef Span* span = find(storage, range)
    while span != NULL:
        if span.written and not span.current & bit(HOST):
            if span.carrier[0] == NULL or not span.carrier[0].automatic:
                return NEED_SYNC_DEVICE_TO_HOST
            status = NEED_SYNC_DEVICE_TO_HOST_IMMEDIATELY
        elif span.written and not span.current & bit(DEVICE) and status == NO_NEED_SYNC:
            status = NEED_SYNC_HOST_TO_DEVICE
        span = following(span, range)
    return status


cdef Node* watch(Storage* storage, Range range, int status) noexcept nogil:
    cdef Node* node = new_node(&storage.memory.agenda, "until")
    node.held = True
    storage.watches.push_back(Watch(retain_weak(node), range, status))
    check_watches(storage)
    return node


cdef bint watch_is_over(Storage* storage, Watch watch) noexcept nogil:
    cdef Node* node = watch.node
    if not node.held:  # closing has failed it
        return True
    if node.witnesses == 1 and node.dependents.empty():  # its event was dropped, after a timeout perhaps
        resolve(node, NULL)
        return True
    if status_of(storage, watch.range) != watch.status:
        return False
    follow_writers(storage, watch.range, node, ERRORS)
    node.held = False
    satisfy(node)
    return True


cdef void check_watches(Storage* storage) noexcept nogil:
    if storage.watches.empty():
        return
    cdef vector[Watch] watches
    watches.swap(storage.watches)
    for watch in watches:
        if watch_is_over(storage, watch):
            release_weak(watch.node)
        else:
            storage.watches.push_back(watch)


cdef void give_up(Storage* storage) noexcept nogil:
    """End a storage's life. Its memory comes back when the nodes and exports that hold it have let go."""
    cdef Failure* failure
    for watch in storage.watches:
        if watch.node.held:
            failure = new_failure(CLOSED, b"until: the tensor was freed before it had that status")
            failure.seen = True
            resolve(watch.node, failure)
        release_weak(watch.node)
    storage.watches.clear()
    empty_storage(storage)
