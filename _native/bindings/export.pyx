"""Bytes that have left the runtime's control. They stay out of the pool for as long as anybody has them."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF

from aiotensor._native.core.deferred_release cimport drain_releases
from aiotensor._native.core.graph cimport advance_and_unlock
from aiotensor._native.core.threads cimport generation, lock, stopping, unlock
from aiotensor._native.devices.device cimport Device
from aiotensor._native.memory.accounts cimport StreamUse
from aiotensor._native.memory.buffers cimport pointer_to, release_buffer, retain_buffer


cdef Buffer* hold_exported(Buffer* buffer) noexcept nogil:
    buffer.exports += 1
    buffer.memory.exports += 1
    return retain_buffer(buffer)


cdef void drop_exported(Buffer* buffer) noexcept nogil:
    lock()
    buffer.exports -= 1
    buffer.memory.exports -= 1
    release_buffer(buffer)
    advance_and_unlock()


cdef inline bint can_be_fenced(Buffer* buffer) noexcept nogil:
    return buffer.block != NULL and buffer.memory.device.fence != NULL


cdef void* take_event(Buffer* buffer, uintptr_t stream) noexcept nogil:
    cdef size_t index
    cdef StreamUse use
    for index in range(buffer.streams.size()):
        use = buffer.streams[index]
        if use.stream == stream and use.event != NULL:
            buffer.streams.erase(buffer.streams.begin() + index)
            return use.event
    return NULL


cdef void fence_now(Buffer* buffer, uintptr_t stream) noexcept nogil:
    lock()
    if buffer.memory.generation != generation() or stopping() or not can_be_fenced(buffer):
        unlock()
        return
    cdef void* earlier = take_event(buffer, stream)  # the new one covers it, so events do not pile up
    unlock()
    cdef Device* device = buffer.memory.device  # which stays for as long as the block does
    cdef StreamUse use = StreamUse(stream, NULL, NULL)
    if earlier != NULL:
        device.drop_event(device, earlier)
    failure = device.record_event(device, stream, &use.event)
    del failure  # it may be capturing, and then the fence is taken when the block is released
    lock()
    buffer.streams.push_back(use)
    unlock()


@cython.no_gc
cdef class Export:
    """Whoever hands it to a library that may queue device work on it must name that work's streams."""

    def __dealloc__(self):
        if self.buffer != NULL:
            drop_exported(self.buffer)
            drain_releases()

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef char* start = pointer_to(self.buffer, self.start) if self.nbytes else <char*>self.buffer
        PyBuffer_FillInfo(view, self, start, self.nbytes, self.read_only, flags)

    cpdef fence_stream(self, uintptr_t stream, owner):
        """Keep the block from being reused until the stream's work, as of its release, has ended.

        0 is the default stream. `owner` is kept until then, so that the stream is not destroyed.
        """
        lock()
        cdef bint is_needed = can_be_fenced(self.buffer)
        for use in self.buffer.streams:
            is_needed &= use.stream != stream or use.event != NULL
        if is_needed:
            Py_INCREF(owner)
            self.buffer.streams.push_back(StreamUse(stream, <PyObject*>owner, NULL))
        unlock()

    @property
    def handle(self):
        return <size_t>self.buffer.address.handle

    @property
    def offset(self):
        return self.buffer.address.offset + self.start


cdef Export export_of(Buffer* buffer, size_t start, size_t nbytes, bint read_only):
    cdef Export export = Export.__new__(Export)
    export.buffer = buffer
    export.start = start
    export.nbytes = nbytes
    export.read_only = read_only
    return export
