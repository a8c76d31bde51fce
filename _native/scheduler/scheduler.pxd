from libc.stdint cimport uintptr_t
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.core.graph cimport Node
from aiotensor._native.devices.device cimport Device
from aiotensor._native.executor.followers cimport Followers
from aiotensor._native.executor.lanes cimport Job, Lanes
from aiotensor._native.executor.stream_events cimport StreamWatcher
from aiotensor._native.memory.buffers cimport Memory
from aiotensor._native.storage.storage cimport Storage

ctypedef Storage* StoragePointer


cdef cppclass Scheduler:
    # All native state of one runtime.
    Memory* memory
    Lanes lanes
    StreamWatcher watcher
    Followers followers
    unordered_set[StoragePointer] storages  # those not freed
    Node* closed
    size_t references


cdef cppclass Call:
    # The arguments and results of a planner: a `submit_` function, which turns one call into nodes and edges.
    Scheduler* scheduler
    const char* name
    vector[Node*] after  # its gates: the events that it must follow
    uintptr_t caller  # the task or thread
    size_t operands  # checked so far
    bint only_if_free  # submit nothing rather than wait for memory

    Failure* refusal  # to raise; nothing was changed
    Node* node  # the caller's reference
    bint short_of_memory  # it has to wait at a limit


cdef Scheduler* new_scheduler(
    Device* device, size_t host_limit, size_t device_limit, double timeout, size_t workers, bint spins
) noexcept nogil
cdef void release_scheduler(Scheduler* scheduler) noexcept nogil
cdef void close_scheduler(Scheduler* scheduler) noexcept nogil
cdef void drop_storage(Scheduler* scheduler, Storage* storage) noexcept nogil

# These return False, and say why in `call`, if it cannot go ahead. `admit` then destroys the job.
cdef bint check_running(Call* call) noexcept nogil  # enough for calls that only wait or give memory back
cdef bint check_open(Call* call) noexcept nogil  # also that the process has memory for more work
cdef bint check_usable(Call* call, Storage* storage) noexcept nogil
cdef bint admit(Call* call, Job* job) noexcept nogil

cdef void follow_gates(Call* call, Node* node, int passes) noexcept nogil
# Due once the job has its edges, which decide whether its request is deferred.
cdef void request_memory(Call* call, Job* job) noexcept nogil


cdef inline void start_call(Call* call, Scheduler* scheduler, const char* name) noexcept nogil:
    call.scheduler = scheduler
    call.name = name
    call.only_if_free = call.short_of_memory = False
    call.caller = call.operands = 0
    call.refusal = NULL
    call.node = NULL
