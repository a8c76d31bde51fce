from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.commands cimport Place, WorkerContext
from aiotensor._native.kernels.box cimport Axis, Elements
from aiotensor._native.kernels.convert cimport ElementType


# The type in which elements cross the bus: the narrower one, if the device can convert between them.
cdef ElementType crossing_type(Elements elements, bint uploads) noexcept nogil
# Copies a box of at most a PIECE to or from the device. The worker is ready to launch.
cdef Failure* copy_packed(
    WorkerContext* worker, Place target, Place source, const Axis* box, size_t ndim, Elements elements
) noexcept nogil
