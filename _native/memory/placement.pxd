from libcpp.vector cimport vector

from aiotensor._native.memory.accounts cimport Budget, Buffer, Memory


# Makes the buffers present. Or else returns one for which the pool thread must first act: it has no block
# and needs a slab, or it has one and its pool must be purged.
cdef Buffer* place(Memory* memory, vector[Buffer*]& buffers) noexcept nogil
cdef void unplace(Buffer* buffer) noexcept nogil
# Lets idle slabs give way to a new one for `buffer`, if the limit calls for it. Returns the new one's size.
cdef size_t make_room(Buffer* buffer) noexcept nogil
# Plans a pool's next look for idle cache, if it is of a kind that gives that back.
cdef bint plan_sweep(Budget* budget, int side) noexcept nogil
