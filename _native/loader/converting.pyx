"""Converts what another gather writes, a piece at a time, and refuses a value that does not fit."""

from libcpp.string cimport string
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.kernels.checked_cast cimport Cast, Misfit, misfit_failure, plan_cast, run_cast
from aiotensor._native.kernels.gather cimport RowConversion, RowFormat, gather_part
from aiotensor._native.loader.gather cimport Gather

cdef enum:
    PIECE_BYTES = 128 << 10  # which stay in the cache between the two steps


cdef cppclass Converting(HostKernel):
    # Its units are those of `inner`.
    HostKernel* inner
    size_t unit_elements
    const RowFormat* format  # NULL if it casts with a check
    Cast cast
    string subject
    string rest


cdef Failure* run_converting(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef Converting* converting = <Converting*>kernel
    cdef HostKernel* inner = converting.inner
    cdef size_t elements = converting.unit_elements
    cdef size_t piece = min(max(PIECE_BYTES // inner.target_size, <size_t>1), count)
    cdef vector[char] written
    cdef Failure* failure
    cdef Misfit misfit
    misfit.shown[0] = 0
    written.resize(piece * inner.target_size)
    while count:
        piece = min(piece, count)
        failure = inner.run(inner, written.data(), NULL, position, piece, False)
        if failure != NULL:
            return failure
        if converting.format != NULL:
            gather_part(target, converting.format, written.data(), position * elements, piece * elements, 0)
        else:
            run_cast(&converting.cast, target, written.data(), piece * elements, &misfit)
        if misfit.shown[0]:
            failure = misfit_failure(converting.subject, &misfit, converting.rest)
            failure.seen = True  # it is raised in the place of its batch
            return failure
        target += piece * kernel.target_size
        position += piece
        count -= piece
    return NULL


cdef class ConvertedGather(Gather):
    """The samples of `inner` as `dtype`: by `conversion`, or with None by a cast that checks each value.

    The error for a value that does not fit begins with `subject`, and ends with `remedy`.
    """

    cdef Converting converting
    cdef object kept

    def __cinit__(self, Gather inner not None, dtype, RowConversion conversion, str subject, str remedy):
        cdef Converting* converting = &self.converting
        self.kept = (inner, conversion)
        self.guards = inner.guards
        self.sample_shape = inner.sample_shape
        self.dtype = dtype
        self.units_per_sample = inner.units_per_sample
        self.kernel = converting
        converting.kind = CUSTOM
        converting.inner = inner.kernel
        converting.unit_elements = inner.kernel.target_size // <size_t>inner.dtype.itemsize
        converting.target_size = converting.unit_elements * <size_t>dtype.itemsize
        converting.weight = inner.kernel.weight + inner.kernel.target_size + converting.target_size
        converting.reads_files = inner.kernel.reads_files
        converting.run = run_converting
        if conversion is not None:
            converting.format = &conversion.format
        else:
            converting.cast = plan_cast(inner.dtype, dtype)
            converting.subject = subject.encode(errors="replace")
            converting.rest = f"{dtype.name}; {remedy}".encode()
