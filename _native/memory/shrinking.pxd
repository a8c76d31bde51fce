from aiotensor._native.memory.accounts cimport Budget, Memory

# These run on the pool thread, and let go of the lock while they call the system or the driver.

# Frees one surplus slab, if there is any.
cdef bint hand_back(Memory* memory) noexcept nogil
# Brings a pageable pool down to its limit, as far as it has free pages.
cdef void purge_to_limit(Memory* memory, int side) noexcept nogil
cdef void empty_caches(Memory* memory) noexcept nogil
# If a pool's sweep is due, gives back the cache that it has not used since the last, and plans the next.
cdef bint sweep(Memory* memory) noexcept nogil

cdef void set_tolerance(Budget* budget) noexcept nogil
