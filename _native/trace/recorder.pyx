"""Records what a runtime does, by observing its pending nodes."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from aiotensor._native.bindings.engine cimport Engine
from aiotensor._native.core.graph cimport (
    ALLOCATION,
    BEGAN,
    DISPATCHED,
    ENDING,
    JOIN,
    LEASE,
    OPERATION,
    RAN,
    STREAM,
    SUBMITTED,
    Node,
    Observer,
    TraceEvent,
)
from aiotensor._native.core.threads cimport generation, lock, now, unlock
from aiotensor._native.executor.jobs cimport LANE_COUNT, Job
from aiotensor._native.memory.buffers cimport AllocationRequest, Budget, Memory
from aiotensor._native.scheduler.submit_lease cimport LeaseNode
from aiotensor._native.trace.chrome_json cimport (
    CALL_TRACK,
    EVENT_TRACK,
    FAILED,
    FIRST_LANE_TRACK,
    FUNCTION_TRACK,
    LEASE_TRACK,
    LOADER_TRACK,
    MEMORY_TRACK,
    NO_WORK_TRACK,
    STREAM_TRACK,
    SUCCEEDED,
    UNFINISHED,
    Arrow,
    Outcome,
    Sample,
    Slice,
    Timeline,
    write_json,
)


cdef cppclass Life:
    # What is known of a node that has not ended. What happened before the trace began has the time 0.
    int64_t submitted
    int64_t dispatched
    int64_t start
    bint began
    bint in_call
    vector[uint32_t] causes  # the slices that it has waited for


cdef cppclass Worker:
    uint32_t row  # from 1
    int64_t since
    uint64_t job  # of its latest slice
    size_t slice


cdef cppclass Recorder(Observer):
    Memory* memory
    double began
    Timeline timeline
    size_t room  # how many more records may be kept
    unordered_map[uint64_t, Life] lives
    unordered_map[size_t, Worker] workers
    uint32_t workers_of[<int>LANE_COUNT]
    Sample latest[2]


cdef inline int64_t clock(Recorder* recorder) noexcept nogil:
    return <int64_t>((now() - recorder.began) * 1e9)


cdef bint take_room(Recorder* recorder) noexcept nogil:
    if recorder.room:
        recorder.room -= 1
        return True
    if recorder.timeline.dropped == 0:
        recorder.timeline.full_at = clock(recorder)
    recorder.timeline.dropped += 1
    return False


cdef Slice* add_slice(
    Recorder* recorder, int track, const char* name, uint64_t number, int64_t start, int64_t stop
) noexcept nogil:
    if not take_room(recorder):
        return NULL
    recorder.timeline.slices.push_back(
        Slice(name, number, 0, 0, start, start, start, stop, 0, track, SUCCEEDED)
    )
    return &recorder.timeline.slices.back()


cdef void sample_pools(Recorder* recorder, int64_t time, bint always) noexcept nogil:
    cdef Budget* budget
    cdef Sample* latest
    cdef int side
    for side in range(2):
        budget = &recorder.memory.budgets[side]
        latest = &recorder.latest[side]
        if (
            always
            or latest.in_use != budget.in_use
            or latest.reserved != budget.pool.reserved
            or latest.waiting != budget.waiting.size()
        ):
            latest[0] = Sample(time, budget.in_use, budget.pool.reserved, budget.waiting.size(), side)
            if take_room(recorder):
                recorder.timeline.samples.push_back(latest[0])


cdef void note_chunk(Recorder* recorder, Job* job, Worker* worker, int64_t time) noexcept nogil:
    if worker.job == job.sequence:  # a worker's chunks of one job make one slice, until it turns to another
        recorder.timeline.slices[worker.slice].stop = time
        return
    if worker.row == 0:
        recorder.workers_of[<int>job.lane] += 1
        worker.row = recorder.workers_of[<int>job.lane]
    cdef int track = FIRST_LANE_TRACK + 2 * <int>job.lane + 1
    cdef Slice* slice = add_slice(recorder, track, job.name, job.sequence, worker.since, time)
    worker.job = 0
    if slice != NULL:
        slice.row = worker.row - 1
        worker.job = job.sequence
        worker.slice = recorder.timeline.slices.size() - 1


cdef bint is_under_way(Node* node) noexcept nogil:
    cdef Job* job = <Job*>node
    if node.role == LEASE:
        return (<LeaseNode*>node).opened.unmet == 0
    return node.role == OPERATION and (job.cursor.step or job.cursor.unit)


cdef int track_of(Node* node, Life* life) noexcept nogil:
    if node.role == LEASE:
        return LEASE_TRACK
    if node.role == ALLOCATION:
        return MEMORY_TRACK
    if node.role != OPERATION:
        return STREAM_TRACK if node.role == STREAM else EVENT_TRACK
    if not life.began:
        return NO_WORK_TRACK
    if (<Job*>node).steps.empty() and is_under_way(node):  # its work is no kernel's, but a Python function's
        return FUNCTION_TRACK
    return CALL_TRACK if life.in_call else FIRST_LANE_TRACK + 2 * <int>(<Job*>node).lane


cdef void describe(Slice* slice, Node* node, Life* life) noexcept nogil:
    cdef LeaseNode* lease = <LeaseNode*>node
    cdef Job* job = <Job*>node
    cdef AllocationRequest* request = <AllocationRequest*>node
    if node.role == ALLOCATION:
        slice.tensor = request.buffers.front().tensor_id
        slice.nbytes = request.needs.nbytes[0] + request.needs.nbytes[1]
    elif node.role == LEASE:
        slice.tensor = lease.storage.id
        slice.nbytes = lease.range.end - lease.range.begin
    elif node.role == OPERATION:
        slice.tensor = 0 if job.buffers.empty() else job.buffers.front().tensor_id
        if life.began:
            slice.dispatched = life.dispatched
            for step in job.steps:
                slice.nbytes += step.count * (step.kernel.target_size or step.kernel.source_size)


cdef bint add_node(Recorder* recorder, Node* node, Life* life, int64_t time, Outcome outcome) noexcept nogil:
    cdef int64_t start = life.start if life.began else time
    if node.role != OPERATION and node.role != LEASE:  # it only waits, so draw it from the call
        start = life.submitted
    cdef Slice* slice = add_slice(recorder, track_of(node, life), node.name, node.sequence, start, time)
    if slice == NULL:
        recorder.timeline.dropped += life.causes.size()
        return False
    slice.submitted = life.submitted
    slice.outcome = outcome
    describe(slice, node, life)
    for cause in life.causes:  # these arrows were counted against `room` already
        recorder.timeline.arrows.push_back(Arrow(cause, recorder.timeline.slices.size() - 1))
    return True


cdef void note_end(Recorder* recorder, Node* node, int64_t time) noexcept nogil:
    cdef Life* life = &recorder.lives[node.sequence]
    cdef vector[uint32_t] causes
    if node.role == JOIN:  # it is not drawn, so arrows pass through it
        causes.swap(life.causes)
        recorder.room += causes.size() if recorder.timeline.dropped == 0 else 0
    elif add_node(recorder, node, life, time, SUCCEEDED if node.failure == NULL else FAILED):
        causes.push_back(recorder.timeline.slices.size() - 1)
    else:
        recorder.timeline.dropped += node.dependents.size()  # its arrows
    recorder.lives.erase(node.sequence)
    for edge in node.dependents:
        if edge.node.pending == node.pending and edge.node.unmet:
            pass_on(recorder, causes, edge.node)


cdef void pass_on(Recorder* recorder, vector[uint32_t]& causes, Node* node) noexcept nogil:
    cdef size_t fitting = min(causes.size(), recorder.room)
    cdef vector[uint32_t]* known = &recorder.lives[node.sequence].causes
    known.insert(known.end(), causes.begin(), causes.begin() + fitting)
    recorder.room -= fitting
    if fitting < causes.size():
        take_room(recorder)
        recorder.timeline.dropped += causes.size() - fitting - 1


cdef void tell(Observer* observer, TraceEvent event, Node* node, void* worker) noexcept nogil:
    cdef Recorder* recorder = <Recorder*>observer
    cdef int64_t time = clock(recorder)
    cdef Life* life
    if event == SUBMITTED:
        recorder.lives[node.sequence].submitted = time
    elif event == DISPATCHED:
        recorder.lives[node.sequence].dispatched = time
    elif event == BEGAN:
        life = &recorder.lives[node.sequence]
        if not life.began:
            life.began = True
            life.start = time
            life.in_call = worker == NULL
        if worker != NULL:
            recorder.workers[<size_t>worker].since = time
    elif event == RAN:
        note_chunk(recorder, <Job*>node, &recorder.workers[<size_t>worker], time)
    elif event == ENDING:
        note_end(recorder, node, time)
    sample_pools(recorder, time, False)


cdef void attach(Recorder* recorder) noexcept nogil:
    recorder.began = now()
    for node in recorder.memory.pending.work:
        if is_under_way(node):
            recorder.lives[node.sequence].began = True
    sample_pools(recorder, 0, True)
    recorder.memory.pending.observer = recorder


cdef void detach(Recorder* recorder) noexcept nogil:
    cdef int64_t time = clock(recorder)
    recorder.memory.pending.observer = NULL
    for node in recorder.memory.pending.work:
        add_node(recorder, node, &recorder.lives[node.sequence], time, UNFINISHED)
    for node in recorder.memory.pending.others:
        if node.role != JOIN:
            add_node(recorder, node, &recorder.lives[node.sequence], time, UNFINISHED)
    sample_pools(recorder, time, True)


@cython.no_gc
cdef class Recording:
    """Records from when it is made until `stop`. Records beyond `most_records` are counted, not kept."""

    cdef Engine engine
    cdef Recorder* recorder
    cdef bint attached

    def __cinit__(self, Engine engine not None, uint32_t most_records):
        engine.check("trace")
        self.engine = engine
        self.recorder = new Recorder()
        self.recorder.tell = tell
        self.recorder.memory = engine.scheduler.memory
        self.recorder.room = self.recorder.timeline.most_records = most_records
        lock()
        self.attached = self.recorder.memory.pending.observer == NULL
        if self.attached:
            attach(self.recorder)
        unlock()
        if not self.attached:
            raise RuntimeError(
                "trace: this runtime is being traced already, and traces do not nest; leave that block first"
            )

    def __dealloc__(self):
        if self.attached:
            lock()
            self.recorder.memory.pending.observer = NULL
            unlock()
        del self.recorder

    def stop(self):
        """End it. False in a forked child, which must leave the file to its parent."""
        if self.engine.generation != generation():
            return False
        lock()
        if self.attached:
            detach(self.recorder)
        self.attached = False
        unlock()
        return True

    def write(self, file):
        """Write what was recorded before `stop`, once. It holds the GIL only for moments."""
        assert not self.attached and self.recorder != NULL
        cdef Recorder* recorder = self.recorder
        self.recorder = NULL
        try:
            write_json(&recorder.timeline, self.engine.name, file)
        finally:
            with nogil:
                del recorder


def note_loader_wait(Engine engine not None, double seconds, uint64_t batch):
    """A consumer has got `batch` just now, `seconds` after it asked."""
    if engine.scheduler.memory.pending.observer == NULL:
        return
    lock()
    cdef Recorder* recorder = <Recorder*>engine.scheduler.memory.pending.observer
    cdef int64_t time
    if recorder != NULL:  # another thread may have just ended the trace
        time = clock(recorder)
        add_slice(recorder, LOADER_TRACK, "next batch", batch, max(time - <int64_t>(seconds * 1e9), 0), time)
    unlock()
