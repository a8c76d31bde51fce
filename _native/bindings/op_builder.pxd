from libcpp.vector cimport vector

from aiotensor._native.bindings.engine cimport Engine
from aiotensor._native.bindings.host_kernels cimport HostKernelOwner
from aiotensor._native.bindings.strided_copy cimport Picks, StridedCopyOwner
from aiotensor._native.bindings.view cimport View
from aiotensor._native.scheduler.submit_copy cimport CopySpec, Operand


cdef class OpBuilder:
    cdef Engine engine
    cdef bytes name
    cdef object gates
    cdef vector[CopySpec] specs
    cdef list views  # kept until it is submitted
    cdef list borrowed  # kept until the job has ended
    cdef dict stand_ins  # for each strided target that is written as if contiguous, its stage; or None

    cpdef copy(self, target, source, size_t start=*)
    cpdef fill(self, View target, bytes pattern, size_t start=*, count=*)
    cpdef run(self, HostKernelOwner owner, View target, View source, size_t position, size_t count)
    cpdef submit(self, value, bint only_if_free=*)

    cdef Operand operand(self, View view, bint writes) except *
    cdef Operand borrow(self, array, char* data) except *
    cdef bint needs_stage(self, View target, source, size_t itemsize) except -1
    cdef View new_stage(self, View target, source, tuple shape)
    cdef OpBuilder staging(self, View stage)
    cdef View staged(self, source, View stage)
    cdef int add_copy(self, Operand written, dtype, source) except -1
    cdef int add_fill(self, Operand written, size_t nbytes, bytes pattern) except -1
    cdef StridedCopyOwner describe(self, Operand written, dtype, tuple strides, source, Picks picks)
    cdef int add_strided(self, StridedCopyOwner owner) except -1
    cdef int copy_strided(self, View target, source, Picks picks) except -1
    cdef int fill_strided(self, View target, bytes pattern, Picks picks) except -1
    cdef View stand_in(self, View target, bint is_whole)
    cdef object write_back(self, event, value)
