"""Which instructions the kernels use on this machine."""

cdef extern from "kernels/features.h" namespace "kernels" nogil:
    const bint use_avx2


def vector_instructions():
    """Return "avx2" or "portable". AIOTENSOR_PORTABLE=1, set before the import, forces the latter."""
    return "avx2" if use_avx2 else "portable"
