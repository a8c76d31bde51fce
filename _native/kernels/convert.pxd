cdef enum ElementType:
    BOOL
    INT8
    INT16
    INT32
    INT64
    UINT8
    UINT16
    UINT32
    UINT64
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    COMPLEX64
    COMPLEX128
    FLOAT8_E3M4
    FLOAT8_E4M3
    FLOAT8_E4M3B11FNUZ
    FLOAT8_E4M3FN
    FLOAT8_E4M3FNUZ
    FLOAT8_E5M2
    FLOAT8_E5M2FNUZ
    FLOAT8_E8M0FNU


# The type of a NumPy dtype, in either byte order. Raises TypeError for any other dtype.
cdef ElementType element_type(object dtype) except *
cdef size_t element_size(ElementType type) noexcept nogil

# As ndarray.astype. The ranges do not overlap, and may have any alignment.
cdef void convert(
    char* target, ElementType target_type, const char* source, ElementType source_type, size_t count
) noexcept nogil
