"""Nodes, the edges that order them, and how failures travel along those."""

from aiotensor._native.core.completion cimport post
from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport DEVICE_LOST, share_failure
from aiotensor._native.core.threads cimport python_waiters, unlock

# A queue rather than recursion, so that a long chain cannot overflow the stack.
cdef deque[NodePointer]* ready = new deque[NodePointer]()
cdef deque[NodePointer]* behind_streams = new deque[NodePointer]()
cdef deque[NodePointer]* no_longer_short = new deque[NodePointer]()
cdef uint64_t last_sequence = 0


cdef void register_node(Node* node, PendingNodes* pending, const char* name, bint is_work) noexcept nogil:
    global last_sequence
    last_sequence += 1
    node.sequence = last_sequence
    node.name = name
    node.pending = pending
    node.is_work = is_work
    node.unmet = 1
    node.total_refs = node.strong_refs = 2  # the caller's, and its own until it ends
    cdef linked_list[NodePointer]* nodes = &pending.work if is_work else &pending.others
    node.entry = nodes.insert(nodes.end(), node)
    observe(pending, SUBMITTED, node, NULL)


cdef Node* new_node(PendingNodes* pending, const char* name) noexcept nogil:
    cdef Node* node = new Node()
    register_node(node, pending, name, False)
    return node


cdef Node* new_barrier(PendingNodes* pending, const char* name) noexcept nogil:
    cdef Node* node = new_node(pending, name)
    if pending.work.empty():
        satisfy(node)
    else:
        pending.barriers.push_back(node)
    return node


cdef bint all_ended_before(PendingNodes* pending, uint64_t sequence) noexcept nogil:
    return pending.work.empty() or pending.work.front().sequence >= sequence


cdef void pass_outcome(Node* node, Node* earlier, int passes) noexcept nogil:
    if earlier.failure == NULL or node.ended.load():
        return
    cdef bint unsupplied = passes & SUPPLY and not earlier.delivered
    node.broken |= unsupplied
    if node.failure == NULL and (unsupplied or passes & ERRORS):
        node.failure = share_failure(earlier.failure)
        node.inherited = earlier.inherited or not passes & AS_OWN


cdef void depend(Node* node, Node* earlier, int passes) noexcept nogil:
    if earlier == NULL or earlier == node:
        return
    passes &= ~<int>SHORT_OF_MEMORY  # it may have been copied from another edge
    if earlier.ended.load():
        pass_outcome(node, earlier, passes)
    elif not earlier.dependents.empty() and earlier.dependents.back().node == node:
        edge = &earlier.dependents.back()  # Cython would apply `|=` to a copy
        edge.passes |= passes
    else:
        earlier.dependents.push_back(Edge(retain_weak(node), passes))
        node.unmet += 1
        if earlier.stream_point != NULL:
            count_queued(earlier, &earlier.dependents.back())
        if earlier.shortages:
            count_shortage(earlier, &earlier.dependents.back())


cdef void count_shortage(Node* earlier, Edge* edge) noexcept nogil:
    edge.passes |= SHORT_OF_MEMORY
    edge.node.shortages += 1
    edge.node.short_inputs += earlier.role != ALLOCATION


cdef void end_shortages(Node* earlier) noexcept nogil:
    """Tell the nodes that follow `earlier` that it no longer waits for memory."""
    cdef size_t index
    cdef Node* node
    for index in range(earlier.dependents.size()):
        edge = &earlier.dependents[index]
        if not edge.passes & SHORT_OF_MEMORY:
            continue
        edge.passes &= ~<int>SHORT_OF_MEMORY
        node = edge.node
        node.shortages -= 1
        if node.shortages == 0:
            no_longer_short.push_back(retain_weak(node))
        if earlier.role != ALLOCATION:
            node.short_inputs -= 1
            if node.short_inputs == 0 and node.on_inputs_supplied != NULL:
                node.on_inputs_supplied(node)


cdef void count_queued(Node* earlier, Edge* edge) noexcept nogil:
    if edge.node.on_queued != NULL and edge.node.pending == earlier.pending:
        edge.passes |= QUEUED
        edge.node.unmet_queued += 1
        edge.node.points_ahead.push_back(retain_weak(earlier.stream_point))


cdef inline bint is_behind_streams(Node* node) noexcept nogil:
    return node.unmet and node.unmet == node.unmet_queued and node.on_queued != NULL and node.failure == NULL


cdef void mark_queued(Node* node, Node* stream_point) noexcept nogil:
    cdef size_t index
    node.stream_point = retain_weak(stream_point)
    for index in range(node.dependents.size()):
        count_queued(node, &node.dependents[index])
        if is_behind_streams(node.dependents[index].node):
            behind_streams.push_back(retain_weak(node.dependents[index].node))


