from aiotensor._native.kernels.convert cimport ElementType
from aiotensor._native.kernels.strided cimport Layout
from aiotensor._native.steps cimport Recipe

cdef enum:
    PACKING_WEIGHT = 16


cdef class Procedure:
    # Owns a recipe, and whatever that reads. A job borrows it until it has ended.
    cdef Recipe* recipe


cdef Procedure filling(bytes pattern)
cdef Procedure converting(target_dtype, source_dtype)
cdef Procedure packing(target_dtype, array)
# Whether reading it may wait for a disk, which no call must.
cdef bint is_memmap(array) except -1
