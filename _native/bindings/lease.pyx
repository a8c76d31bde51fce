"""A lease as Python holds it. However it is dropped, the operations behind it go on."""

cimport cython
from libcpp.vector cimport vector

from aiotensor._native.aio.deadlock cimport begin_hold, check_wait, end_hold
from aiotensor._native.aio.wait_event cimport WaitEvent, event_for
from aiotensor._native.aio.watchdog cimport note_origin
from aiotensor._native.bindings.engine cimport as_gates
from aiotensor._native.bindings.export cimport export_of, hold_exported
from aiotensor._native.bindings.view cimport View
from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.exceptions cimport user_failure
from aiotensor._native.core.failure cimport CLOSED, Failure, new_failure, share_failure
from aiotensor._native.core.graph cimport (
    AS_OWN,
    ERRORS,
    Node,
    advance_and_unlock,
    depend,
    new_node,
    release,
    retain,
    satisfy,
)
from aiotensor._native.core.threads cimport generation, lock
from aiotensor._native.devices.device cimport DEVICE, HOST
from aiotensor._native.executor.stream_events cimport (
    StreamPoint,
    await_stream_event,
    borrow_points,
    return_points,
)
from aiotensor._native.memory.buffers cimport Buffer
from aiotensor._native.scheduler.footprint cimport Footprint
from aiotensor._native.scheduler.scheduler cimport Call
from aiotensor._native.scheduler.submit_lease cimport (
    LeaseNode,
    enter_lease,
    leave_lease,
    submit_lease,
    withdraw_lease,
)
from aiotensor._native.storage.storage cimport Range


def keep_gates(bytes name, after):
    """Events that end with those of `after`, but do not keep an unset one from failing when it is dropped."""
    cdef WaitEvent gate, kept
    gates = as_gates(name, after)
    copies = []
    for gate in [gates] if isinstance(gates, WaitEvent) else gates or ():
        kept = event_for(NULL, None)
        kept.generation = gate.generation
        lock()
        kept.node = retain(gate.node)
        advance_and_unlock()
        copies.append(kept)
    return copies


