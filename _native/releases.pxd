from cpython.object cimport PyObject

from aiotensor._native.failure cimport Failure


cdef void release_later(PyObject* borrowed) noexcept nogil
cdef void drop_failure(Failure* failure) noexcept nogil
# With the GIL and without the lock.
cdef int drain_releases() except -1
