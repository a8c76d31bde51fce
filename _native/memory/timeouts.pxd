from libc.stdint cimport uint64_t

from aiotensor._native.memory.accounts cimport Memory


# Whether a call before this turn is making progress that needs nothing more from the program.
cdef bint has_work_running_before(Memory* memory, uint64_t turn) noexcept nogil
# Fails one waiter whose time is up, if there is any.
cdef bint expire_one(Memory* memory) noexcept nogil
