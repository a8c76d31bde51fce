from libc.stdint cimport int64_t
from libcpp.string cimport string

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.kernels.convert cimport ElementType


cdef enum Check:
    ALL_FIT
    INTEGER_RANGE  # from integers: `least <= value <= most`
    WHOLE_NUMBER  # from floats to integers: no fraction, and `low <= value < high`
    NO_OVERFLOW  # to floats: `low <= value <= high`, or else NaN, or an infinity that the target has


cdef struct Cast:
    ElementType source
    ElementType target
    Check check
    int64_t least
    int64_t most
    double low
    double high
    bint has_infinity


cdef struct Misfit:
    char shown[32]  # the value, as text; empty if there is none


cdef Cast plan_cast(source_dtype, target_dtype) except *

# These need no lock and no GIL. `run_cast` stops at a value that does not fit, and notes it in `misfit`.
cdef void run_cast(
    const Cast* cast, char* target, const char* source, size_t count, Misfit* misfit
) noexcept nogil
# "SUBJECT has the value 846, which does not fit in REST", as a ValueError.
cdef Failure* misfit_failure(const string& subject, const Misfit* misfit, const string& rest) noexcept nogil
