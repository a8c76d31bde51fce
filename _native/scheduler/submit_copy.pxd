from cpython.object cimport PyObject
from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport Side
from aiotensor._native.executor.host_kernel cimport TILED, HostKernel
from aiotensor._native.executor.tiles cimport TiledCopy
from aiotensor._native.scheduler.footprint cimport Footprint
from aiotensor._native.scheduler.scheduler cimport Call
from aiotensor._native.storage.storage cimport Range, Storage


cdef struct Operand:
    Storage* storage  # NULL: `offset` is the address of borrowed host memory, if the kernel has this operand
    size_t offset


cdef struct CopySpec:
    # A step before anybody has chosen the sides.
    HostKernel* kernel
    Operand target
    Operand source
    size_t position
    size_t count


cdef cppclass StridedCopy(TiledCopy):
    # Every TILED kernel of a CopySpec is one of these. An operand without a storage has no ranges.
    Footprint written
    Footprint read
    Side preferred  # to read from


# Targets do not overlap each other. Only a lone plain copy may overlap its source.
# The job takes over the reference to `borrowed`, if `call.node` is set.
cdef void submit_copies(Call* call, vector[CopySpec]& specs, PyObject* borrowed) noexcept nogil
cdef bint splits_an_element(Storage* storage, Range range, size_t itemsize) noexcept nogil


# The ranges by which a spec is ordered. Only a strided copy has other than one.

cdef inline size_t target_ranges(CopySpec* spec) noexcept nogil:
    if spec.kernel.kind == TILED:
        return (<StridedCopy*>spec.kernel).written.ranges.size()
    return spec.target.storage != NULL


cdef inline size_t source_ranges(CopySpec* spec) noexcept nogil:
    if spec.kernel.kind == TILED:
        return (<StridedCopy*>spec.kernel).read.ranges.size()
    return spec.source.storage != NULL


cdef inline Range target_range(CopySpec* spec, size_t number) noexcept nogil:
    if spec.kernel.kind == TILED:
        return (<StridedCopy*>spec.kernel).written.ranges[number]
    return Range(spec.target.offset, spec.target.offset + spec.count * spec.kernel.target_size)


cdef inline Range source_range(CopySpec* spec, size_t number) noexcept nogil:
    if spec.kernel.kind == TILED:
        return (<StridedCopy*>spec.kernel).read.ranges[number]
    return Range(spec.source.offset, spec.source.offset + spec.count * spec.kernel.source_size)
