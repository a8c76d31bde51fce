from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.commands cimport Place, WorkerContext
from aiotensor._native.executor.host_kernel cimport HostKernel

cdef enum:
    SHORT = 32 << 10  # bytes that the host copies in less time than a command takes


cdef struct Step:
    HostKernel* kernel
    Place target
    Place source
    size_t position  # of its first unit, as the kernel counts
    size_t count


cdef struct RunFlags:
    bint streaming
    bint overlapping  # then at most a PIECE is run at a time
    bint merges  # short transfers are staged, pinned or not, so that adjacent ones become one command


cdef cppclass TiledKernel(HostKernel):
    # Its units do not lie one after another, so it is given the step's operands whole, on whichever side.
    Failure* (*run_tiles)(WorkerContext*, Step*, size_t first, size_t count, RunFlags) noexcept nogil
    bint stays_on_device
    bint reads_host  # although its source is on the device


cdef HostKernel* plain_copy(bint reads_files=*) noexcept nogil

# It needs no lock. What it starts has happened once `flush` returns.
cdef Failure* run_step(
    WorkerContext* worker, Step* step, size_t first, size_t count, RunFlags flags
) noexcept nogil

# Whether the device does all of the step, so that its length costs the bus and the host nothing.
cdef bint stays_on_device(Step* step) noexcept nogil
# Whether it is a transfer between pinned memory and the device that is not staged.
cdef bint is_direct(Step* step, RunFlags flags) noexcept nogil
# Whether the step touches its operands only after the commands before it in its queue have run.
cdef bint follows_its_queue(Step* step) noexcept nogil
