from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from aiotensor._native.core.graph cimport Node
from aiotensor._native.devices.device cimport Side
from aiotensor._native.memory.accounts cimport AllocationRequest, Budget, Buffer, Memory


cdef void release_memory(Memory* memory) noexcept nogil
cdef Buffer* new_buffer(Memory* memory, Side side, size_t nbytes, uint64_t tensor_id) noexcept nogil
cdef void release_buffer(Buffer* buffer) noexcept nogil
cdef void release_borrowed(PyObject* borrowed) noexcept nogil
# Its storage is giving it up, so waiters may count on it. With `may_stay`, `cancel_return` may follow.
cdef void expect_return(Buffer* buffer, bint may_stay) noexcept nogil
cdef void cancel_return(Buffer* buffer) noexcept nogil

cdef bint would_wait(Memory* memory, vector[Buffer*]& buffers) noexcept nogil
# Makes `node` wait until the buffers are present. Returns whether a limit is in the way.
cdef bint request_buffers(Memory* memory, vector[Buffer*]& buffers, Node* node, bint deferred) noexcept nogil
# Lets the deferred requests for these buffers be served.
cdef void resume_requests(vector[Buffer*]& buffers) noexcept nogil
cdef void reconsider(Buffer* buffer) noexcept nogil
# Grants what can be granted. Due after any change in a waiter's favour.
cdef void serve(Memory* memory) noexcept nogil

# For the pool thread and the fencer.
# Recycles a buffer that has no references, or queues it for the next fence that it needs.
cdef void dispose(Buffer* buffer) noexcept nogil
cdef void serve_excused(Memory* memory) noexcept nogil
cdef void retry_oldest_refused(Budget* budget) noexcept nogil
cdef void revoke(AllocationRequest* request) noexcept nogil
cdef void enqueue(AllocationRequest* request) noexcept nogil


cdef inline Buffer* retain_buffer(Buffer* buffer) noexcept nogil:
    buffer.references += 1
    return buffer


cdef inline char* pointer_to(Buffer* buffer, size_t offset) noexcept nogil:
    return <char*>buffer.address.handle + buffer.address.offset + offset
