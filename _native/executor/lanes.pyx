"""The threads that run jobs. chunks.pyx and runs.pyx decide how much a thread takes at a time."""

from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure, share_failure
from aiotensor._native.core.graph cimport (
    BEGAN,
    DISPATCHED,
    OPERATION,
    RAN,
    advance,
    advance_and_unlock,
    end,
    fail,
    leave_active,
    observe,
    satisfy,
)
from aiotensor._native.core.threads cimport lock, now, relax, sleep, start_thread, stopping, unlock
from aiotensor._native.devices.device cimport (
    FOR_BULK_DOWNLOADS,
    FOR_BULK_UPLOADS,
    FOR_DEVICE_WORK,
    FOR_DOWNLOADS,
    FOR_UPLOADS,
    QueueKind,
)
from aiotensor._native.executor.chunks cimport (
    SMALL_CHUNK,
    STEP,
    Chunk,
    chunk_weight,
    claim,
    is_bulk,
    next_chunk,
    run_chunk,
    whole,
)
from aiotensor._native.executor.commands cimport clear_worker, is_on_device
from aiotensor._native.executor.host_kernel cimport FILL
from aiotensor._native.executor.jobs cimport (
    ALL_LANES,
    BULK_DOWNLOADS,
    BULK_UPLOADS,
    DEVICE_LANE,
    DOWNLOAD_LANE,
    FILE_LANE,
    HOST_LANE,
    LANE_COUNT,
    UPLOAD_LANE,
    WRITE_LANE,
    Lane,
    LaneKind,
    all_claimed,
    has_begun,
    is_file_prefetch,
)
from aiotensor._native.executor.runs cimport (
    MANY_STEPS,
    Run,
    extend_run,
    is_short,
    issue_run,
    put_back,
    settle_run,
)
from aiotensor._native.executor.staging cimport stays_on_device
from aiotensor._native.memory.buffers cimport release_borrowed, release_buffer, retain_buffer


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    # All are weights.
    BRIEF = 32 << 10  # quicker than letting go of the lock, or than telling a worker that is awake
    STREAMING = 2 << 20  # more than a core's own cache holds, so reading the target first would be wasted

cdef enum:
    CACHED = 16  # unblocked prefetches, after which their files are taken to be in the page cache
    FEEDERS = 2  # threads that keep a stream busy: the second covers the gaps of the first

cdef double SPIN_SECONDS = 30e-6  # about what it costs to sleep and be woken

cdef const char* THREAD_NAMES[<int>LANE_COUNT]
THREAD_NAMES[:] = [b"at-host", b"at-upload", b"at-download", b"at-device", b"at-file", b"at-write"]


cdef void set_up_lanes(
    Lanes* lanes, Device* device, PendingNodes* pending, size_t workers, bint spins
) noexcept nogil:
    lanes.device = device
    lanes.pending = pending
    lanes.spins = spins
    set_up_lane(lanes, HOST_LANE, HOST_LANE, FOR_UPLOADS, workers)
    set_up_lane(lanes, UPLOAD_LANE, UPLOAD_LANE, FOR_UPLOADS, workers)
    set_up_lane(lanes, DOWNLOAD_LANE, DOWNLOAD_LANE, FOR_DOWNLOADS, workers)
    set_up_lane(lanes, FILE_LANE, FILE_LANE, FOR_UPLOADS, workers)
    set_up_lane(lanes, WRITE_LANE, WRITE_LANE, FOR_DOWNLOADS, workers)
    cdef size_t feeders = min(workers, <size_t>FEEDERS)
    set_up_lane(lanes, DEVICE_LANE, DEVICE_LANE, FOR_DEVICE_WORK, feeders)
    set_up_lane(lanes, BULK_UPLOADS, UPLOAD_LANE, FOR_BULK_UPLOADS, feeders)
    set_up_lane(lanes, BULK_DOWNLOADS, DOWNLOAD_LANE, FOR_BULK_DOWNLOADS, feeders)


