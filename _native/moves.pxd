from cpython.object cimport PyObject
from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport Side
from aiotensor._native.scheduler cimport Call
from aiotensor._native.steps cimport Recipe
from aiotensor._native.storage cimport Range, Storage


cdef struct Operand:
    Storage* storage  # NULL: `offset` is the address of borrowed host memory, if the recipe has this operand
    size_t offset


cdef struct Move:
    # A step before anybody has chosen the sides.
    Recipe* recipe
    Operand target
    Operand source
    size_t position
    size_t count


# Targets do not overlap each other. Only a lone plain copy may overlap its source.
# The job takes over the reference to `borrowed`, if `call.node` is set.
cdef void submit_moves(Call* call, vector[Move]& moves, PyObject* borrowed) noexcept nogil
cdef void submit_mark(Call* call, Storage* storage, Range range, Side side) noexcept nogil
cdef bint splits_an_element(Storage* storage, Range range, size_t itemsize) noexcept nogil


cdef inline Range target_range(Move* move) noexcept nogil:
    return Range(move.target.offset, move.target.offset + move.count * move.recipe.target_size)


cdef inline Range source_range(Move* move) noexcept nogil:
    return Range(move.source.offset, move.source.offset + move.count * move.recipe.source_size)
