from aiotensor._native.bindings.host_kernels cimport HostKernelOwner
from aiotensor._native.bindings.index cimport Index
from aiotensor._native.scheduler.submit_copy cimport CopySpec, Operand, StridedCopy


cdef class Picks:
    # Which positions along `axis` a copy writes and reads, pair by pair. None stands for all, in order.
    # The target names no position twice, so the pairs may be copied in any order.
    cdef Index target
    cdef Index source
    cdef size_t axis


cdef class StridedCopyOwner(HostKernelOwner):
    cdef StridedCopy state
    cdef CopySpec spec
    cdef Picks picks


# `source` is a view or an array, whose first element is at `read`. `target_strides` is None for a contiguous
# target. Neither operand is empty.
cdef StridedCopyOwner strided_copy(
    Operand written, target_dtype, tuple target_strides, Operand read, source, Picks picks
)
# Leaves out each pair whose position in the target a later pair writes.
cdef Picks last_picks(Index target, Index source, size_t axis, size_t source_extent)
# The shape of what is copied.
cdef tuple picked_shape(source, Picks picks)
