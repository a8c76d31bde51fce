"""Submits a Python function as an operation, and gives it its tensors' memory when its turn has come."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cython.operator cimport dereference
from libcpp.algorithm cimport find, lower_bound
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from aiotensor._native.aio.deadlock cimport begin_hold, end_hold
from aiotensor._native.aio.wait_event cimport WaitEvent
from aiotensor._native.bindings.engine cimport Engine
from aiotensor._native.bindings.export cimport export_of, hold_exported
from aiotensor._native.bindings.function_threads cimport Body, new_function_job
from aiotensor._native.bindings.view cimport View
from aiotensor._native.core.exceptions cimport user_failure
from aiotensor._native.core.failure cimport Failure, share_failure
from aiotensor._native.core.graph cimport OPERATION, Node, release, retain, satisfy
from aiotensor._native.core.threads cimport lock, unlock
from aiotensor._native.devices.device cimport DEVICE, HOST
from aiotensor._native.executor.lanes cimport Job
from aiotensor._native.memory.accounts cimport this_thread
from aiotensor._native.memory.buffers cimport Buffer
from aiotensor._native.scheduler.footprint cimport merge_ranges
from aiotensor._native.scheduler.scheduler cimport Call
from aiotensor._native.scheduler.submit_run cimport Access, submit_run
from aiotensor._native.storage.storage cimport Range, Span, Storage, cut_unfolded, following, is_freed

cdef dict names = {}  # nodes point at their names, so those are kept for good


cdef class Outcome:
    """What the function returned. Or what it raised, which a failure alone would hold only weakly."""

    cdef object value

    def __call__(self):
        return self.value


cdef bint ends_before(const Range& range, const size_t& position) noexcept nogil:
    return range.end <= position


cdef bint meets(vector[Range]& merged, View view) except -1:
    for range in view.footprint().ranges:
        found = lower_bound(merged.begin(), merged.end(), range.begin, ends_before)
        if found != merged.end() and dereference(found).begin < range.end and range.begin < range.end:
            return True
    return False


cdef void fail_what_was_read(Job* job, Storage* storage, Range range, Failure* failure) noexcept:
    """The job turned out to write these bytes. Make it their writer, unless a later one is queued already."""
    cdef Span* span = cut_unfolded(storage, range)
    while span != NULL:
        if find(span.readers.begin(), span.readers.end(), <Node*>job) != span.readers.end():
            release(span.writer)
            span.writer = retain(job)
            for reader in span.readers:  # they were not ordered against it, so they may see either value
                if reader != job and reader.role == OPERATION and reader.failure == NULL:
                    if not reader.ended.load():
                        reader.failure = share_failure(failure)
                        reader.inherited = True
        span = following(span, range)


cdef class FunctionCall(Body):
    """Declare what the function reads, writes and is given, and then submit it once."""

    cdef Engine engine
    cdef bytes name
    cdef vector[Access] accesses
    cdef list views  # of the accesses, which point into them
    cdef list given  # (position among the accesses, whether it is writable)
    cdef object function
    cdef Outcome outcome

    def __cinit__(self, Engine engine not None, bytes name not None):
        self.engine = engine
        self.name = names.setdefault(name, name)
        self.views = []
        self.given = []

    def declare(self, View view not None, bint on_device, bint reads, bint writes):
        """Order the function by the bytes of `view`, and make them current on that side."""
        if view.engine is not self.engine:
            raise ValueError(
                f"{self.name.decode()}: tensor {view.id} belongs to another runtime; copy it with rt.tensor()"
            )
        view.check_memory(self.name, writes)
        if reads or writes:
            view.check_not_held(self.name, writes)
        self.accesses.push_back(
            Access(view.storage, view.footprint(), DEVICE if on_device else HOST, reads, writes, NULL)
        )
        self.views.append(view)

    def touches(self, list views):
        """For each view, whether it overlaps a read, and whether a write, of those declared so far."""
        cdef unordered_map[size_t, vector[Range]] read, written  # by storage
        cdef vector[Range]* ranges
        cdef View view
        for access in self.accesses:
            ranges = &written[access.storage.id] if access.writes else &read[access.storage.id]
            for range in access.footprint.ranges:
                if range.begin < range.end:
                    ranges.push_back(range)
        for entry in read:
            merge_ranges(read[entry.first])
        for entry in written:
            merge_ranges(written[entry.first])
        return [(meets(read[view.storage.id], view), meets(written[view.storage.id], view)) for view in views]

    def give(self, View view not None, bint on_device, bint reads, bint writable):
        """Add an export of `view` to the list that the function is called with."""
        self.declare(view, on_device, reads, False)
        self.given.append((len(self.views) - 1, writable))

    def submit(self, function, after):
        """A WaitEvent for `function(exports)`. If it raises, the exports in `function.changed` fail too."""
        cdef Call call
        _gates = self.engine.begin(&call, self.name, after)
        self.engine.check(self.name)
        cdef Outcome outcome = Outcome.__new__(Outcome)
        self.function, self.outcome = function, outcome
        cdef Job* job = new_function_job(&self.engine.scheduler.lanes)
        lock()
        submit_run(&call, job, self.accesses)
        if call.node != NULL:
            Py_INCREF(self)
            job.borrowed = <PyObject*>self
            satisfy(job)
        cdef WaitEvent event = self.engine.finish(&call, outcome)
        event.value_is_due = True
        return event

    cdef list exports(self):
        cdef list exports = []
        cdef Buffer* buffer
        cdef View view
        cdef Range range
        cdef size_t position
        for position, writable in self.given:
            view = self.views[position]
            view.check_memory(self.name, False)  # another library may have moved it since the call
            lock()
            buffer = hold_exported(self.accesses[position].buffer)
            unlock()
            range = view.range
            exports.append(export_of(buffer, range.begin, range.end - range.begin, not writable))
        return exports

    cdef Failure* fail_changed(self, Job* job, Failure* failure) except NULL:
        cdef Access access
        for number in getattr(self.function, "changed", ()):
            access = self.accesses[self.given[number][0]]
            lock()
            for range in access.footprint.ranges:
                if not is_freed(access.storage):
                    fail_what_was_read(job, access.storage, range, failure)
            unlock()
        return failure

    cdef Failure* execute(self, Job* job) except? NULL:
        cdef list holds = []
        lock()
        job.thread = this_thread()
        unlock()
        try:
            # With these, the function gets DeadlockError where it would wait for itself.
            holds.append(begin_hold(job, NULL, Range(0, 0), False))
            for access in self.accesses:
                if access.reads or access.writes:
                    for range in access.footprint.ranges:
                        holds.append(begin_hold(job, access.storage, range, access.writes))
            self.outcome.value = self.function(self.exports())
            return NULL
        except BaseException as error:
            self.outcome.value = error
            return self.fail_changed(job, user_failure(error))
        finally:
            for hold in holds:
                end_hold(hold)
            # Now, so that the memory of dropped tensors is back by the time that anybody sees the job end.
            self.function = self.views = self.outcome = None
