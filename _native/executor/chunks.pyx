"""Cuts jobs into chunks, so that all the threads of a lane share a large job and it holds up no other."""

from libcpp.deque cimport deque

from aiotensor._native.executor.commands cimport PIECE, STAGING
from aiotensor._native.executor.jobs cimport FILE_LANE, HOST_LANE, all_claimed, is_file_prefetch
from aiotensor._native.executor.staging cimport Step, is_direct, run_step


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
    LARGE_CHUNK = 4 << 20
    FILE_CHUNK = 16 << 20
    BULK_CHUNK = 64 << 20  # a few milliseconds of a bus
    TURN = 16 << 20  # then a job goes to the back, so that a huge one holds up no other
    HEAVY_UNIT = 4096  # such as an image: a chunk may end after any one

cdef size_t DEVICE_CHUNK = <size_t>2 << 30  # a few milliseconds of a GPU


cdef bint is_bulk(Job* job) noexcept nogil:
    if job.weight <= STAGING or job.lane >= FILE_LANE or not job.lanes.device.concurrent_queues:
        return False
    cdef size_t index
    for index in range(job.steps.size()):
        if not is_direct(&job.steps[index], job.flags):
            return False
    return True


cdef size_t chunk_weight(Job* job) noexcept nogil:
    if job.flags.overlapping:
        return PIECE
    if not job.uses_host:
        return DEVICE_CHUNK
    if job.is_bulk:
        return BULK_CHUNK
    if not job.lanes.device.unified and job.lane != HOST_LANE:
        return STAGING
    # Two threads that fault in the same huge page both clear it, so chunks are as large as sharing allows.
    if job.lane >= FILE_LANE and not job.ahead and job.weight >= FILE_CHUNK:
        return FILE_CHUNK
    return LARGE_CHUNK if job.ahead or job.weight >= 4 * LARGE_CHUNK else SMALL_CHUNK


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


cdef Chunk next_chunk(Job* job) noexcept nogil:
    cdef Cursor first = job.cursor
    job.turn += move_cursor(job, chunk_weight(job))
    return Chunk(job, first, job.cursor, False, NULL)


cdef Chunk claim(Lane* lane) noexcept nogil:
    # Small and large jobs take turns, so that neither kind can starve the other.
    lane.small_went_last = not lane.small.empty() and (lane.large.empty() or not lane.small_went_last)
    cdef deque[Job*]* queue = &lane.small if lane.small_went_last else &lane.large
    cdef Job* job = queue.front()
    cdef Chunk chunk = Chunk(job, job.cursor, job.cursor, False, NULL)
    if job.broken or lane.lanes.pending.lost != NULL:
        job.cursor = Cursor(job.steps.size(), 0)
    else:
        chunk = next_chunk(job)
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
