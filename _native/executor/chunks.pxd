from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.commands cimport WorkerContext
from aiotensor._native.executor.jobs cimport Cursor, Job, Lane

cdef enum:
    # Both are weights.
    SMALL_CHUNK = 1 << 20
    STEP = 256  # the least that a step costs


cdef struct Chunk:
    Job* job
    Cursor first
    Cursor last
    bint is_early  # its job is not ready, but the queue that it goes to runs all that the job waits for first
    Failure* failure


# Whether a job that is ready belongs in a bulk lane.
cdef bint is_bulk(Job* job) noexcept nogil
cdef size_t chunk_weight(Job* job) noexcept nogil
# Moves the job's cursor past it.
cdef Chunk next_chunk(Job* job) noexcept nogil
# The next chunk of a lane that has work. Its job counts it as running.
cdef Chunk claim(Lane* lane) noexcept nogil
# It needs no lock. `blocked` says whether a prefetch had to wait for a disk.
cdef Failure* run_chunk(WorkerContext* worker, Chunk chunk, bint* blocked) noexcept nogil


cdef inline Chunk whole(Job* job) noexcept nogil:
    return Chunk(job, Cursor(0, 0), Cursor(job.steps.size(), 0), False, NULL)
