from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.chunks cimport Chunk
from aiotensor._native.executor.commands cimport WorkerContext
from aiotensor._native.executor.jobs cimport Job, Lane

cdef enum:
    MANY_STEPS = 8  # from here on, a job's short transfers are merged


cdef cppclass Run:
    # Chunks that one worker issues in order, and then waits for once.
    vector[Chunk] chunks
    size_t issued
    Failure* wait_failure
    bint blocked


# Whether its device takes runs, and it is over in less time than the wait for it takes.
cdef bint is_short(Job* job) noexcept nogil
# Whether a job that is not ready can be issued behind what it waits for, and touches nothing before its turn.
cdef bint can_start_early(Job* job) noexcept nogil

# A run goes through these in order, and only `issue_run` is called without the lock.
# Adds whole jobs to a run of one chunk. Each early one gets one more `unmet`, for the caller to satisfy.
cdef void extend_run(Lane* lane, Run* run) noexcept nogil
# It stops at the first chunk that fails, and returns when the device has run the rest.
cdef void issue_run(WorkerContext* worker, Run* run) noexcept nogil
# Gives each chunk that was issued its `failure`.
cdef void settle_run(WorkerContext* worker, Run* run) noexcept nogil
# Removes the others, which go back to where they came from.
cdef void put_back(Lane* lane, Run* run) noexcept nogil
