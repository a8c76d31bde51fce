from libc.stdint cimport uintptr_t

from aiotensor._native.memory.buffers cimport Buffer


cdef class Export:
    cdef Buffer* buffer
    cdef size_t start
    cdef readonly size_t nbytes
    cdef public bint read_only

    cpdef fence_stream(self, uintptr_t stream, owner)


cdef Buffer* hold_exported(Buffer* buffer) noexcept nogil
# Takes the lock itself, and may be called from any thread at any time.
cdef void drop_exported(Buffer* buffer) noexcept nogil
# As that is, and before it. The block will wait for what the stream has now, and the stream may then go.
cdef void fence_now(Buffer* buffer, uintptr_t stream) noexcept nogil
# Takes over a buffer from `hold_exported`.
cdef Export export_of(Buffer* buffer, size_t start, size_t nbytes, bint read_only)
