from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.deque cimport deque

from aiotensor._native.executor.jobs cimport LANE_COUNT


cdef enum:
    # Tracks, from the top down. A lane has two: one for its operations, then one for its workers.
    LOADER_TRACK
    LEASE_TRACK
    FUNCTION_TRACK
    CALL_TRACK
    FIRST_LANE_TRACK
    NO_WORK_TRACK = FIRST_LANE_TRACK + 2 * <int>LANE_COUNT
    MEMORY_TRACK
    EVENT_TRACK
    STREAM_TRACK
    TRACK_COUNT


cdef enum Outcome:
    SUCCEEDED
    FAILED
    UNFINISHED


# Times are nanoseconds since the trace began.
cdef struct Slice:
    const char* name
    uint64_t number  # of the call, or of a loader's batch
    uint64_t tensor  # 0: none
    size_t nbytes
    int64_t submitted
    int64_t dispatched
    int64_t start
    int64_t stop
    uint32_t row  # a worker's number; on other tracks it is chosen when the slices are laid out
    unsigned char track
    unsigned char outcome


cdef struct Arrow:
    uint32_t source  # slices
    uint32_t target


cdef struct Sample:
    int64_t time
    size_t in_use
    size_t reserved
    size_t waiting
    int side


cdef cppclass Timeline:
    # Deques, because growing a vector would copy all of it under the lock.
    deque[Slice] slices
    deque[Arrow] arrows
    deque[Sample] samples
    size_t most_records
    size_t dropped
    int64_t full_at


cdef int write_json(Timeline* timeline, str device, file) except -1


cdef inline bint is_worker_track(int track) noexcept nogil:
    return FIRST_LANE_TRACK <= track < NO_WORK_TRACK and (track - FIRST_LANE_TRACK) % 2 == 1