cdef void set_up_lane(
    Lanes* lanes, int index, LaneKind kind, QueueKind queue_kind, size_t most_threads
) noexcept nogil:
    cdef Lane* lane = &lanes.lanes[index]
    lane.lanes = lanes
    lane.kind = kind
    lane.queue_kind = queue_kind
    lane.most_threads = most_threads


cdef void close_lanes(Lanes* lanes, Node* closing) noexcept nogil:
    lanes.closing = closing
    cdef int index
    for index in range(<int>ALL_LANES):
        closing.unmet += lanes.lanes[index].threads
        lanes.lanes[index].wakeup.notify_all()


# Jobs

cdef void set_up_job(Job* job, Lanes* lanes) noexcept nogil:
    job.lanes = lanes
    job.role = OPERATION
    job.on_queued = lanes.on_queued
    job.on_ready = start
    job.on_end = release_operands
    job.destroy = destroy_job


cdef void use_buffer(Job* job, Buffer* buffer) noexcept nogil:
    if buffer != NULL and buffer.visitor != job:
        buffer.visitor = job
        job.buffers.push_back(retain_buffer(buffer))


cdef LaneKind lane_of(Step* step) noexcept nogil:
    if step.kernel.writes_files:
        return WRITE_LANE
    if step.kernel.reads_files:
        return FILE_LANE
    if is_on_device(step.target):
        return DEVICE_LANE if is_on_device(step.source) or step.kernel.kind == FILL else UPLOAD_LANE
    return DOWNLOAD_LANE if is_on_device(step.source) else HOST_LANE


cdef void add_step(Job* job, Step step) noexcept nogil:
    use_buffer(job, step.target.buffer)
    use_buffer(job, step.source.buffer)
    cdef LaneKind lane = lane_of(&step)
    if job.lane == HOST_LANE or job.lane == DEVICE_LANE and lane != HOST_LANE or lane >= FILE_LANE:
        job.lane = lane
    job.weight += max(step.count * step.kernel.weight, <size_t>STEP)
    job.uses_host = job.uses_host or not stays_on_device(&step)
    job.steps.push_back(step)


cdef void release_operands(Node* node) noexcept nogil:
    cdef Job* job = <Job*>node
    cdef vector[Step] steps
    steps.swap(job.steps)  # a range may remember the job for long, so it keeps nothing large
    for buffer in job.buffers:
        if buffer.visitor == job:
            buffer.visitor = NULL
        release_buffer(buffer)
    job.buffers.clear()
    release_borrowed(job.borrowed)
    job.borrowed = NULL


cdef void destroy_job(Node* node) noexcept nogil:
    cdef Job* job = <Job*>node
    del job


cdef void start(Node* node) noexcept nogil:
    if node.failure == NULL:
        dispatch(<Job*>node)
    else:
        end(node)


cdef inline bint may_run_in_call(Job* job, size_t most) noexcept nogil:
    return job.lane == HOST_LANE and job.weight <= most and job.lanes.device.inline_work


cdef bint suits_the_call(Job* job) noexcept nogil:
    if not (job.in_call and may_run_in_call(job, INLINE)):
        return False
    return not job.ahead or job.weight <= BRIEF or not job.lanes.spins


cdef inline bint suits_a_consumer(Job* job) noexcept nogil:
    if not (job.ahead and job.weight <= SMALL_CHUNK and job.lanes.device.inline_work):
        return False
    return job.lane == HOST_LANE or job.lanes.lanes[<int>job.lane].unblocked >= CACHED


cdef inline void note_blocking(Job* job, bint blocked) noexcept nogil:
    cdef Lane* lane = &job.lanes.lanes[<int>job.lane]
    lane.unblocked = 0 if blocked else lane.unblocked + 1


cdef Failure* run_in_call(Job* job) noexcept nogil:
    observe(job.pending, BEGAN, job, NULL)
    cdef bint unlocks = job.weight > BRIEF or job.lane != HOST_LANE
    cdef bint blocked = False
    if unlocks:
        unlock()
    cdef Failure* failure = run_chunk(NULL, whole(job), &blocked)
    if unlocks:
        lock()
    if is_file_prefetch(job):
        note_blocking(job, blocked)
    return failure


