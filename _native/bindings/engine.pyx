"""A scheduler as Python holds it, and the frame around every call into it."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.map cimport map as ordered_map
from libcpp.string cimport string
from libcpp.vector cimport vector

from aiotensor._native.aio.deadlock cimport check_barrier
from aiotensor._native.aio.wait_event cimport event_for, user_event_for
from aiotensor._native.core.deferred_release cimport drain_releases, drop_failure
from aiotensor._native.core.failure cimport DEVICE_LOST, Failure, describe, into_exception
from aiotensor._native.core.graph cimport (
    ALLOCATION,
    USER_EVENT,
    NodePointer,
    PendingNodes,
    advance,
    advance_and_unlock,
    new_barrier,
    new_node,
    note_if_lost,
    release,
    retain,
)
from aiotensor._native.core.threads cimport generation, lock, stopping, unlock
from aiotensor._native.devices.device cimport Backend, Device
from aiotensor._native.executor.stream_events cimport await_stream_event
from aiotensor._native.memory.accounts cimport Budget
from aiotensor._native.memory.pool_thread cimport trim
from aiotensor._native.scheduler.explain cimport list_pending, unlist_pending
from aiotensor._native.scheduler.scheduler cimport (
    check_open,
    check_running,
    close_scheduler,
    new_scheduler,
    release_scheduler,
    start_call,
)


cdef extern from *:
    """
    // Each task runs in a context of its own, which is far quicker to ask for than the task.
    static uintptr_t current_caller() {
        PyThreadState* thread = PyThreadState_Get();
        return thread->context ? (uintptr_t)thread->context : (uintptr_t)thread;
    }
    """
    uintptr_t current_caller()


cdef extern from *:
    """
    #include <cstdlib>
    // glibc lets a handler call exit again: the other handlers still run, and the later status counts.
    static void replace_success(int status, void*) { if (status == 0) exit(1); }
    static void exit_with_failure() { on_exit(replace_success, nullptr); }
    """
    void exit_with_failure()

ctypedef Scheduler* SchedulerPointer

# For exit, each with the generation that it belongs to. The lock guards both.
cdef ordered_map[SchedulerPointer, int] schedulers  # of the engines that live
cdef ordered_map[NodePointer, int] closings  # of those that were dropped, whose work may still be running


cdef struct Figures:
    size_t in_use
    size_t reserved
    size_t peak
    size_t limit
    size_t waiting


cdef object as_gates(const char* name, after):
    if after is None or isinstance(after, WaitEvent):
        return after
    try:
        gates = list(after) if not hasattr(after, "__await__") else [after]
    except TypeError:
        gates = [after]
    for gate in gates:
        if not isinstance(gate, WaitEvent):
            raise TypeError(
                f"{name.decode()}: after= takes a WaitEvent or several, got {type(gate).__name__}"
            )
    return gates


cdef int add_gate(Call* call, WaitEvent gate) except -1:
    if not gate.has_ended():
        gate.check_process()
    if gate.node != NULL:
        call.after.push_back(gate.node)
    return 0


@cython.no_gc
cdef class Engine:
    def __cinit__(
        self, Backend backend not None, size_t host_memory, host_limit, device_limit, double timeout,
        size_t workers, bint spins,
    ):
        cdef Device* device = backend.device
        cdef size_t on_host = host_memory if host_limit is None else host_limit
        cdef size_t on_device = (device.capacity or host_memory) if device_limit is None else device_limit
        self.name = device.name.decode()
        self.unified = device.unified
        self.pointers = device.pointers
        self.has_streams = device.record_event != NULL
        self.dlpack_device = (device.dlpack_type, device.dlpack_id)
        self.workers = workers
        self.prefetchers = set()  # of weak references: a WeakSet cannot be listed while a thread adds to it
        self.generation = generation()
        self.scheduler = new_scheduler(device, on_host, on_device, timeout, workers, spins)
        backend.device = NULL
        lock()
        list_pending(&self.scheduler.memory.pending)
        schedulers[self.scheduler] = self.generation
        unlock()

    def __dealloc__(self):
        if self.scheduler != NULL and self.generation == generation():
            lock()
            unlist_pending(&self.scheduler.memory.pending)
            schedulers.erase(self.scheduler)
            close_scheduler(self.scheduler)
            note_closing(self.scheduler.closed)
            release_scheduler(self.scheduler)
            advance_and_unlock()

    cdef object begin(self, Call* call, const char* name, after):
        start_call(call, self.scheduler, name)
        call.caller = current_caller()
        if after is None:
            return None
        gates = as_gates(name, after)
        if isinstance(gates, WaitEvent):
            add_gate(call, gates)
        else:
            for gate in gates:
                add_gate(call, gate)
        return gates

    cdef WaitEvent finish(self, Call* call, value):
        advance()
        if call.node != NULL and call.node.ended.load() and call.node.failure == NULL:
            release(call.node)
            call.node = NULL
        unlock()
        if call.refusal != NULL:
            raise into_exception(call.refusal)
        cdef WaitEvent event = event_for(call.node, value)
        if call.short_of_memory:
            for reference in list(self.prefetchers):
                prefetcher = reference()
                if prefetcher is not None:
                    prefetcher.give_way()
        drain_releases()
        return event

    cdef int check(self, const char* name) except -1:
        cdef Call call
        start_call(&call, self.scheduler, name)
        lock()
        check_running(&call)
        unlock()
        if call.refusal != NULL:
            raise into_exception(call.refusal)
        return 0

    cdef void* record_event(self, const char* name, stream) except NULL:
        # The caller stays in this engine's critical section until the event is being watched. So the runtime
        # cannot be closed, and its device destroyed, meanwhile.
        cdef uintptr_t handle = stream
        self.check(name)
        cdef Device* device = self.scheduler.memory.device
        cdef void* stream_event = NULL
        self.check_driver(name, device.record_event(device, handle, &stream_event))
        return stream_event

    cdef int order_stream(self, const char* name, stream, void* stream_event) except -1:
        # In the critical section, as for `record_event`.
        cdef uintptr_t handle = stream
        self.check(name)
        cdef Device* device = self.scheduler.memory.device
        return self.check_driver(name, device.order_stream(device, handle, stream_event))

    cdef int check_driver(self, const char* name, Failure* failure) except -1:
        if failure == NULL:
            return 0
        if failure.kind != DEVICE_LOST:
            failure.message = string(name).append(": ").append(failure.message)
            raise into_exception(failure)
        pending = &self.scheduler.memory.pending
        lock()
        drop_failure(note_if_lost(pending, failure))  # nobody else may be touching the device
        advance_and_unlock()
        pending.lost.seen = True
        raise describe(pending.lost)

    def check_open(self, bytes name):
        self.check(name)

    def event(self):
        cdef Call call
        start_call(&call, self.scheduler, "event")
        lock()
        if not check_open(&call):
            unlock()
            raise into_exception(call.refusal)
        cdef Node* node = new_node(&self.scheduler.memory.pending, call.name)
        node.role = USER_EVENT
        node.held = True
        unlock()
        return user_event_for(node, self)

    @cython.critical_section
    def record(self, stream):
        cdef Call call
        cdef void* stream_event = self.record_event("record", stream) if self.has_streams else NULL
        start_call(&call, self.scheduler, "record")
        lock()
        if stream_event != NULL:
            call.node = await_stream_event(&self.scheduler.watcher, stream_event)
        else:
            check_open(&call)
        return self.finish(&call, None)

    @cython.critical_section
    def join_streams(self, bytes name, later, earlier):
        """Have one of another library's streams wait for what has been queued on another so far."""
        cdef void* stream_event = self.record_event(name, earlier)
        cdef Device* device = self.scheduler.memory.device
        try:
            self.order_stream(name, later, stream_event)
        finally:
            device.drop_event(device, stream_event)

    def synchronize(self):
        cdef Call call
        start_call(&call, self.scheduler, "synchronize")
        check_barrier(call.name, &self.scheduler.memory.pending)
        lock()
        if check_running(&call):
            call.node = new_barrier(&self.scheduler.memory.pending, call.name)
        return self.finish(&call, None)

    def trim(self):
        cdef Call call
        start_call(&call, self.scheduler, "trim")
        lock()
        if check_running(&call):
            call.node = trim(self.scheduler.memory)
        return self.finish(&call, None)

    @cython.critical_section
    def close(self):
        cdef Call call
        start_call(&call, self.scheduler, "close")
        lock()
        if self.generation == generation() and not stopping():  # or else no thread is left to wait for
            close_scheduler(self.scheduler)
            call.node = retain(self.scheduler.closed)
        return self.finish(&call, None)

    def stats(self):
        cdef Figures figures[2]
        cdef Budget* budget
        cdef int side
        drain_releases()
        lock()
        for side in range(2):
            budget = &self.scheduler.memory.budgets[side]
            figures[side] = Figures(
                budget.in_use, budget.pool.reserved, budget.peak, budget.limit, budget.waiting.size()
            )
        cdef size_t to_device = self.scheduler.lanes.bytes_to_device
        cdef size_t to_host = self.scheduler.lanes.bytes_to_host
        cdef size_t pending = self.scheduler.memory.pending.work.size()
        unlock()
        return figures[0], figures[1], to_device, to_host, pending


