"""Who is inside which lease, so that waiting for oneself is an error rather than a hang."""

from asyncio import _get_running_loop, current_task
from threading import get_ident

cimport cython
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from aiotensor._native.core.graph cimport LEASE, NodePointer
from aiotensor._native.core.threads cimport lock, unlock

from aiotensor.errors import DeadlockError

cdef dict holds = {}  # Holds, as the keys of a dict, by task id, or by thread id outside any task
# Its critical section covers `holds` and each Hold's node, which any thread may free by ending the hold.
cdef object guard = object()


cdef class Hold:
    """A lease or a function of `rt.run`, and the task or thread that is inside it."""

    def __str__(self):
        return (
            f"the {'write' if self.writes else 'read'} lease that you hold on bytes "
            f"{self.range.begin}..{self.range.end} of tensor {self.storage.id}"
        )


cdef object running_task():
    loop = _get_running_loop()
    return None if loop is None else current_task(loop)


cdef bint anyone_holds() noexcept:
    return len(holds) != 0


cdef Hold begin_hold(Node* node, Storage* storage, Range range, bint writes):
    cdef Hold hold = Hold.__new__(Hold)
    hold.node = node
    hold.storage = storage
    hold.range = range
    hold.writes = writes
    hold.thread = get_ident()
    task = running_task()
    hold.holder = hold.thread if task is None else id(task)  # an abandoned task must stay collectable
    with cython.critical_section(guard):
        holds.setdefault(hold.holder, {})[hold] = None
    return hold


cdef int remove(Hold hold) except -1:
    del holds[hold.holder][hold]
    if not holds[hold.holder]:
        del holds[hold.holder]
    return 0


cdef int end_hold(Hold hold) except -1:
    with cython.critical_section(guard):
        hold.node = NULL
        return remove(hold)


cdef list own_holds():
    return [*holds.get(id(running_task()), ()), *holds.get(get_ident(), ())]


cdef inline bint is_open(Hold hold) noexcept:
    return hold.node != NULL and not hold.node.ended.load()


cdef int refuse(const char* name, Hold hold) except -1:
    if hold.node.role != LEASE:
        raise DeadlockError(
            f"{name.decode()}: it would wait for the function that rt.run is running on this thread. "
            "Use the function's own arrays, or make this call outside it"
        )
    raise DeadlockError(
        f"{name.decode()}: it would wait for {hold}. Use the lease's own array, or leave the block first"
    )


cdef int check_access(const char* name, Storage* storage, Range range, bint writes) except -1:
    cdef Hold hold
    if not holds:
        return 0
    with cython.critical_section(guard):
        for hold in own_holds():
            if hold.storage == storage and (writes or hold.writes) and is_open(hold):
                if max(range.begin, hold.range.begin) < min(range.end, hold.range.end):
                    refuse(name, hold)
    return 0


cdef int check_barrier(const char* name, PendingNodes* pending) except -1:
    cdef Hold hold
    with cython.critical_section(guard):
        for hold in own_holds():
            if is_open(hold) and hold.node.pending == pending:
                refuse(name, hold)
    return 0


cdef bint leads_to(Node* start, Node* goal) noexcept nogil:
    cdef vector[NodePointer] stack
    cdef unordered_set[NodePointer] seen
    cdef Node* node
    stack.push_back(start)
    while not stack.empty():
        node = stack.back()
        stack.pop_back()
        if node == goal:
            return True
        for edge in node.dependents:
            if edge.node.unmet and seen.insert(edge.node).second:  # a resolved node waits for nothing
                stack.push_back(edge.node)
        if node.is_work:  # a barrier waits for earlier work without edges
            for barrier in node.pending.barriers:
                if barrier.sequence > node.sequence and seen.insert(barrier).second:
                    stack.push_back(barrier)
    return False


cdef int check_wait(Node* node, bint blocks_thread) except -1:
    """Raise if `node` depends on a lease of the waiter's, even through other work."""
    cdef Hold hold
    cdef bint stuck
    if not holds:
        return 0
    with cython.critical_section(guard):
        if blocks_thread:  # then no task of this thread can leave its block
            thread = get_ident()
            groups = [list(group) for group in list(holds.values())]
            candidates = [hold for group in groups for hold in group if hold.thread == thread]
        else:
            candidates = own_holds()
        for hold in candidates:
            if is_open(hold):
                lock()
                stuck = leads_to(hold.node, node)
                unlock()
                if stuck:
                    refuse(node.name, hold)
    return 0
