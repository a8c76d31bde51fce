from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libcpp.atomic cimport atomic
from libcpp.string cimport string

from aiotensor._native.core.failure cimport Failure


cdef extern from "devices/kernel_source.h" namespace "device_kernel" nogil:
    enum: MOST_AXES
    enum: SPREAD

    ctypedef struct Launch:
        uint64_t target_offset, source_offset
        int64_t target_strides[6]
        int64_t source_strides[6]
        uint32_t lengths[6]
        uint32_t ndim, count, target_size, source_size, target_type, source_type, converts
        int target_indexed, source_indexed
        uint32_t channels, run, phase

    uint32_t threads_for(const Launch&)


cdef enum Side:
    HOST = 0
    DEVICE = 1


cdef struct Address:
    # OpenCL has no pointers, so the offset stays apart. Elsewhere the place is `handle + offset`.
    void* handle
    size_t offset


cdef struct Region:
    # Memory as a driver handed it out.
    void* handle  # on the host, always a pointer
    size_t nbytes
    void* token  # the back end's own


cdef enum QueueKind:
    # Queues of all but the last kind may share the driver's streams, of which few should exist.
    FOR_UPLOADS
    FOR_DOWNLOADS
    FOR_DEVICE_WORK
    FOR_BULK_UPLOADS  # long transfers, which the first two kinds must not wait behind
    FOR_BULK_DOWNLOADS
    FOR_FOLLOWING  # it calls `follow_event`, which must stall no other queue


cdef enum:
    # A positive state is that of a check under way: one more than the fork generation of its thread.
    UNCHECKED = 0
    SOUND = -1
    BROKEN = -2  # set under the lock, so that a call is planned with one answer


cdef cppclass KernelState:
    # What the process knows of the kernel on one device. It is never deleted.
    atomic[int] state
    void* loaded  # the back end's own
    string problem
    PyObject* warning  # logs the problem when it is released


cdef cppclass Device:
    # What a back end fills in; it keeps its own state in a subclass. Every function may block, is called
    # from native threads without the lock or the GIL, and may run on several threads at once.
    string name
    bint unified  # one memory serves as both copies; the queue functions are never called
    bint inline_work  # small host work may run inside the call
    bint concurrent_queues  # queues run on the device, side by side, and each `finish` is a round trip
    bint pointers  # `handle + offset` is an address, on the device at least
    size_t capacity  # bytes of device memory; 0 if it comes out of the host's
    int dlpack_type
    int dlpack_id

    # OUT_OF_MEMORY says that a later try may succeed. Host regions are pinned where the driver can.
    Failure* (*allocate)(Device*, Side, size_t nbytes, Region* region) noexcept nogil
    void (*release)(Device*, Side, Region* region) noexcept nogil

    # A queue runs its commands in order, and belongs to the thread that opened it. Commands may return
    # before they have run. Their host memory lies in a region from `allocate`; `nbytes` is never 0.
    Failure* (*open_queue)(Device*, QueueKind, void** queue) noexcept nogil
    void (*close_queue)(Device*, void* queue) noexcept nogil
    Failure* (*upload)(void* queue, Address target, const char* source, size_t nbytes) noexcept nogil
    Failure* (*download)(void* queue, char* target, Address source, size_t nbytes) noexcept nogil
    # The two ranges do not overlap.
    Failure* (*copy)(void* queue, Address target, Address source, size_t nbytes) noexcept nogil
    # `width` is 1, 2, 4, 8 or 16 and divides `nbytes`; the target is aligned to half of it at least.
    Failure* (*fill)(
        void* queue, Address target, size_t nbytes, const char* pattern, size_t width
    ) noexcept nogil
    # Returns when no command of the queue will touch memory again, whether it fails or not.
    Failure* (*finish)(void* queue) noexcept nogil

    # The kernel of kernel_source.h; all NULL on a unified device. `load_kernel` runs on one thread at a time,
    # and has succeeded, for some runtime, before any launch. The operands of a launch are handles.
    KernelState* kernel
    Failure* (*load_kernel)(Device*) noexcept nogil
    Failure* (*launch)(void* queue, void* target, void* source, void* table, Launch*) noexcept nogil

    # Work that other libraries have queued. These five are NULL where there can be none.
    # `record_event` may run on the caller's thread. It must not wait, or keep `stream` (0: the default).
    # BAD_VALUE, from it or from polling its event, says that a graph capture was in the way.
    Failure* (*record_event)(Device*, uintptr_t stream, void** stream_event) noexcept nogil
    # The same at a moment that the stream's user has not chosen, so it must spoil no capture. One thread.
    Failure* (*record_fence)(Device*, uintptr_t stream, void** stream_event) noexcept nogil
    Failure* (*poll)(Device*, void* stream_event, bint* passed) noexcept nogil
    void (*drop_event)(Device*, void* stream_event) noexcept nogil
    # Returns when all that anybody had queued on the device before the call has ended. It spoils captures.
    Failure* (*fence)(Device*) noexcept nogil

    # Later commands of our queue, or of another library's stream, follow the event. Neither waits, and the
    # second may run on the caller's thread. They are NULL where the driver cannot promise that order.
    Failure* (*follow_event)(void* queue, void* stream_event) noexcept nogil
    Failure* (*order_stream)(Device*, uintptr_t stream, void* stream_event) noexcept nogil

    # Deletes the device, after its last region, queue and event.
    void (*destroy)(Device*) noexcept nogil


cdef class Backend:
    # Carries an opened device to the engine, which takes it over.
    cdef Device* device


# It also gives a device that can launch its `kernel`: the same one for each device of that name.
cdef Backend as_backend(Device* device)


cdef inline bint may_launch(Device* device) noexcept nogil:
    return device.kernel != NULL and device.kernel.state.load() != BROKEN
