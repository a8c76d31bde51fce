from aiotensor._native.bindings.engine cimport Engine
from aiotensor._native.bindings.host_kernels cimport HostKernelOwner


cdef class Gather(HostKernelOwner):
    # Writes one tensor of a batch. A subclass sets these fields and `kernel`, which has no source.
    # The kernel counts units from step 0 of its SampleOrder: the sample at `step` is the units from
    # `step * units_per_sample` on. It may be run more than once, since a batch can be dropped and made again.
    # A failure that it returns is raised in the place of the batch, so it sets `seen` on it.
    cdef readonly tuple sample_shape
    cdef readonly object dtype
    cdef size_t units_per_sample
    cdef list guards  # None, or functions that raise if another library has moved memory that it reads


cdef int check_guards(Gather gather) except -1
cdef list submit_batch(Engine engine, list gathers, steps, counts, bint on_device, bint only_if_free)
