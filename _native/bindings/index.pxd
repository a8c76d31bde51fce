from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector


cdef class Index:
    cdef object array
    cdef int64_t* positions
    cdef readonly size_t length
    cdef size_t extent  # of the axis
    cdef size_t lowest
    cdef size_t highest

    cdef Index take(self, places)
    cdef object last_places(self)
    cdef bint mark(self, vector[uint64_t]& picked) except -1
    cdef bint meets(self, Index other) except -1