cdef void satisfy(Node* node) noexcept nogil:
    if node.unmet == 0:  # resolved already
        return
    node.unmet -= 1
    if node.unmet == 0:
        ready.push_back(node)
    elif is_behind_streams(node):
        behind_streams.push_back(retain_weak(node))


cdef void fail(Node* node, Failure* failure) noexcept nogil:
    if node.failure == NULL:
        node.failure = failure
    elif failure != NULL:
        if failure.references == 1:  # a shared one may be with Python, which marks it without the lock
            failure.seen = True  # only a node's first error is reported
        drop_failure(failure)


cdef void resolve(Node* node, Failure* failure) noexcept nogil:
    if node.unmet == 0:
        drop_failure(failure)
        return
    fail(node, failure)
    node.held = False
    node.unmet = 0
    ready.push_back(node)


cdef void refuse(PendingNodes* pending, Failure* failure) noexcept nogil:
    drop_failure(pending.refusal)
    pending.refusal = failure
    for node in pending.work:
        if node.held:
            resolve(node, share_failure(failure))
    for node in pending.others:
        if node.held:
            resolve(node, share_failure(failure))


cdef Failure* note_if_lost(PendingNodes* pending, Failure* failure) noexcept nogil:
    if failure == NULL or failure.kind != DEVICE_LOST:
        return failure
    if pending.lost == NULL:
        pending.lost = failure
        refuse(pending, share_failure(failure))
    else:
        del failure
    return share_failure(pending.lost)


cdef void leave_active(PendingNodes* pending) noexcept nogil:
    pending.active -= 1
    if pending.active == 0:
        pending.on_progress(pending.context)


cdef void unregister_node(Node* node) noexcept nogil:
    cdef PendingNodes* pending = node.pending
    if pending == NULL:  # it has outlived its runtime
        return
    if not node.is_work:
        pending.others.erase(node.entry)
        return
    cdef bint oldest = pending.work.front() == node
    pending.work.erase(node.entry)
    if oldest:
        while not pending.barriers.empty() and all_ended_before(pending, pending.barriers.front().sequence):
            satisfy(pending.barriers.front())
            pending.barriers.pop_front()
        pending.on_progress(pending.context)


cdef void end(Node* node) noexcept nogil:
    if node.pending != NULL:
        observe(node.pending, ENDING, node, NULL)
    node.delivered |= node.failure == NULL
    if node.failure != NULL and node.failure.kind == DEVICE_LOST:
        node.inherited = False  # every waiter is told the cause itself
    # Memory comes back before the waiters for it are judged, and before anybody sees that the node has ended.
    if node.on_end != NULL:
        node.on_end(node)
    unregister_node(node)
    node.ended.store(True)
    end_shortages(node)

    cdef vector[Edge] dependents
    dependents.swap(node.dependents)
    for edge in dependents:
        pass_outcome(edge.node, node, edge.passes)
        edge.node.unmet_queued -= edge.passes & QUEUED != 0
        satisfy(edge.node)
        release_weak(edge.node)
    for listener in node.listeners:
        post(listener.port, listener.ticket)
    if node.sleepers:
        python_waiters().notify_all()
    for point in node.points_ahead:
        release_weak(point)
    node.points_ahead.clear()
    if node.stream_point != NULL:
        release_weak(node.stream_point)
        node.stream_point = NULL
    release(node)


cdef void advance() noexcept nogil:
    cdef Node* node
    while True:
        if not no_longer_short.empty():
            node = no_longer_short.front()
            no_longer_short.pop_front()
            end_shortages(node)
            release_weak(node)
        elif not ready.empty():
            node = ready.front()
            ready.pop_front()
            if node.on_ready != NULL:
                node.on_ready(node)
            else:
                end(node)
        elif not behind_streams.empty():
            node = behind_streams.front()
            behind_streams.pop_front()
            if is_behind_streams(node):
                node.on_queued(node)
            release_weak(node)
        else:
            return


cdef void advance_and_unlock() noexcept nogil:
    advance()
    unlock()


cdef void release(Node* node) noexcept nogil:
    if node == NULL:
        return
    node.strong_refs -= 1
    if node.strong_refs == 0:
        drop_failure(node.failure)
        node.failure = NULL
    release_weak(node)


cdef void release_weak(Node* node) noexcept nogil:
    node.total_refs -= 1
    if node.total_refs:
        return
    if node.destroy != NULL:
        node.destroy(node)
    else:
        del node