@cython.no_gc
cdef class LeaseHandle:
    """Submitted when made. Wait for `opened()`, then `enter` and `leave`; or else `withdraw`.

    It has a node for each range of its view, and the block begins when they have all opened.
    """

    cdef View view
    cdef vector[LeaseNode*] nodes
    cdef Node* opening
    cdef list holds  # while the block runs

    def __cinit__(self, View view not None, bint on_device, bint writes, after):
        cdef Call call
        cdef Footprint* footprint = view.footprint()
        self.view = view
        _gates = view.engine.begin(&call, "on_device" if on_device else "on_host", after)
        view.check_memory(call.name, writes)
        view.check_not_held(call.name, writes)
        self.nodes.reserve(footprint.ranges.size())
        lock()
        for range in footprint.ranges:
            submit_lease(&call, view.storage, range, DEVICE if on_device else HOST, writes)
            if call.node == NULL:
                break
            self.nodes.push_back(<LeaseNode*>call.node)
            call.node = NULL
        if call.refusal == NULL:
            self.join_openings()
        else:
            self.withdraw_all()
        view.engine.finish(&call, None)
        for node in self.nodes:
            note_origin(node)

    def __dealloc__(self):
        cdef bint was_entered = self.holds is not None
        self.end_holds()
        if self.nodes.empty() or self.view.engine.generation != generation():
            return
        lock()
        if not was_entered:
            self.withdraw_all()
        elif self.nodes[0].writes:
            self.leave_all(new_failure(CLOSED, b"a write lease was dropped inside its block"), NULL)
        else:
            self.leave_all(NULL, NULL)
        advance_and_unlock()

    # These four need the lock.

    cdef void join_openings(self) noexcept:
        if self.nodes.size() == 1:
            self.opening = retain(self.nodes[0].opened)
            return
        self.opening = new_node(self.nodes[0].pending, self.nodes[0].name)
        for node in self.nodes:
            depend(self.opening, node.opened, ERRORS | AS_OWN)
        satisfy(self.opening)

    cdef void withdraw_all(self) noexcept:
        for node in self.nodes:
            withdraw_lease(node)
        self.release_all()

    cdef void leave_all(self, Failure* failure, Node* stream_event) noexcept:
        for node in self.nodes:
            leave_lease(node, share_failure(failure) if failure != NULL else failure, stream_event)
        drop_failure(failure)
        self.release_all()

    cdef void release_all(self) noexcept:
        for node in self.nodes:
            release(node)
        release(self.opening)
        self.nodes.clear()
        self.opening = NULL

    cdef int end_holds(self) except -1:
        holds, self.holds = self.holds, None
        for hold in holds or ():
            end_hold(hold)
        return 0

    def opened(self, bint blocks_thread):
        if not self.opening.ended.load():
            for node in self.nodes:
                check_wait(node, blocks_thread)
        lock()
        retain(self.opening)
        advance_and_unlock()
        return event_for(self.opening, None)

    def withdraw(self):
        if self.holds is not None:  # interrupted between `enter` and the block, which has written nothing
            self.end(None, NULL)
        elif not self.nodes.empty():
            lock()
            self.withdraw_all()
            advance_and_unlock()

    def enter(self):
        cdef Buffer* buffer = NULL
        cdef LeaseNode* first = self.nodes[0]
        cdef Range range = self.view.range
        if self.view.guard is not None:  # the entry may have waited for a long time
            self.view.check_memory(first.name, False)
        lock()
        if first.held:
            buffer = hold_exported(first.buffers.front())
        advance_and_unlock()
        if buffer == NULL:  # the runtime was closed, or its device lost, since the lease opened
            self.view.engine.check(first.name)
        export = export_of(buffer, range.begin, range.end - range.begin, not first.writes)
        export.fence_stream(0, None)
        self.holds = []
        for node in self.nodes:
            self.holds.append(begin_hold(node, self.view.storage, node.range, node.writes))
        lock()
        for node in self.nodes:
            enter_lease(node)  # last, because it can no longer be withdrawn
        advance_and_unlock()
        return export

    def order(self, stream):
        """Have `stream` wait for the earlier leases that the block begins behind. False if none."""
        cdef vector[StreamPoint*] points
        lock()
        for node in self.nodes:
            borrow_points(node, points)
        advance_and_unlock()
        cdef bint is_behind = not points.empty()
        try:
            with cython.critical_section(self.view.engine):
                for point in points:
                    self.view.engine.order_stream(self.nodes[0].name, stream, point.handle)
        finally:
            lock()
            return_points(points)
            advance_and_unlock()
        return is_behind

    def leave(self, error, stream):
        """End the lease once `stream`, unless it is None, has passed this point."""
        cdef const char* name = self.nodes[0].name
        cdef void* stream_event = NULL
        with cython.critical_section(self.view.engine):  # for `record_event`
            try:
                if stream is not None and self.view.engine.has_streams:
                    stream_event = self.view.engine.record_event(name, stream)
                else:
                    self.view.engine.check(name)
            except BaseException as trouble:
                self.end(trouble if error is None else error, NULL)
                if error is None:
                    raise
            else:
                self.end(error, stream_event)

    cdef int end(self, error, void* stream_event) except -1:
        cdef Node* passed = NULL
        if stream_event != NULL:  # first, while no Python code has run that could close the runtime
            lock()
            passed = await_stream_event(&self.view.engine.scheduler.watcher, stream_event)
            advance_and_unlock()
        cdef Failure* failure = NULL
        if error is not None and self.nodes[0].writes:
            failure = user_failure(error)
            failure.seen = True
        self.end_holds()
        if self.view.engine.generation != generation():
            self.nodes.clear()
            return 0
        lock()
        self.leave_all(failure, passed)
        release(passed)
        advance_and_unlock()
        return 0
