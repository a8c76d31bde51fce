# The state that the modules of executor/ share: jobs, and the lanes that they queue in.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from aiotensor._native.core.graph cimport Node, NodeHook, PendingNodes
from aiotensor._native.core.threads cimport Condition
from aiotensor._native.devices.device cimport Device, QueueKind
from aiotensor._native.executor.staging cimport RunFlags, Step
from aiotensor._native.memory.buffers cimport Buffer


# A lane is a queue of jobs with threads of its own, so that one kind of slow work holds up no other kind.
cdef enum LaneKind:
    HOST_LANE
    UPLOAD_LANE
    DOWNLOAD_LANE
    DEVICE_LANE
    FILE_LANE
    WRITE_LANE
    LANE_COUNT

cdef enum:
    # Long transfers of pinned memory have two more lanes, so that they need hold up no short one.
    BULK_UPLOADS = <int>LANE_COUNT
    BULK_DOWNLOADS
    ALL_LANES

cdef cppclass Lanes


cdef struct Cursor:
    size_t step
    size_t unit


cdef cppclass Job(Node):
    # A node with steps to run. It holds its buffers and borrowed objects until it ends.
    Lanes* lanes
    vector[Step] steps
    vector[Buffer*] buffers
    PyObject* borrowed
    bint in_call  # the call that submits it has not returned
    bint ahead  # a loader's prefetch, which nobody waits for yet

    LaneKind lane
    size_t weight
    bint uses_host  # or else the device does all of it
    bint is_bulk  # it runs in a bulk lane
    RunFlags flags
    bint backwards  # each step runs from its end
    Cursor cursor  # what no worker has claimed yet
    size_t turn  # weight claimed since it came to the front
    size_t running  # chunks
    uint64_t seen_by_run  # the last run that holds a job that it follows; see runs.pyx
    size_t met_by_run  # how many of `unmet` that run holds


cdef cppclass Lane:
    Lanes* lanes
    LaneKind kind
    QueueKind queue_kind
    deque[Job*] small  # one chunk each
    deque[Job*] large
    bint small_went_last
    atomic[size_t] arrivals
    Condition wakeup
    size_t most_threads
    size_t threads
    size_t searching  # threads that will look at the queues before they sleep
    size_t sleeping
    size_t wake_ups
    size_t in_short_runs  # threads that will be back in a moment
    size_t unblocked  # prefetches in a row that have read files without waiting for a disk


cdef cppclass Lanes:
    Device* device
    PendingNodes* pending
    Lane lanes[<int>ALL_LANES]
    uint64_t runs  # so far
    bint spins
    Node* closing  # waits for each thread
    NodeHook on_queued  # of each job, where the device can start one behind other libraries' streams
    void* followers  # that hook's own
    size_t bytes_to_device
    size_t bytes_to_host


cdef inline bint all_claimed(Job* job) noexcept nogil:
    return job.cursor.step == job.steps.size()


cdef inline bint has_begun(Job* job) noexcept nogil:
    return job.cursor.step or job.cursor.unit


cdef inline bint is_file_prefetch(Job* job) noexcept nogil:
    return job.ahead and job.lane == FILE_LANE
