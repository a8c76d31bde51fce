"""Describes a copy between strided or indexed operands: its axes, and the bytes that it is ordered by."""

from libcpp.algorithm cimport stable_sort
from libcpp.vector cimport vector

from aiotensor._native.bindings.host_kernels cimport is_memmap
from aiotensor._native.bindings.view cimport contiguous_strides
from aiotensor._native.executor.host_kernel cimport TILED
from aiotensor._native.kernels.box cimport Axis, Elements, Spacing
from aiotensor._native.kernels.convert cimport element_size, element_type
from aiotensor._native.scheduler.footprint cimport Dimension, Footprint, find_footprint


cdef class Picks:
    def __cinit__(self, Index target, Index source, size_t axis):
        self.target = target
        self.source = source
        self.axis = axis


cdef Picks last_picks(Index target, Index source, size_t axis, size_t source_extent):
    places = None if target is None else target.last_places()
    if places is None:
        return Picks(target, source, axis)
    source = Index(places, source_extent) if source is None else source.take(places)
    return Picks(target.take(places), source, axis)


cdef class StridedCopyOwner(HostKernelOwner):
    def __cinit__(self):
        self.kernel = &self.state
        self.state.kind = TILED


cdef tuple picked_shape(source, Picks picks):
    cdef tuple shape = source.shape
    if picks is None or picks.source is None:
        return shape
    return (*shape[:picks.axis], picks.source.length, *shape[picks.axis + 1:])


cdef StridedCopyOwner strided_copy(
    Operand written, target_dtype, tuple target_strides, Operand read, source, Picks picks
):
    cdef StridedCopyOwner owner = StridedCopyOwner.__new__(StridedCopyOwner)
    cdef StridedCopy* copy = &owner.state
    cdef tuple shape = picked_shape(source, picks), source_strides = source.strides
    cdef Index target_index = None, source_index = None
    cdef size_t number
    cdef Axis axis
    if target_strides is None:
        target_strides = contiguous_strides(shape, target_dtype.itemsize)
    for number in range(<size_t>len(shape)):
        axis.length = shape[number]
        axis.target.stride, axis.source.stride = target_strides[number], source_strides[number]
        axis.target.index = axis.source.index = NULL
        if picks is not None and number == picks.axis:
            target_index, source_index = picks.target, picks.source
            if target_index is not None:
                axis.target.index = target_index.positions
            if source_index is not None:
                axis.source.index = source_index.positions
        if axis.length > 1:
            copy.axes.push_back(axis)
        else:
            written.offset += axis.target.offset(0)
            read.offset += axis.source.offset(0)
    simplify(copy.axes)

    dtype = source.dtype
    copy.elements = Elements(element_type(target_dtype), element_type(dtype), not dtype.isnative)
    copy.reads_files = read.storage == NULL and is_memmap(source)
    if written.storage != NULL:
        describe_side(&copy.written, copy, True, written.offset, target_index)
        # Between the elements of a wrapped array lies memory that its owner may be using.
        copy.may_write_gaps = copy.written.has_gaps and not written.storage.wrapped
    if read.storage != NULL:
        describe_side(&copy.read, copy, False, read.offset, source_index)
        copy.may_read_gaps = copy.read.has_gaps
    owner.picks = picks
    owner.spec = CopySpec(copy, written, read, 0, 0)
    return owner


cdef bint is_outer(const Axis& one, const Axis& other) noexcept nogil:
    return one.target.distance() > other.target.distance()


cdef inline bint continues(const Spacing& outer, const Spacing& inner, Py_ssize_t length) noexcept nogil:
    return outer.index == NULL and inner.index == NULL and outer.stride == length * inner.stride


cdef void simplify(vector[Axis]& axes) noexcept:
    """Put the axes in the target's order, and make one of any two that both arrays step through evenly."""
    cdef size_t i, kept = 0
    cdef Axis axis
    stable_sort(axes.begin(), axes.end(), is_outer)
    for i in range(axes.size()):
        axis = axes[i]
        if (
            kept
            and continues(axes[kept - 1].target, axis.target, axis.length)
            and continues(axes[kept - 1].source, axis.source, axis.length)
        ):
            kept -= 1
            axis.length *= axes[kept].length
        axes[kept] = axis
        kept += 1
    axes.resize(kept)


cdef void describe_side(
    Footprint* footprint, StridedCopy* copy, bint of_target, size_t begin, Index index
) noexcept:
    cdef vector[Dimension] dimensions
    cdef Spacing spacing
    # An index that names each position once touches what a slice does.
    cdef bint is_permutation = of_target and index is not None and index.length == index.extent
    for axis in copy.axes:
        spacing = axis.source
        if of_target:
            spacing = axis.target
        if spacing.index == NULL or is_permutation:
            dimensions.push_back(Dimension(axis.length, spacing.stride, NULL, 0, axis.length - 1))
        else:
            dimensions.push_back(
                Dimension(axis.length, spacing.stride, spacing.index, index.lowest, index.highest)
            )
    cdef size_t itemsize = element_size(copy.elements.target if of_target else copy.elements.source)
    find_footprint(footprint, begin, itemsize, dimensions)
