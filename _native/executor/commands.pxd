from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.devices.device cimport DEVICE, Address, Device, Launch, QueueKind, Region
from aiotensor._native.memory.buffers cimport Buffer, pointer_to

cdef enum:
    PIECE = 1 << 20  # staged at a time
    STAGING = 4 * PIECE
    TABLE = 1 << 20  # bytes of indices or coefficients for one launch


cdef struct Place:
    Buffer* buffer  # NULL: `offset` is the address of borrowed host memory
    size_t offset


cdef struct Delivery:
    char* target
    const char* staged
    size_t nbytes


cdef struct Transfer:
    Address on_device
    char* on_host
    size_t nbytes
    bint uploads


cdef cppclass WorkerContext:
    # What one thread needs to reach the device. It is made at first use and counts against no limit.
    Device* device
    QueueKind kind
    void* queue
    bint busy
    bint wait_failed  # `finish` has failed, so no earlier command is known to have run
    Region staging  # pinned: a ring that `flush` empties
    size_t staged
    vector[Delivery] deliveries
    Transfer held  # staged, and not yet issued, since the next may continue it
    # On the device: a TABLE, and then data. The queue is in order, so each command may reuse it.
    Region scratch
    vector[float] coefficients  # those that are in the table now
    size_t bytes_to_device
    size_t bytes_to_host


# None of these needs the lock. `use_queue` comes first, and what they start has happened after `flush`.
cdef Failure* use_queue(WorkerContext* worker) noexcept nogil
cdef Failure* flush(WorkerContext* worker) noexcept nogil
# Issues a transfer that was held back in case the next continued it.
cdef Failure* issue_held(WorkerContext* worker) noexcept nogil
cdef void clear_worker(WorkerContext* worker) noexcept nogil

# `stage` takes room that has been made. Making room may flush.
cdef Failure* make_staging_room(WorkerContext* worker, size_t nbytes) noexcept nogil
cdef char* stage(WorkerContext* worker, size_t nbytes) noexcept nogil
# It may flush, and loses what the scratch memory held if it must grow.
cdef Failure* make_scratch_room(WorkerContext* worker, size_t nbytes) noexcept nogil

# Host memory is pinned. The table's bytes are not a tensor's, so they are not counted.
cdef Failure* upload(WorkerContext* worker, Address target, const char* source, size_t nbytes) noexcept nogil
cdef Failure* download(WorkerContext* worker, char* target, Address source, size_t nbytes) noexcept nogil
cdef Failure* upload_table(WorkerContext* worker, const char* source, size_t nbytes) noexcept nogil
cdef Failure* copy_within(WorkerContext* worker, Address target, Address source, size_t nbytes) noexcept nogil
cdef Failure* fill(
    WorkerContext* worker, Address target, size_t nbytes, const char* pattern, size_t width
) noexcept nogil
# Sets the launch's offsets.
cdef Failure* launch(WorkerContext* worker, Address target, Address source, Launch* work) noexcept nogil
# Waits for the commands so far, and keeps what is staged.
cdef Failure* finish(WorkerContext* worker) noexcept nogil


cdef inline char* host_pointer(Place place) noexcept nogil:
    return <char*>place.offset if place.buffer == NULL else pointer_to(place.buffer, place.offset)


cdef inline Address device_address(Place place) noexcept nogil:
    return Address(place.buffer.address.handle, place.buffer.address.offset + place.offset)


cdef inline bint is_on_device(Place place) noexcept nogil:
    return place.buffer != NULL and place.buffer.side == DEVICE


cdef inline bint is_pinned(Device* device, Place place) noexcept nogil:
    return place.buffer != NULL and place.buffer.block != NULL and place.buffer.memory.device == device


cdef inline Address scratch_data(WorkerContext* worker) noexcept nogil:
    return Address(worker.scratch.handle, TABLE)
