"""Says what a pending node waits for, down to the root."""

from libc.stdint cimport uint64_t
from libc.string cimport strcmp
from libcpp.string cimport string, to_string
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from aiotensor._native.graph cimport GRANT, JOIN, LEASE, OPERATION, STREAM, USER_EVENT, NodePointer
from aiotensor._native.lanes cimport Job
from aiotensor._native.leases cimport LeaseNode
from aiotensor._native.memory cimport Account, Grant, fits
from aiotensor._native.shortage cimport holders, readable
from aiotensor._native.threads cimport lock, unlock

ctypedef Agenda* AgendaPointer

cdef enum:
    NAMED = 2  # at each end of a long chain


cdef enum Root:
    NOT_A_ROOT
    NEEDS_TIME
    NEEDS_SOMEBODY


cdef unordered_set[AgendaPointer] agendas


cdef void list_agenda(Agenda* agenda) noexcept:
    agendas.insert(agenda)


cdef void unlist_agenda(Agenda* agenda) noexcept:
    agendas.erase(agenda)


# The search. Edges only point forwards, so it spreads from the roots until it meets the goal.

cdef inline bint is_named(Node* node, const char* name) noexcept nogil:
    return strcmp(node.name, name) == 0


cdef Root root_of(Node* node) noexcept nogil:
    if node.role == OPERATION:
        return NOT_A_ROOT if node.unmet else NEEDS_TIME
    if node.role == JOIN:
        if is_named(node, "until"):
            return NEEDS_SOMEBODY
        return NEEDS_TIME if is_named(node, "trim") else NOT_A_ROOT
    if node.held or node.role == STREAM:
        return NEEDS_SOMEBODY
    return NEEDS_TIME if node.role == GRANT else NOT_A_ROOT


cdef inline void reach(vector[NodePointer]& reached, Node* node, Node* blocker) noexcept nogil:
    if node.blocker == NULL:
        node.blocker = blocker
        reached.push_back(node)


cdef size_t barriers_before(Agenda* agenda, uint64_t sequence) noexcept nogil:
    cdef size_t middle, low = 0, high = agenda.barriers.size()
    while low < high:
        middle = (low + high) // 2
        if agenda.barriers[middle].sequence < sequence:
            low = middle + 1
        else:
            high = middle
    return low


cdef void reach_barrier(vector[NodePointer]& reached, Node* node) noexcept nogil:
    # A barrier has no edges. It follows the work since the barrier before it, and that barrier.
    cdef Agenda* agenda = node.agenda
    cdef size_t index = barriers_before(agenda, node.sequence)
    if index < agenda.barriers.size() and agenda.barriers[index] == node:
        index += 1
    elif not node.is_work:
        return
    if index < agenda.barriers.size():
        reach(reached, agenda.barriers[index], node)


cdef void spread(vector[NodePointer]& reached, Root kind, Node* goal) noexcept nogil:
    cdef size_t position = reached.size()
    cdef Node* node
    for agenda in agendas:
        for node in agenda.work:
            if root_of(node) == kind:
                reach(reached, node, node)
        for node in agenda.others:
            if root_of(node) == kind:
                reach(reached, node, node)
    while position < reached.size() and goal.blocker == NULL:
        node = reached[position]
        position += 1
        for edge in node.dependents:
            if edge.node.unmet:  # or it was resolved without waiting
                reach(reached, edge.node, node)
        if node.role == LEASE and (<LeaseNode*>node).opened.unmet:
            reach(reached, (<LeaseNode*>node).opened, node)
        if node.agenda != NULL:
            reach_barrier(reached, node)


