from aiotensor._native.core.failure cimport Failure
from aiotensor._native.devices.device cimport MOST_AXES, Address
from aiotensor._native.executor.commands cimport TABLE, Place, WorkerContext
from aiotensor._native.executor.host_kernel cimport DeviceConversion
from aiotensor._native.kernels.box cimport Axis, Elements
from aiotensor._native.kernels.convert cimport ElementType
from aiotensor._native.kernels.gather cimport RowFormat

cdef enum:
    # The limits of one launch.
    LAUNCH_BYTES = 1 << 30
    LAUNCH_POSITIONS = TABLE >> 4  # along an indexed axis


# Whether the kernel converts between these two, which differ.
cdef bint can_convert(ElementType target, ElementType source) noexcept nogil
# Each has a `length` of 0 if the kernel cannot do it. A unit of the second is `length` elements.
cdef DeviceConversion plain_conversion(ElementType target, ElementType source) noexcept nogil
cdef DeviceConversion row_conversion(const RowFormat* format, size_t length) noexcept nogil
# A conversion needs this of its operands on the device. Only wrapped memory can lack it.
cdef bint is_aligned(Place place, ElementType type) noexcept nogil

# The worker has its scratch memory, and the kernel is loaded. These two may flush.
cdef Failure* launch_conversion(
    WorkerContext* worker, const DeviceConversion* conversion, Address target, Address source,
    size_t position, size_t count,
) noexcept nogil
# As `copy_box`, within the limits.
cdef Failure* launch_box(
    WorkerContext* worker, Address target, Address source, const Axis* box, size_t ndim, Elements elements
) noexcept nogil


cdef inline size_t most_launch_axes() noexcept nogil:
    return MOST_AXES - 1  # an element may be copied as several words, which takes the last