cdef void dispatch(Job* job) noexcept nogil:
    """Run a job whose turn has come, whether or not it has a failure to report."""
    cdef Lanes* lanes = job.lanes
    cdef Failure* failure = NULL
    if not has_begun(job):  # as it has on a follower, or in a run
        observe(lanes.pending, DISPATCHED, job, NULL)
    job.flags.streaming = job.weight >= STREAMING
    job.flags.merges = job.steps.size() >= MANY_STEPS
    if lanes.pending.lost != NULL:
        failure = share_failure(lanes.pending.lost)
    elif suits_the_call(job):
        failure = run_in_call(job)
    elif not all_claimed(job):
        failure = enqueue(job)
        if failure == NULL:
            return
    job.delivered = failure == NULL
    fail(job, failure)
    end(job)


cdef Failure* enqueue(Job* job) noexcept nogil:
    cdef Lane* lane = &job.lanes.lanes[<int>job.lane]
    cdef Failure* failure = NULL
    job.is_bulk = is_bulk(job)
    if job.is_bulk:
        lane = &job.lanes.lanes[<int>(BULK_UPLOADS if job.lane == UPLOAD_LANE else BULK_DOWNLOADS)]
    # More threads would each wait for one short job, where the next that is back takes them all.
    if lane.in_short_runs < FEEDERS or not is_short(job):
        failure = call_worker(lane, suits_a_consumer(job))
    if failure == NULL:
        job.pending.active += 1
        (&lane.small if job.weight <= chunk_weight(job) else &lane.large).push_back(job)
    return failure


cdef bint run_one_inline(Lanes* lanes) noexcept nogil:
    """Run one small prefetch on the consumer's thread, which is quicker for it than to sleep and be woken."""
    cdef Lane* lane = &lanes.lanes[<int>HOST_LANE]
    if not can_be_helped(lane):
        lane = &lanes.lanes[<int>FILE_LANE]
    if not can_be_helped(lane):
        return False
    cdef Job* job = lane.small.front()
    lane.small.pop_front()
    job.cursor = whole(job).last
    job.running = 1
    finish_chunk(lane, job, run_in_call(job))
    return True


cdef inline bint can_be_helped(Lane* lane) noexcept nogil:
    return not lane.small.empty() and suits_a_consumer(lane.small.front())


# Workers

cdef Failure* call_worker(Lane* lane, bint helped) noexcept nogil:
    """See to it that a thread will look at the queues. Fails only if the lane has none and can get none."""
    cdef size_t awake = lane.threads - lane.sleeping
    lane.arrivals.fetch_add(1)
    # A consumer that helps has the last core.
    if lane.searching or helped and awake and awake + 1 >= lane.most_threads:
        return NULL
    if lane.sleeping:
        lane.sleeping -= 1
        lane.wake_ups += 1
        lane.searching += 1
        lane.wakeup.notify_one()
        return NULL
    if lane.threads == lane.most_threads:
        return NULL
    cdef Failure* failure = start_thread(THREAD_NAMES[<int>lane.kind], work, lane, &lane.wakeup)
    if failure == NULL:
        lane.threads += 1
        lane.searching += 1
    elif lane.threads:
        del failure
        return NULL
    return failure


cdef inline bint has_work(Lane* lane) noexcept nogil:
    return not (lane.small.empty() and lane.large.empty())


cdef void finish_chunk(Lane* lane, Job* job, Failure* failure) noexcept nogil:
    cdef PendingNodes* pending = lane.lanes.pending
    if failure == NULL and pending.lost != NULL:
        failure = share_failure(pending.lost)
    job.broken |= failure != NULL
    fail(job, failure)
    job.running -= 1
    if not all_claimed(job):
        if job.flags.overlapping:
            lane.large.push_back(job)
    elif job.running == 0:
        job.delivered = not job.broken
        end(job)
        advance()
        leave_active(pending)