# Exit

cdef void note_closing(Node* closing) noexcept:
    cdef vector[NodePointer] ended
    for entry in closings:
        if entry.first.ended.load():
            ended.push_back(entry.first)
    for node in ended:
        closings.erase(node)
        release(node)
    closings[retain(closing)] = generation()


def all_work(bint close):
    """Events that end when the work of every runtime has. With `close`, those that have any are closed."""
    cdef vector[NodePointer] nodes
    cdef Scheduler* scheduler
    lock()
    for entry in schedulers:
        scheduler = entry.first
        if entry.second != generation() or scheduler.memory.pending.work.empty():
            continue
        if close:
            close_scheduler(scheduler)
        nodes.push_back(new_barrier(&scheduler.memory.pending, "exit"))
    for closing in closings:
        if closing.second == generation():
            nodes.push_back(retain(closing.first))
    advance_and_unlock()
    return [event_for(node, None) for node in nodes]


cdef bint runs_work_before(PendingNodes* pending, uint64_t sequence) noexcept:
    if pending.active == 0:
        return False
    for node in pending.work:
        if node.sequence < sequence and node.unmet == 0:
            return True
    for node in pending.others:
        if node.sequence < sequence and node.role == ALLOCATION and not node.held:
            return True
    return False


def is_running_before(WaitEvent event not None):
    """Whether any work that was queued before an event of `all_work` is running, on any runtime."""
    cdef bint is_running = False
    lock()
    for entry in schedulers:
        if entry.second == generation():
            is_running |= runs_work_before(&entry.first.memory.pending, event.node.sequence)
    unlock()
    return is_running


def fail_at_exit():
    """Turn an exit status of 0 into 1, once the interpreter has been finalised."""
    exit_with_failure()
