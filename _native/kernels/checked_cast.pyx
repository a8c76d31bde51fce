"""Converts between dtypes, and refuses a value that `astype` would wrap, truncate or make infinite."""

import numpy as np

from libc.math cimport floor, isinf
from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf

from aiotensor._native.core.failure cimport BAD_VALUE, new_failure
from aiotensor._native.kernels.convert cimport (
    COMPLEX128, FLOAT32, FLOAT64, INT64, UINT64, convert, element_size, element_type,
)


cdef extern from * nogil:
    """
    #include <cstdint>
    #include <cstring>

    // Compared as integers, so that the loop is vectorised. Infinity and NaN count as larger.
    __attribute__((optimize("O3")))
    static bool has_larger_float(const char* source, size_t count, float most) {
        int32_t limit, bits, found = 0;
        memcpy(&limit, &most, 4);
        for (size_t i = 0; i < count; i++) {
            memcpy(&bits, source + 4 * i, 4);
            found |= (bits & INT32_MAX) > limit;
        }
        return found;
    }
    """
    bint has_larger_float(const char* source, size_t count, float most)


cdef enum:
    BLOCK = 512  # elements checked at a time


cdef tuple range_of(dtype):
    """The lowest and the highest finite value."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if dtype.type.__module__ == "numpy":
        limits = np.finfo(dtype)
    else:
        import ml_dtypes

        limits = ml_dtypes.finfo(dtype)
    return float(limits.min), float(limits.max)


cdef Cast plan_cast(source_dtype, target_dtype) except *:
    cdef Cast cast = Cast(element_type(source_dtype), element_type(target_dtype), ALL_FIT, 0, 0, 0, 0, True)
    if cast.source == cast.target:
        return cast
    if source_dtype.kind == "c" and target_dtype.kind != "c":
        raise TypeError(f"{source_dtype} cannot be converted to {target_dtype}; take the real part first")
    source_low, source_high = range_of(source_dtype)
    low, high = range_of(target_dtype)
    if target_dtype.kind in "biu" and source_dtype.kind not in "biu":
        cast.check, cast.low, cast.high = WHOLE_NUMBER, low, high + 1
    elif low <= source_low and source_high <= high:
        pass
    elif target_dtype.kind in "biu":
        # Values are compared as int64, in which the upper half of uint64 is negative, and so refused.
        cast.check, cast.least, cast.most = INTEGER_RANGE, max(low, source_low), min(high, 2**63 - 1)
    else:
        cast.check, cast.low, cast.high = NO_OVERFLOW, low, high
        cast.has_infinity = np.isinf(np.array(np.inf).astype(target_dtype))
    return cast


def all_fit(source_dtype, target_dtype):
    """Whether no value of one dtype needs a check on its way to the other."""
    return plan_cast(source_dtype, target_dtype).check == ALL_FIT


cdef void check_integers(const Cast* cast, const char* source, size_t count, Misfit* misfit) noexcept nogil:
    cdef int64_t values[BLOCK]
    cdef size_t i
    convert(<char*>values, INT64, source, cast.source, count)
    for i in range(count):
        if not cast.least <= values[i] <= cast.most:
            if cast.source == UINT64:
                snprintf(misfit.shown, sizeof(misfit.shown), "%llu", <unsigned long long><uint64_t>values[i])
            else:
                snprintf(misfit.shown, sizeof(misfit.shown), "%lld", <long long>values[i])
            return


cdef void check_floats(const Cast* cast, const char* source, size_t count, Misfit* misfit) noexcept nogil:
    cdef double values[2 * BLOCK]
    cdef bint fits
    cdef size_t i
    if cast.check == NO_OVERFLOW and cast.source == FLOAT32 and cast.low == -cast.high:
        if not has_larger_float(source, count, cast.high):
            return
    if cast.source == COMPLEX128:  # both parts are checked
        count *= 2
    convert(<char*>values, FLOAT64, source, FLOAT64 if cast.source == COMPLEX128 else cast.source, count)
    for i in range(count):
        if cast.check == WHOLE_NUMBER:
            fits = cast.low <= values[i] < cast.high and values[i] == floor(values[i])
        elif isinf(values[i]):
            fits = cast.has_infinity
        else:
            fits = not (values[i] < cast.low or values[i] > cast.high)
        if not fits:
            snprintf(misfit.shown, sizeof(misfit.shown), "%.9g", values[i])
            return


cdef void run_cast(
    const Cast* cast, char* target, const char* source, size_t count, Misfit* misfit
) noexcept nogil:
    cdef size_t step
    if cast.check == ALL_FIT:
        convert(target, cast.target, source, cast.source, count)
        return
    while count and not misfit.shown[0]:
        step = min(count, <size_t>BLOCK)
        if cast.check == INTEGER_RANGE:
            check_integers(cast, source, step, misfit)
        else:
            check_floats(cast, source, step, misfit)
        convert(target, cast.target, source, cast.source, step)
        target += step * element_size(cast.target)
        source += step * element_size(cast.source)
        count -= step


cdef Failure* misfit_failure(const string& subject, const Misfit* misfit, const string& rest) noexcept nogil:
    cdef string message = subject
    message.append(" has the value ").append(<const char*>misfit.shown)
    return new_failure(BAD_VALUE, message.append(", which does not fit in ").append(rest))
