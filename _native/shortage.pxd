from libcpp.string cimport string
from libcpp.vector cimport vector

from aiotensor._native.failure cimport Failure
from aiotensor._native.memory cimport Account, Buffer, Grant, Memory


cdef string readable(size_t nbytes) noexcept nogil
cdef Failure* check_possible(Memory* memory, const char* name, vector[Buffer*]& buffers) noexcept nogil
cdef Failure* timed_out(Grant* grant, int side) noexcept nogil
cdef string holders(Account* account) noexcept nogil