cdef vector[NodePointer] chain_behind(Node* goal) noexcept nogil:
    """The shortest way from `goal` to a root, without `goal` and the joins. Empty if there is none."""
    cdef vector[NodePointer] reached, chain
    spread(reached, NEEDS_SOMEBODY, goal)  # first, since what needs only time is not why anything is stuck
    if goal.blocker == NULL:
        spread(reached, NEEDS_TIME, goal)
    cdef Node* node = goal
    while node.blocker != NULL and node.blocker != node:
        node = node.blocker
        if node.role == LEASE and (<LeaseNode*>node).opened == goal:  # one and the same, to the user
            continue
        if node.role != JOIN or node.blocker == node:
            chain.push_back(node)
    for node in reached:
        node.blocker = NULL
    return chain


# The words

cdef int short_side(Grant* grant) noexcept nogil:
    cdef size_t on_device = grant.needs.nbytes[1]
    return grant.needs.nbytes[0] == 0 or on_device and not fits(&grant.memory.accounts[1], on_device)


cdef void say_origin(string& text, Node* node) noexcept nogil:
    if node.origin != NULL:
        text.append(" (").append(node.origin).append(")")


cdef void say_name(string& text, Node* node) noexcept nogil:
    cdef LeaseNode* lease = <LeaseNode*>node
    cdef int side
    if node.role == LEASE:
        text.append("the ").append(node.name).append(" write" if lease.writes else " read")
        text.append(" lease on tensor ").append(to_string(lease.storage.id))
    elif node.role == GRANT:
        side = short_side(<Grant*>node)
        text.append(readable((<Grant*>node).needs.nbytes[side]))
        text.append(" of device memory" if side else " of host memory")
    elif node.role == USER_EVENT:
        text.append("an rt.event()")
    elif node.role == STREAM:
        text.append("another library's stream")
    else:
        text.append(node.name)
        if node.role == OPERATION and not (<Job*>node).buffers.empty():
            text.append(" of tensor ").append(to_string((<Job*>node).buffers.front().tensor_id))
    say_origin(text, node)


cdef void say_shortage(string& text, Grant* grant) noexcept nogil:
    cdef int side = short_side(grant)
    cdef Account* account = &grant.memory.accounts[side]
    if not grant.held:
        text.append("is being allocated")
    elif grant.starved:
        text.append("the system has refused so far")
    elif fits(account, grant.needs.nbytes[side]):
        text.append("is asked for behind an earlier request that does not fit")
    else:
        text.append("is over the limit of ").append(readable(account.limit))
    if grant.held:
        text.append(". ").append(holders(account))


cdef void say_state(string& text, Node* root) noexcept nogil:
    cdef Job* job = <Job*>root
    if root.role == OPERATION:
        text.append("is running" if job.running or job.cursor.step or job.cursor.unit else "is queued")
    elif root.role == LEASE:
        text.append("is still open")
    elif root.role == GRANT:
        say_shortage(text, <Grant*>root)
    elif root.role == USER_EVENT:
        text.append("is not set")
    elif root.role == STREAM:
        text.append("has queued work that has not finished")
    elif is_named(root, "until"):
        text.append("has not seen its status; it only watches, and starts no sync")
    else:
        text.append("is giving memory back")


cdef void say_chain(string& text, vector[NodePointer]& chain) noexcept nogil:
    cdef size_t index = 0
    while index < chain.size():
        text.append(", which waits for " if index else "; it waits for ")
        if index == NAMED and chain.size() > 2 * NAMED + 1:
            index = chain.size() - NAMED
            text.append(to_string(index - NAMED)).append(" more, the last of which waits for ")
        say_name(text, chain[index])
        index += 1
    say_state(text.append(", which "), chain.back())


cdef str explain(Node* node):
    cdef string text
    cdef vector[NodePointer] chain
    lock()
    say_origin(text, node)
    if node.ended.load():
        pass
    elif node.role == STREAM:
        say_state(text.append("; it waits for another library's stream, which "), node)
    elif root_of(node) != NOT_A_ROOT:
        say_state(text.append("; it "), node)
    else:
        chain = chain_behind(node)
        if not chain.empty():
            say_chain(text, chain)
    unlock()
    return text.decode()
