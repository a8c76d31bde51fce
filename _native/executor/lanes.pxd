from cpython.object cimport PyObject
from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from aiotensor._native.core.graph cimport Node, NodeHook, PendingNodes
from aiotensor._native.core.threads cimport Condition
from aiotensor._native.devices.device cimport Device
from aiotensor._native.executor.commands cimport WorkerContext
from aiotensor._native.executor.staging cimport RunFlags, Step
from aiotensor._native.memory.buffers cimport Buffer


cdef enum:
    # A weight is bytes of plain copying, or what takes as long. This much is quicker than a hop to a thread.
    INLINE = 256 << 10


# A lane is a queue of jobs with threads of its own, so that one kind of slow work holds up no other kind.
cdef enum LaneKind:
    HOST_LANE
    UPLOAD_LANE
    DOWNLOAD_LANE
    DEVICE_LANE
    FILE_LANE
    WRITE_LANE
    LANE_COUNT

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
    bint is_keeper  # it may be all that holds an export; see memory/forecast.pyx
    bint in_call  # the call that submits it has not returned
    bint ahead  # a loader's prefetch, which nobody waits for yet

    LaneKind lane
    size_t weight
    bint uses_host  # or else the device does all of it
    RunFlags flags
    bint backwards  # each step runs from its end
    Cursor cursor  # what no worker has claimed yet
    size_t turn  # weight claimed since it came to the front
    size_t running  # chunks


cdef cppclass Lane:
    Lanes* lanes
    LaneKind kind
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
    size_t unblocked  # prefetches in a row that have read files without waiting for a disk


cdef cppclass Lanes:
    Device* device
    PendingNodes* pending
    Lane lanes[<int>LANE_COUNT]
    bint spins
    Node* closing  # waits for each thread
    NodeHook on_queued  # of each job, where the device can start one behind other libraries' streams
    void* followers  # that hook's own
    size_t bytes_to_device
    size_t bytes_to_host


cdef void set_up_lanes(
    Lanes* lanes, Device* device, PendingNodes* pending, size_t workers, bint spins
) noexcept nogil
cdef void close_lanes(Lanes* lanes, Node* closing) noexcept nogil

cdef void set_up_job(Job* job, Lanes* lanes) noexcept nogil
cdef void use_buffer(Job* job, Buffer* buffer) noexcept nogil
cdef void mark_keeper(Job* job) noexcept nogil
cdef void add_step(Job* job, Step step) noexcept nogil
cdef void dispatch(Job* job) noexcept nogil
cdef bint run_one_inline(Lanes* lanes) noexcept nogil
# For a job that is not ready, on a worker whose queue waits for all that the job does. It unlocks meanwhile.
cdef void run_first_chunk(Job* job, WorkerContext* worker) noexcept nogil
cdef void release_operands(Node* job) noexcept nogil
