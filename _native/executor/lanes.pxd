from aiotensor._native.core.graph cimport Node, PendingNodes
from aiotensor._native.devices.device cimport Device
from aiotensor._native.executor.commands cimport WorkerContext
from aiotensor._native.executor.jobs cimport Job, Lanes
from aiotensor._native.executor.staging cimport Step
from aiotensor._native.memory.buffers cimport Buffer


cdef enum:
    # A weight is bytes of plain copying, or what takes as long. This much is quicker than a hop to a thread.
    INLINE = 256 << 10


cdef void set_up_lanes(
    Lanes* lanes, Device* device, PendingNodes* pending, size_t workers, bint spins
) noexcept nogil
cdef void close_lanes(Lanes* lanes, Node* closing) noexcept nogil

cdef void set_up_job(Job* job, Lanes* lanes) noexcept nogil
cdef void use_buffer(Job* job, Buffer* buffer) noexcept nogil
cdef void add_step(Job* job, Step step) noexcept nogil
cdef void dispatch(Job* job) noexcept nogil
cdef bint run_one_inline(Lanes* lanes) noexcept nogil
# For a job that is not ready, on a worker whose queue waits for all that the job does. It unlocks meanwhile.
cdef void run_first_chunk(Job* job, WorkerContext* worker) noexcept nogil
cdef void release_operands(Node* job) noexcept nogil
