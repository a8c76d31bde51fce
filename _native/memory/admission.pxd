from libc.stdint cimport uint64_t, uintptr_t

from aiotensor._native.memory.accounts cimport AllocationRequest, Memory, Needs


cdef bint may_have(Memory* memory, Needs needs, uint64_t turn, uintptr_t caller) noexcept nogil
# A waiter that may have its memory now, the oldest of its pool first; or NULL.
cdef AllocationRequest* next_to_serve(Memory* memory) noexcept nogil
# The same from `turn` on, for the review. It walks the queue, and so also finds those that are excused from
# waiting behind the claimant, and those that `next_to_serve` has overlooked.
cdef AllocationRequest* next_excused(Memory* memory, int side, uint64_t turn) noexcept nogil

cdef void add_waiter(AllocationRequest* request) noexcept nogil
# Lets a waiter that was deferred be served.
cdef void file_waiter(AllocationRequest* request) noexcept nogil
# Returns whether it was one.
cdef bint remove_waiter(AllocationRequest* request) noexcept nogil
# Lets a waiter that the driver has refused be served again.
cdef void allow_retry(AllocationRequest* request) noexcept nogil
