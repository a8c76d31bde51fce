from aiotensor._native.failure cimport Failure


cdef Failure* user_failure(object error, bint raising) except NULL
# The first error. `raising` says that the caller may raise it, rather than only name it as a cause.
cdef object first_error(Failure* failure, bint raising)
cdef object dependency_error(const char* name, Failure* failure)
