from libc.stdint cimport uint64_t, uintptr_t

from aiotensor._native.memory.accounts cimport AllocationRequest, Buffer, Memory


cdef void note_grant(Buffer* buffer, uint64_t turn, uintptr_t caller) noexcept nogil
# Its caller is done with it, though it has not come back yet.
cdef void note_release(Buffer* buffer) noexcept nogil
# Only for a passer.
cdef void note_return(Buffer* buffer) noexcept nogil
# For a request that has its memory or has failed. Returns whether it was the claimant.
cdef bint note_end(AllocationRequest* request) noexcept nogil

# Begins a claim, or lets one lapse. Due several times in each interval while anybody waits.
cdef void review_priority(Memory* memory) noexcept nogil
cdef bint is_behind_claimant(Memory* memory, int side, uint64_t turn) noexcept nogil
# Whether it is behind the claimant, and has no excuse.
cdef bint is_held_back(Memory* memory, int side, uint64_t turn, uintptr_t caller) noexcept nogil
