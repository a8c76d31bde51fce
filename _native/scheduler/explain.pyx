"""Says what a pending node waits for, down to the root: a node that waits for no other."""

from libc.stdint cimport uint64_t
from libcpp.string cimport string, to_string
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from aiotensor._native.core.graph cimport (
    ALLOCATION,
    JOIN,
    LEASE,
    OPERATION,
    POOL_THREAD,
    STATUS_CHANGE,
    STREAM,
    USER_EVENT,
    NodePointer,
)
from aiotensor._native.core.threads cimport lock, unlock
from aiotensor._native.executor.lanes cimport Job
from aiotensor._native.memory.accounts cimport AllocationRequest, Budget, fits
from aiotensor._native.memory.oom cimport describe_holders, readable
from aiotensor._native.scheduler.submit_lease cimport LeaseNode

ctypedef PendingNodes* PendingPointer

cdef enum:
    NAMED = 2  # nodes, at each end of a long chain


cdef enum Root:
    NOT_A_ROOT
    NEEDS_TIME  # it is running, or queued to run
    NEEDS_SOMEBODY  # the user's code, or another library, has to act


cdef unordered_set[PendingPointer] all_pending


cdef void list_pending(PendingNodes* pending) noexcept:
    all_pending.insert(pending)


cdef void unlist_pending(PendingNodes* pending) noexcept:
    all_pending.erase(pending)


# The search. Edges only point forwards, so it spreads from the roots until it meets the goal.

cdef Root root_of(Node* node) noexcept nogil:
    if node.role == OPERATION:
        return NOT_A_ROOT if node.unmet else NEEDS_TIME
    if node.role == JOIN:
        if node.trigger == STATUS_CHANGE:
            return NEEDS_SOMEBODY
        return NEEDS_TIME if node.trigger == POOL_THREAD else NOT_A_ROOT
    if node.role == ALLOCATION and (<AllocationRequest*>node).deferred:  # the wait before it is the cause
        return NOT_A_ROOT
    if node.held or node.role == STREAM:
        return NEEDS_SOMEBODY
    return NEEDS_TIME if node.role == ALLOCATION else NOT_A_ROOT


cdef inline void reach(vector[NodePointer]& reached, Node* node, Node* blocker) noexcept nogil:
    if node.blocker == NULL:
        node.blocker = blocker
        reached.push_back(node)


cdef size_t barriers_before(PendingNodes* pending, uint64_t sequence) noexcept nogil:
    cdef size_t middle, low = 0, high = pending.barriers.size()
    while low < high:
        middle = (low + high) // 2
        if pending.barriers[middle].sequence < sequence:
            low = middle + 1
        else:
            high = middle
    return low


cdef void reach_barrier(vector[NodePointer]& reached, Node* node) noexcept nogil:
    # A barrier has no edges. It follows the work since the barrier before it, and that barrier.
    cdef PendingNodes* pending = node.pending
    cdef size_t index = barriers_before(pending, node.sequence)
    if index < pending.barriers.size() and pending.barriers[index] == node:
        index += 1
    elif not node.is_work:
        return
    if index < pending.barriers.size():
        reach(reached, pending.barriers[index], node)


cdef void spread(vector[NodePointer]& reached, Root kind, Node* goal) noexcept nogil:
    cdef size_t position = reached.size()
    cdef Node* node
    for pending in all_pending:
        for node in pending.work:
            if root_of(node) == kind:
                reach(reached, node, node)
        for node in pending.others:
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
        if node.pending != NULL:
            reach_barrier(reached, node)


cdef vector[NodePointer] chain_behind(Node* goal) noexcept nogil:
    """The shortest way from `goal` to a root, without `goal` and the joins. Empty if there is none."""
    cdef vector[NodePointer] reached, chain
    spread(reached, NEEDS_SOMEBODY, goal)  # first, since running work is never why something hangs
    if goal.blocker == NULL:
        spread(reached, NEEDS_TIME, goal)
    cdef Node* node = goal
    while node.blocker != NULL and node.blocker != node:
        node = node.blocker
        if node.role == LEASE and (<LeaseNode*>node).opened == goal:  # to the user, both are the lease
            continue
        if node.role != JOIN or node.blocker == node:
            chain.push_back(node)
    for node in reached:
        node.blocker = NULL
    return chain


# The message

cdef int short_side(AllocationRequest* request) noexcept nogil:
    cdef size_t on_device = request.needs.nbytes[1]
    return request.needs.nbytes[0] == 0 or on_device and not fits(&request.memory.budgets[1], on_device)


cdef void say_origin(string& text, Node* node) noexcept nogil:
    if node.origin != NULL:
        text.append(" (").append(node.origin).append(")")


cdef void say_name(string& text, Node* node) noexcept nogil:
    cdef LeaseNode* lease = <LeaseNode*>node
    cdef int side
    if node.role == LEASE:
        text.append("the ").append(node.name).append(" write" if lease.writes else " read")
        text.append(" lease on tensor ").append(to_string(lease.storage.id))
    elif node.role == ALLOCATION:
        side = short_side(<AllocationRequest*>node)
        text.append(readable((<AllocationRequest*>node).needs.nbytes[side]))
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


cdef void say_memory_wait(string& text, AllocationRequest* request) noexcept nogil:
    cdef int side = short_side(request)
    cdef Budget* budget = &request.memory.budgets[side]
    if not request.held:
        text.append("is being allocated")
    elif request.refused:
        text.append("the system has refused so far")
    elif fits(budget, request.needs.nbytes[side]):
        text.append("is asked for behind an earlier request that does not fit")
    else:
        text.append("is over the limit of ").append(readable(budget.limit))
    if request.held:
        text.append(". ").append(describe_holders(budget))


cdef void say_state(string& text, Node* root) noexcept nogil:
    cdef Job* job = <Job*>root
    if root.role == OPERATION:
        text.append("is running" if job.running or job.cursor.step or job.cursor.unit else "is queued")
    elif root.role == LEASE:
        text.append("is still open")
    elif root.role == ALLOCATION:
        say_memory_wait(text, <AllocationRequest*>root)
    elif root.role == USER_EVENT:
        text.append("is not set")
    elif root.role == STREAM:
        text.append("has queued work that has not finished")
    elif root.trigger == STATUS_CHANGE:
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
