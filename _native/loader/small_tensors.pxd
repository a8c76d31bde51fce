cdef bint is_constant(value) except -1


cdef class SampleStack:
    cdef Py_ssize_t capacity
    cdef Py_ssize_t count
    cdef object new_column
    cdef type kind  # of the samples
    cdef list keys  # if they are dicts
    cdef list columns

    # Whether `sample` was like the earlier ones, and so was copied. After a refusal, add no more.
    cdef bint add(self, sample) except -1
    cdef shaped(self, list values)
