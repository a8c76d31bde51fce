"""Nodes, the edges that order them, and how failures travel along those."""

from aiotensor._native.completion cimport post
from aiotensor._native.failure cimport DEVICE_LOST, share_failure
from aiotensor._native.releases cimport drop_failure
from aiotensor._native.threads cimport bystanders, unlock

# A queue rather than recursion, so that a long chain cannot overflow the stack.
cdef deque[NodePointer]* ready = new deque[NodePointer]()
cdef uint64_t last_sequence = 0


cdef void enrol(Node* node, Agenda* agenda, const char* name, bint is_work) noexcept nogil:
    global last_sequence
    last_sequence += 1
    node.sequence = last_sequence
    node.name = name
    node.agenda = agenda
    node.is_work = is_work
    node.unmet = 1
    node.references = node.witnesses = 2  # the caller's, and its own until it ends
    cdef linked_list[NodePointer]* nodes = &agenda.work if is_work else &agenda.others
    node.entry = nodes.insert(nodes.end(), node)
    observe(agenda, SUBMITTED, node, NULL)


cdef Node* new_node(Agenda* agenda, const char* name) noexcept nogil:
    cdef Node* node = new Node()
    enrol(node, agenda, name, False)
    return node


cdef Node* new_barrier(Agenda* agenda, const char* name) noexcept nogil:
    cdef Node* node = new_node(agenda, name)
    if agenda.work.empty():
        satisfy(node)
    else:
        agenda.barriers.push_back(node)
    return node


cdef bint all_ended_before(Agenda* agenda, uint64_t sequence) noexcept nogil:
    return agenda.work.empty() or agenda.work.front().sequence >= sequence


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
    if earlier.ended.load():
        pass_outcome(node, earlier, passes)
    elif not earlier.dependents.empty() and earlier.dependents.back().node == node:
        earlier.dependents.back().passes |= passes
    else:
        earlier.dependents.push_back(Edge(retain_weak(node), passes))
        node.unmet += 1


cdef void satisfy(Node* node) noexcept nogil:
    if node.unmet == 0:  # resolved already
        return
    node.unmet -= 1
    if node.unmet == 0:
        ready.push_back(node)


cdef void fail(Node* node, Failure* failure) noexcept nogil:
    if node.failure == NULL:
        node.failure = failure
    elif failure != NULL:
        if failure.references == 1:  # a shared one may be with Python, which marks it without the lock
            failure.seen = True  # the first error speaks for both
        drop_failure(failure)


cdef void resolve(Node* node, Failure* failure) noexcept nogil:
    if node.unmet == 0:
        drop_failure(failure)
        return
    fail(node, failure)
    node.held = False
    node.unmet = 0
    ready.push_back(node)


cdef void refuse(Agenda* agenda, Failure* failure) noexcept nogil:
    drop_failure(agenda.refusal)
    agenda.refusal = failure
    for node in agenda.work:
        if node.held:
            resolve(node, share_failure(failure))
    for node in agenda.others:
        if node.held:
            resolve(node, share_failure(failure))


cdef void note_if_lost(Agenda* agenda, Failure* failure) noexcept nogil:
    if failure != NULL and failure.kind == DEVICE_LOST and agenda.lost == NULL:
        agenda.lost = share_failure(failure)
        refuse(agenda, share_failure(failure))


cdef void leave_active(Agenda* agenda) noexcept nogil:
    agenda.active -= 1
    if agenda.active == 0:
        agenda.on_progress(agenda.context)


cdef void strike_off(Node* node) noexcept nogil:
    cdef Agenda* agenda = node.agenda
    if agenda == NULL:  # it has outlived its runtime
        return
    if not node.is_work:
        agenda.others.erase(node.entry)
        return
    cdef bint oldest = agenda.work.front() == node
    agenda.work.erase(node.entry)
    if oldest:
        while not agenda.barriers.empty() and all_ended_before(agenda, agenda.barriers.front().sequence):
            satisfy(agenda.barriers.front())
            agenda.barriers.pop_front()
        agenda.on_progress(agenda.context)


cdef void end(Node* node) noexcept nogil:
    if node.agenda != NULL:
        observe(node.agenda, ENDING, node, NULL)
    node.delivered |= node.failure == NULL
    if node.failure != NULL and node.failure.kind == DEVICE_LOST:
        node.inherited = False  # every waiter is told the cause itself
    # Memory comes back before the waiters for it are judged, and before anybody sees that the node has ended.
    if node.on_end != NULL:
        node.on_end(node)
    strike_off(node)
    node.ended.store(True)

    cdef vector[Edge] dependents
    dependents.swap(node.dependents)
    for edge in dependents:
        pass_outcome(edge.node, node, edge.passes)
        satisfy(edge.node)
        release_weak(edge.node)
    for listener in node.listeners:
        post(listener.port, listener.ticket)
    if node.sleepers:
        bystanders().notify_all()
    release(node)


cdef void advance() noexcept nogil:
    cdef Node* node
    while not ready.empty():
        node = ready.front()
        ready.pop_front()
        if node.on_ready != NULL:
            node.on_ready(node)
        else:
            end(node)


cdef void advance_and_unlock() noexcept nogil:
    advance()
    unlock()


cdef void release(Node* node) noexcept nogil:
    if node == NULL:
        return
    node.witnesses -= 1
    if node.witnesses == 0:
        drop_failure(node.failure)
        node.failure = NULL
    release_weak(node)


cdef void release_weak(Node* node) noexcept nogil:
    node.references -= 1
    if node.references:
        return
    if node.destroy != NULL:
        node.destroy(node)
    else:
        del node
