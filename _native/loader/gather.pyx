"""What every kind of column gives the loader: a kernel that writes its samples into a batch."""

from aiotensor._native.bindings.op_builder cimport OpBuilder
from aiotensor._native.bindings.view cimport View, allocate


cdef class Gather(HostKernelOwner):
    def add_to(self, OpBuilder op not None, View target not None, size_t step):
        """Have `op` fill each row of `target` with a sample, from `step` on."""
        add_gather(op, self, target, step, target.shape[0])


cdef int check_guards(Gather gather) except -1:
    for guard in gather.guards or ():
        guard("DataLoader")
    return 0


cdef inline int add_gather(OpBuilder op, Gather gather, View target, size_t step, size_t count) except -1:
    check_guards(gather)
    cdef size_t units = gather.units_per_sample if target.size else 0
    op.run(gather, target, None, step * units, count * units)
    return 0


cdef list submit_batch(Engine engine, list gathers, steps, counts, bint on_device, bint only_if_free):
    """A view for each gather, all filled by one operation; or None if that would wait for memory.

    `steps` is the batch's first step and `counts` its number of samples; or each is a list, by gather.
    """
    cdef OpBuilder op = OpBuilder(engine, b"DataLoader")
    cdef list views = []
    cdef Gather gather
    cdef View view
    for gather in gathers:
        count = counts[len(views)] if type(counts) is list else counts
        step = steps[len(views)] if type(steps) is list else steps
        view = allocate(engine, (count,) + gather.sample_shape, gather.dtype, on_device)
        view.storage.exports_writable = True
        add_gather(op, gather, view, step, count)
        views.append(view)
    return None if op.submit(None, only_if_free) is None else views
