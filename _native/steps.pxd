from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport DEVICE, Device, Region
from aiotensor._native.failure cimport Failure
from aiotensor._native.memory cimport Buffer

cdef enum:
    PIECE = 1 << 20  # staged at a time
    STAGING = 4 * PIECE


cdef enum RecipeKind:
    COPY
    FILL
    CUSTOM


cdef cppclass Recipe:
    # How units of a source become units of a target. A size is 0 where there is no such operand.
    RecipeKind kind
    size_t target_size
    size_t source_size
    size_t weight  # the time that a unit takes, in bytes copied
    bint reads_files
    char pattern[16]  # FILL
    # CUSTOM. Works on host memory, without the lock, and on several parts at once.
    Failure* (*run)(
        Recipe*, char* target, const char* source, size_t position, size_t count, bint streaming
    ) noexcept nogil


cdef struct Place:
    Buffer* buffer  # NULL: `offset` is the address of borrowed host memory
    size_t offset


cdef struct Step:
    Recipe* recipe
    Place target
    Place source
    size_t position  # of its first unit, as the recipe counts
    size_t count


cdef struct Delivery:
    char* target
    const char* staged
    size_t nbytes


cdef cppclass Workbench:
    # What one thread needs to reach the device. It is made at first use and counts against no limit.
    Device* device
    void* queue
    bint busy
    Region staging
    size_t staged
    vector[Delivery] deliveries
    Region scratch
    size_t bytes_to_device
    size_t bytes_to_host


cdef struct Manner:
    bint streaming
    bint overlapping  # then at most a PIECE is run at a time


cdef Recipe* plain_copy(bint reads_files=*) noexcept nogil

# These need no lock. What `run_step` starts has happened once `flush` returns.
cdef Failure* run_step(Workbench* bench, Step* step, size_t first, size_t count, Manner manner) noexcept nogil
cdef Failure* flush(Workbench* bench) noexcept nogil
cdef void clear_bench(Workbench* bench) noexcept nogil


cdef inline bint is_on_device(Place place) noexcept nogil:
    return place.buffer != NULL and place.buffer.side == DEVICE
