"""The threads that run jobs. Large jobs are cut into chunks, which all the threads of a lane share."""

from aiotensor._native.core.deferred_release cimport drop_failure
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
    note_if_lost,
    observe,
    satisfy,
)
from aiotensor._native.core.threads cimport lock, now, relax, sleep, start_thread, stopping, unlock
from aiotensor._native.devices.device cimport FOR_DEVICE_WORK, FOR_DOWNLOADS, FOR_UPLOADS
from aiotensor._native.executor.commands cimport PIECE, STAGING, clear_worker, flush, is_on_device
from aiotensor._native.executor.host_kernel cimport FILL
from aiotensor._native.executor.staging cimport run_step, stays_on_device
from aiotensor._native.memory.buffers cimport end_keeper, release_borrowed, release_buffer, retain_buffer
from aiotensor._native.memory.forecast cimport add_keeper


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #include <sys/resource.h>
    static long times_blocked() {
        struct rusage usage;
        getrusage(RUSAGE_THREAD, &usage);
        return usage.ru_nvcsw;
    }
    """
    long times_blocked()

cdef enum:
    # All are weights.
    BRIEF = 32 << 10  # quicker than letting go of the lock, or than telling a worker that is awake
    SMALL_CHUNK = 1 << 20
    LARGE_CHUNK = 4 << 20
    FILE_CHUNK = 16 << 20
    TURN = 16 << 20  # then a job goes to the back, so that a huge one holds up no other
    STREAMING = 2 << 20  # more than a core's own cache holds, so reading the target first would be wasted
    HEAVY_UNIT = 4096  # such as an image: a chunk may end after any one
    STEP = 256  # the least that a step costs

cdef enum:
    CACHED = 16  # unblocked prefetches, after which their files are taken to be in the page cache
    MANY_STEPS = 8

cdef size_t DEVICE_CHUNK = <size_t>2 << 30  # a few milliseconds of a GPU
cdef double SPIN_SECONDS = 30e-6  # about what it costs to sleep and be woken

cdef const char* THREAD_NAMES[<int>LANE_COUNT]
THREAD_NAMES[:] = [b"at-host", b"at-upload", b"at-download", b"at-device", b"at-file", b"at-write"]


cdef struct Chunk:
    Job* job
    Cursor first
    Cursor last


cdef void set_up_lanes(
    Lanes* lanes, Device* device, PendingNodes* pending, size_t workers, bint spins
) noexcept nogil:
    lanes.device = device
    lanes.pending = pending
    lanes.spins = spins
    cdef int kind
    for kind in range(<int>LANE_COUNT):
        lanes.lanes[kind].lanes = lanes
        lanes.lanes[kind].kind = <LaneKind>kind
        lanes.lanes[kind].most_threads = workers
    # These only feed and watch a stream; a second thread covers the gaps of the first.
    lanes.lanes[<int>DEVICE_LANE].most_threads = min(workers, <size_t>2)


cdef void close_lanes(Lanes* lanes, Node* closing) noexcept nogil:
    lanes.closing = closing
    cdef int kind
    for kind in range(<int>LANE_COUNT):
        closing.unmet += lanes.lanes[kind].threads
        lanes.lanes[kind].wakeup.notify_all()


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
        if buffer.owner != NULL:
            mark_keeper(job)


cdef void mark_keeper(Job* job) noexcept nogil:
    if not job.is_keeper:
        job.is_keeper = True
        add_keeper()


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
    if job.is_keeper:
        job.is_keeper = False
        end_keeper(job.sequence)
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


cdef size_t chunk_weight(Job* job) noexcept nogil:
    if job.flags.overlapping:
        return PIECE
    if not job.uses_host:
        return DEVICE_CHUNK
    if not job.lanes.device.unified and job.lane != HOST_LANE:
        return STAGING
    # Two threads that fault in the same huge page both clear it, so chunks are as large as sharing allows.
    if job.lane >= FILE_LANE and not job.ahead and job.weight >= FILE_CHUNK:
        return FILE_CHUNK
    return LARGE_CHUNK if job.ahead or job.weight >= 4 * LARGE_CHUNK else SMALL_CHUNK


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


cdef inline bint is_file_prefetch(Job* job) noexcept nogil:
    return job.ahead and job.lane == FILE_LANE


cdef inline void note_blocking(Job* job, bint blocked) noexcept nogil:
    cdef Lane* lane = &job.lanes.lanes[<int>job.lane]
    lane.unblocked = 0 if blocked else lane.unblocked + 1


cdef Failure* run_in_call(Job* job) noexcept nogil:
    observe(job.pending, BEGAN, job, NULL)
    cdef bint unlocks = job.weight > BRIEF or job.lane != HOST_LANE
    cdef bint blocked = False
    if unlocks:
        unlock()
    cdef Failure* failure = run_chunk(NULL, Chunk(job, Cursor(0, 0), Cursor(job.steps.size(), 0)), &blocked)
    if unlocks:
        lock()
    if is_file_prefetch(job):
        note_blocking(job, blocked)
    return failure


cdef void dispatch(Job* job) noexcept nogil:
    """Run a job whose turn has come, whether or not it has a failure to report."""
    cdef Lanes* lanes = job.lanes
    cdef Lane* lane = &lanes.lanes[<int>job.lane]
    cdef Failure* failure = NULL
    if not is_before(Cursor(0, 0), job.cursor):  # or a follower has begun it
        observe(lanes.pending, DISPATCHED, job, NULL)
    job.flags.streaming = job.weight >= STREAMING
    job.flags.merges = job.steps.size() >= MANY_STEPS
    if lanes.pending.lost != NULL:
        failure = share_failure(lanes.pending.lost)
    elif suits_the_call(job):
        failure = run_in_call(job)
    elif not all_claimed(job):
        failure = call_worker(lane, suits_a_consumer(job))
        if failure == NULL:
            lanes.pending.active += 1
            (&lane.small if job.weight <= chunk_weight(job) else &lane.large).push_back(job)
            return
    job.delivered = failure == NULL
    fail(job, failure)
    end(job)


cdef bint run_one_inline(Lanes* lanes) noexcept nogil:
    """Run one small prefetch on the consumer's thread, which is quicker for it than to sleep and be woken."""
    cdef Lane* lane = &lanes.lanes[<int>HOST_LANE]
    if not can_be_helped(lane):
        lane = &lanes.lanes[<int>FILE_LANE]
    if not can_be_helped(lane):
        return False
    cdef Job* job = lane.small.front()
    lane.small.pop_front()
    job.cursor = Cursor(job.steps.size(), 0)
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


