from libc.stdint cimport uint64_t

from aiotensor._native.memory.accounts cimport AllocationRequest, Buffer, Memory, Outlook
from aiotensor._native.memory.ledger cimport Amount


cdef void forecast_waiter(AllocationRequest* request) noexcept nogil
cdef void forget_waiter(AllocationRequest* request) noexcept nogil
cdef void set_outlook(Buffer* buffer, Outlook outlook) noexcept nogil
# Of a buffer that its storage has given up.
cdef Outlook outlook_of(Buffer* buffer) noexcept nogil

# The most that a request of this turn can take now, at no cost to earlier waiters. It may be negative.
cdef Amount room_for(Memory* memory, int side, uint64_t turn) noexcept nogil