cdef void finish_early_chunk(Chunk* chunk) noexcept nogil:
    """The job goes on as usual once it is ready, and then finds this chunk done."""
    chunk.job.broken |= chunk.failure != NULL
    fail(chunk.job, chunk.failure)


cdef void work_on(Lane* lane, WorkerContext* worker, Run* run) noexcept nogil:
    run.chunks.assign(1, claim(lane))
    cdef bint is_quick = is_short(run.chunks[0].job)
    extend_run(lane, run)
    lane.searching -= 1
    lane.in_short_runs += is_quick
    if has_work(lane):
        call_worker(lane, lane.large.empty() and can_be_helped(lane))
    run_unlocked(worker, run)
    lane.in_short_runs -= is_quick
    lane.searching += 1  # so that what this run sets free wakes nobody: this thread takes it next
    put_back(lane, run)

    cdef size_t index
    for index in range(run.chunks.size()):
        chunk = &run.chunks[index]
        if index:  # a trace draws the time of a run on its first job
            if chunk.is_early:
                observe(chunk.job.pending, DISPATCHED, chunk.job, NULL)
            observe(chunk.job.pending, BEGAN, chunk.job, worker)
            observe(chunk.job.pending, RAN, chunk.job, worker)
        if chunk.is_early:
            finish_early_chunk(chunk)
            satisfy(chunk.job)
            advance()
        else:
            finish_chunk(lane, chunk.job, chunk.failure)


cdef void run_first_chunk(Job* job, WorkerContext* worker) noexcept nogil:
    observe(job.pending, DISPATCHED, job, NULL)
    cdef Run run
    run.chunks.push_back(next_chunk(job))
    run_unlocked(worker, &run)
    finish_early_chunk(&run.chunks[0])


cdef void run_unlocked(WorkerContext* worker, Run* run) noexcept nogil:
    cdef Job* first = run.chunks[0].job
    cdef Lanes* lanes = first.lanes
    observe(lanes.pending, BEGAN, first, worker)
    advance_and_unlock()
    if first.weight > INLINE:
        sched_yield()  # with a worker on every core, a loop that has woken would wait out a whole time slice
    issue_run(worker, run)
    lock()
    observe(lanes.pending, RAN, first, worker)
    if is_file_prefetch(first):
        note_blocking(first, run.blocked)
    lanes.bytes_to_device += worker.bytes_to_device
    lanes.bytes_to_host += worker.bytes_to_host
    worker.bytes_to_device = worker.bytes_to_host = 0
    settle_run(worker, run)


cdef void spin(Lane* lane) noexcept nogil:
    cdef size_t arrivals = lane.arrivals.load()
    cdef double deadline = now() + SPIN_SECONDS
    advance_and_unlock()
    while lane.arrivals.load() == arrivals and now() < deadline:
        relax()
    lock()


cdef inline bint must_leave(Lane* lane) noexcept nogil:
    return stopping() or lane.lanes.closing != NULL


cdef void rest(Lane* lane) noexcept nogil:
    advance()
    if lane.lanes.spins and lane.searching == 1 and not has_work(lane):
        spin(lane)
    if has_work(lane):
        return
    lane.searching -= 1
    lane.sleeping += 1
    while lane.wake_ups == 0 and not must_leave(lane):
        sleep(&lane.wakeup, -1)
    if lane.wake_ups:
        lane.wake_ups -= 1


cdef void work(void* context) noexcept nogil:
    cdef Lane* lane = <Lane*>context
    cdef WorkerContext* worker = new WorkerContext()
    cdef Run run
    worker.device, worker.kind = lane.lanes.device, lane.queue_kind
    while not must_leave(lane):
        if has_work(lane):
            work_on(lane, worker, &run)
        else:
            rest(lane)
    if not stopping():
        advance_and_unlock()
        clear_worker(worker)
        lock()
        satisfy(lane.lanes.closing)
    del worker
    advance()