cdef inline bint all_claimed(Job* job) noexcept nogil:
    return job.cursor.step == job.steps.size()


cdef size_t move_cursor(Job* job, size_t budget) noexcept nogil:
    cdef size_t units, fitting, taken = 0
    cdef Step* step
    while not all_claimed(job) and taken < budget:
        step = &job.steps[job.cursor.step]
        units = step.count - job.cursor.unit
        if units * step.kernel.weight > budget - taken:
            fitting = (budget - taken) // step.kernel.weight
            if step.kernel.weight >= HEAVY_UNIT:
                job.cursor.unit += max(fitting, <size_t>1)
            else:  # a multiple of 64, so that the next chunk starts as well aligned as this one
                job.cursor.unit += max(fitting // 64, <size_t>1) * 64
            if job.cursor.unit < step.count:
                return budget
        taken += max(units * step.kernel.weight, <size_t>STEP)
        job.cursor = Cursor(job.cursor.step + 1, 0)
    return taken


cdef Chunk claim(Lane* lane) noexcept nogil:
    # Small and large jobs take turns, so that neither kind can starve the other.
    lane.small_went_last = not lane.small.empty() and (lane.large.empty() or not lane.small_went_last)
    cdef deque[Job*]* queue = &lane.small if lane.small_went_last else &lane.large
    cdef Job* job = queue.front()
    cdef Chunk chunk = Chunk(job, job.cursor, job.cursor)
    if job.broken or lane.lanes.pending.lost != NULL:
        job.cursor = Cursor(job.steps.size(), 0)
    else:
        job.turn += move_cursor(job, chunk_weight(job))
        chunk.last = job.cursor
    job.running += 1

    if all_claimed(job) or job.flags.overlapping:  # the chunks of an overlapping copy go one by one
        queue.pop_front()
    elif job.turn >= TURN:
        job.turn = 0
        queue.pop_front()
        queue.push_back(job)
    return chunk


cdef inline bint is_before(Cursor one, Cursor other) noexcept nogil:
    return one.step < other.step or one.step == other.step and one.unit < other.unit


cdef Failure* run_chunk(WorkerContext* worker, Chunk chunk, bint* blocked) noexcept nogil:
    cdef Job* job = chunk.job
    cdef Cursor at = chunk.first
    cdef Failure* failure = NULL
    cdef Step* step
    cdef size_t stop
    cdef long blocks = times_blocked() if is_file_prefetch(job) else 0
    while failure == NULL and is_before(at, chunk.last):
        step = &job.steps[at.step]
        stop = step.count if at.step < chunk.last.step else chunk.last.unit
        failure = run_step(
            worker, step, step.count - stop if job.backwards else at.unit, stop - at.unit, job.flags
        )
        at = Cursor(at.step + 1, 0)
    blocked[0] = is_file_prefetch(job) and times_blocked() != blocks
    return failure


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


cdef void work_on(Lane* lane, WorkerContext* worker) noexcept nogil:
    cdef Chunk chunk = claim(lane)
    lane.searching -= 1
    if has_work(lane):
        call_worker(lane, lane.large.empty() and can_be_helped(lane))
    cdef Failure* failure = run_unlocked(worker, chunk)
    lane.searching += 1  # so that what this chunk sets free wakes nobody: this thread runs it next
    finish_chunk(lane, chunk.job, failure)


cdef void run_first_chunk(Job* job, WorkerContext* worker) noexcept nogil:
    observe(job.pending, DISPATCHED, job, NULL)
    move_cursor(job, chunk_weight(job))
    cdef Failure* failure = run_unlocked(worker, Chunk(job, Cursor(0, 0), job.cursor))
    job.broken |= failure != NULL
    fail(job, failure)


cdef Failure* run_unlocked(WorkerContext* worker, Chunk chunk) noexcept nogil:
    cdef Lanes* lanes = chunk.job.lanes
    observe(lanes.pending, BEGAN, chunk.job, worker)
    advance_and_unlock()
    if chunk.job.weight > INLINE:
        sched_yield()  # with a worker on every core, a loop that has woken would wait out a whole time slice

    cdef bint blocked = False
    cdef Failure* failure = run_chunk(worker, chunk, &blocked)
    cdef Failure* later = flush(worker)

    lock()
    observe(lanes.pending, RAN, chunk.job, worker)
    if is_file_prefetch(chunk.job):
        note_blocking(chunk.job, blocked)
    lanes.bytes_to_device += worker.bytes_to_device
    lanes.bytes_to_host += worker.bytes_to_host
    worker.bytes_to_device = worker.bytes_to_host = 0
    if failure == NULL:
        return note_if_lost(lanes.pending, later)
    failure = note_if_lost(lanes.pending, failure)
    if later != NULL:
        later.seen = True
        drop_failure(note_if_lost(lanes.pending, later))
    return failure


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
    worker.device = lane.lanes.device
    worker.kind = FOR_DEVICE_WORK if lane.kind == DEVICE_LANE else FOR_UPLOADS
    if lane.kind == DOWNLOAD_LANE or lane.kind == WRITE_LANE:
        worker.kind = FOR_DOWNLOADS
    while not must_leave(lane):
        if has_work(lane):
            work_on(lane, worker)
        else:
            rest(lane)
    if not stopping():
        advance_and_unlock()
        clear_worker(worker)
        lock()
        satisfy(lane.lanes.closing)
    del worker
    advance()
