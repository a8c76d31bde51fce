"""Collects the copies, fills and kernels of one operation, and submits them together."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libcpp.vector cimport vector

from aiotensor._native.aio.deadlock cimport anyone_holds, check_access
from aiotensor._native.aio.wait_event cimport WaitEvent
from aiotensor._native.bindings.engine cimport as_gates
from aiotensor._native.bindings.host_kernels cimport converting, filling, is_memmap, packing
from aiotensor._native.bindings.index cimport Index
from aiotensor._native.bindings.strided_copy cimport last_picks, picked_shape, strided_copy
from aiotensor._native.bindings.view cimport allocate
from aiotensor._native.core.graph cimport AS_OWN, ERRORS, advance_and_unlock, depend, new_node, satisfy
from aiotensor._native.core.threads cimport lock
from aiotensor._native.devices.device cimport DEVICE
from aiotensor._native.executor.host_kernel cimport TILED
from aiotensor._native.executor.staging cimport plain_copy
from aiotensor._native.memory.buffers cimport Buffer, pointer_to, would_wait
from aiotensor._native.scheduler.footprint cimport intersect
from aiotensor._native.scheduler.scheduler cimport Call, check_open, start_call
from aiotensor._native.scheduler.submit_copy cimport (
    StridedCopy,
    source_range,
    source_ranges,
    splits_an_element,
    submit_copies,
    target_range,
    target_ranges,
)
from aiotensor._native.storage.storage cimport Range, Span, Storage, find, following, is_freed

cdef Operand NOWHERE = Operand(NULL, 0)
cdef dict names = {}  # nodes point at their names, so those are kept for good


cdef struct Extent:
    char* data
    Range addresses  # from its lowest byte to its highest
    bint contiguous


cdef Extent extent_of(array) except *:
    cdef Py_buffer buffer
    cdef Extent extent
    cdef Py_ssize_t reach
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    extent.data = <char*>buffer.buf
    extent.contiguous = PyBuffer_IsContiguous(&buffer, b"C")
    extent.addresses = Range(<size_t>buffer.buf, <size_t>buffer.buf + (buffer.itemsize if buffer.len else 0))
    for axis in range(buffer.ndim if buffer.len else 0):
        reach = (buffer.shape[axis] - 1) * buffer.strides[axis]
        extent.addresses.begin += min(reach, 0)
        extent.addresses.end += max(reach, 0)
    PyBuffer_Release(&buffer)
    return extent


cdef inline bint overlap(Range one, Range other) noexcept nogil:
    return max(one.begin, other.begin) < min(one.end, other.end)


cdef Range addresses_of(View view) noexcept:
    """Where a view lies on the side that writes land on, if an export could tell. Needs the lock."""
    if is_freed(view.storage):
        return Range(0, 0)
    cdef Buffer* buffer = view.storage.buffers[<int>view.storage.home]
    if not buffer.present or buffer.side == DEVICE and not view.engine.pointers:
        return Range(0, 0)
    return Range(<size_t>pointer_to(buffer, view.range.begin), <size_t>pointer_to(buffer, view.range.end))


cdef bint shares_memory(View view, Range addresses) noexcept:
    lock()
    cdef bint shares = overlap(addresses_of(view), addresses)
    advance_and_unlock()
    return shares


cdef bint are_other_rows(View target, View source, Picks picks) except -1:
    """Whether a copy within one tensor reads no row that it writes, and so needs no room for a stage."""
    if picks is None or picks.target is None or picks.source is None:
        return False
    if source.range.begin != target.range.begin or source.dtype != target.dtype:
        return False
    if source.shape != target.shape or source.strides != target.strides:
        return False
    return not picks.target.meets(picks.source)


cdef inline bint is_strided(source) noexcept:
    return type(source) is View and not (<View>source).is_contiguous


cdef bint is_torn(View view, size_t itemsize) noexcept:
    """Whether a kernel that reads whole units of `itemsize` could not find each on one side."""
    if itemsize < 2 or view.engine.unified:
        return False
    lock()
    cdef bint torn = not is_freed(view.storage) and splits_an_element(view.storage, view.range, itemsize)
    advance_and_unlock()
    return torn


cdef bint is_idle(Storage* storage, Range range) noexcept:
    """Whether a write to these bytes would follow no other node."""
    cdef Span* span = find(storage, range)
    while span != NULL:
        if not span.readers.empty() or span.writer != NULL and not span.writer.ended.load():
            return False
        span = following(span, range)
    return True


cdef bint can_start(Call* call, vector[CopySpec]& specs) noexcept:
    """Whether these copies to tensors would wait for no gate, operation or memory. Needs the lock."""
    cdef vector[Buffer*] buffers
    cdef Buffer* buffer
    cdef Storage* target
    cdef size_t i
    for gate in call.after:
        if not gate.ended.load() or gate.failure != NULL:
            return False
    for spec in specs:
        target = spec.target.storage
        if is_freed(target) or target.evicting[0] != NULL or target.evicting[1] != NULL:
            return False
        if spec.source.storage != NULL and not spec.source.storage.wrapped:  # a stage, which is being written
            return False
        if spec.kernel.kind == TILED and (<StridedCopy*>spec.kernel).written.has_gaps:  # they may need a sync
            return False
        for i in range(target_ranges(&spec)):
            if not is_idle(target, target_range(&spec, i)):
                return False
        buffer = target.buffers[<int>target.home]
        if buffer.request != NULL:
            return False
        if buffers.empty() or buffers.back() != buffer:
            buffers.push_back(buffer)
    return not would_wait(call.scheduler.memory, buffers)


cdef class OpBuilder:
    """Targets and sources are views or NumPy arrays. The caller has checked their shapes and bounds.

    A view may be strided. Elements are always counted in C order, as if it were not.
    """

    def __cinit__(self, Engine engine not None, bytes name not None, after=None):
        self.engine = engine
        self.name = names.setdefault(name, name)
        self.gates = as_gates(name, after)
        self.views = []
        self.borrowed = []

    cdef Operand operand(self, View view, bint writes) except *:
        if view is None:
            return NOWHERE
        if view.storage.wrapped:
            view.check_memory(self.name, writes)
        self.views.append(view)
        return Operand(view.storage, view.range.begin)

    cdef Operand borrow(self, array, char* data) except *:
        self.borrowed.append(array)
        return Operand(NULL, <size_t>data)

    cdef bint needs_stage(self, View target, source, size_t itemsize) except -1:
        """Whether the source must go by way of a new tensor. `itemsize` is 0 for a plain, whole copy."""
        cdef View view = source if type(source) is View else None
        cdef Range addresses = Range(0, 0) if view is not None else extent_of(source).addresses
        cdef bint needed = False
        if view is not None:
            if view.engine is not self.engine and not view.engine.unified and not (
                view.storage.wrapped and view.storage.home != DEVICE
            ):
                return True  # only its own runtime can reach its device
            if view.storage == target.storage:
                needed = itemsize and overlap(view.range, target.range)
            if not itemsize and not (view.storage.wrapped or target.storage.wrapped):
                return False
        lock()
        if view is not None and view.storage != target.storage:
            addresses = addresses_of(view)
        needed |= overlap(addresses, addresses_of(target))
        advance_and_unlock()
        return needed or view is not None and is_torn(view, itemsize)

    cdef View new_stage(self, View target, source, tuple shape):
        if type(source) is not View:
            return allocate(self.engine, shape, source.dtype.newbyteorder("="), target.on_device)
        return allocate(
            source.engine, shape, source.dtype,
            source.engine is self.engine and target.on_device and source.dtype == target.dtype,
        )

    cdef OpBuilder staging(self, View stage):
        return OpBuilder(stage.engine, self.name, self.gates)

    cdef View staged(self, source, View stage):
        cdef OpBuilder staging = self.staging(stage)
        staging.add_copy(staging.operand(stage, True), stage.dtype, source)
        staging.submit(None)
        return stage

    cpdef copy(self, target, source, size_t start=0):
        """Copy all of `source` to the elements of `target` from `start` on, converting their dtype."""
        cdef Operand written
        cdef Extent extent
        if type(target) is not View:
            extent = extent_of(target)
            if type(source) is View and shares_memory(source, extent.addresses):
                source = self.staged(source, allocate(self.engine, source.shape, source.dtype, False))
            written = self.borrow(target, extent.data + start * <size_t>target.itemsize)
            self.add_copy(written, target.dtype, source)
            return
        cdef View view = target
        if not view.is_contiguous:
            if source.shape == view.shape:
                self.copy_strided(view, source, None)
                return
            view = self.stand_in(view, source.size == view.size)
        elif is_strided(source):
            self.copy_strided(view.alias(source.shape, view.dtype, start * view.itemsize), source, None)
            return
        written = self.operand(view, True)
        written.offset += start * view.itemsize
        if self.needs_stage(view, source, 0 if source.dtype == view.dtype else source.dtype.itemsize):
            source = self.staged(source, self.new_stage(view, source, source.shape))
        self.add_copy(written, view.dtype, source)

    cdef int add_copy(self, Operand written, dtype, source) except -1:
        cdef HostKernelOwner owner = None
        cdef Operand read = NOWHERE
        cdef Extent extent
        if is_strided(source):
            return self.add_strided(self.describe(written, dtype, None, source, None))
        if type(source) is View:
            read = self.operand(source, False)
            if (<View>source).dtype != dtype:
                owner = converting(dtype, (<View>source).dtype)
        else:
            extent = extent_of(source)
            if extent.contiguous and source.dtype == dtype:
                read = self.borrow(source, extent.data)
            else:
                owner = packing(dtype, source)
        if owner is None:
            self.specs.push_back(CopySpec(plain_copy(is_memmap(source)), written, read, 0, source.nbytes))
        else:
            self.borrowed.append(owner)
            self.specs.push_back(CopySpec(owner.kernel, written, read, 0, source.size))
        return 0

    def copy_rows(self, View target, source, Index target_index, Index source_index, size_t axis):
        """Copy the positions along `axis` that the indices pick, pair by pair. None picks all, in order.

        Of several copies to one position the last wins, as in NumPy.
        """
        self.copy_strided(target, source, last_picks(target_index, source_index, axis, source.shape[axis]))

    cdef StridedCopyOwner describe(self, Operand written, dtype, tuple strides, source, Picks picks):
        cdef Operand read
        if type(source) is View:
            read = self.operand(source, False)
        else:
            read = self.borrow(source, extent_of(source).data)
        return strided_copy(written, dtype, strides, read, source, picks)

    cdef int add_strided(self, StridedCopyOwner owner) except -1:
        self.borrowed.append(owner)
        self.specs.push_back(owner.spec)
        return 0

    cdef int copy_strided(self, View target, source, Picks picks) except -1:
        cdef Operand written = self.operand(target, True), read = NOWHERE
        cdef tuple shape = picked_shape(source, picks)
        if 0 in shape:  # it must still refuse a freed tensor
            if type(source) is View:
                read = self.operand(source, False)
            self.specs.push_back(CopySpec(plain_copy(), written, read, 0, 0))
            return 0
        cdef StridedCopyOwner owner = self.describe(written, target.dtype, target.strides, source, picks)
        if owner.spec.source.storage == target.storage:
            if not intersect(owner.state.written.ranges, owner.state.read.ranges):
                return self.add_strided(owner)
            if are_other_rows(target, source, picks):
                return self.add_strided(owner)
        elif not self.needs_stage(target, source, 0):
            return self.add_strided(owner)

        cdef View stage = self.new_stage(target, source, shape)
        cdef OpBuilder staging = self.staging(stage)
        cdef Picks gathered = None, scattered = None
        if picks is not None:
            gathered, scattered = Picks(None, picks.source, picks.axis), Picks(picks.target, None, picks.axis)
        owner = staging.describe(staging.operand(stage, True), stage.dtype, None, source, gathered)
        staging.add_strided(owner)
        staging.submit(None)
        return self.add_strided(self.describe(written, target.dtype, target.strides, stage, scattered))

    cpdef fill(self, View target, bytes pattern, size_t start=0, count=None):
        """Fill `count` elements from `start` on (None: the rest) with the bytes of one, or with one byte."""
        cdef size_t filled = target.size - start if count is None else <size_t>count
        if not target.is_contiguous:
            if filled == target.size:
                self.fill_strided(target, pattern, None)
                return
            target = self.stand_in(target, False)
        cdef Operand written = self.operand(target, True)
        written.offset += start * target.itemsize
        self.add_fill(written, filled * target.itemsize, pattern)

    def fill_rows(self, View target, bytes pattern, Index index, size_t axis):
        """Fill the positions along `axis` that `index` picks."""
        if index.length and target.size:
            places = index.last_places()
            distinct = index if places is None else index.take(places)
            self.fill_strided(target, pattern, Picks(distinct, None, axis))
        else:
            self.add_fill(self.operand(target, True), 0, pattern)

    cdef int add_fill(self, Operand written, size_t nbytes, bytes pattern) except -1:
        if pattern.count(pattern[0]) == len(pattern):  # the narrowest fill is the one that every device has
            pattern = pattern[:1]
        cdef HostKernelOwner owner = filling(pattern)
        self.borrowed.append(owner)
        self.specs.push_back(CopySpec(owner.kernel, written, NOWHERE, 0, nbytes // len(pattern)))
        return 0

    cdef int fill_strided(self, View target, bytes pattern, Picks picks) except -1:
        """A fill for each run if there are few, and otherwise a copy from one element, repeated."""
        cdef list shape = list(target.shape)
        if picks is not None:
            shape[picks.axis] = picks.target.length
        element = pattern * (target.itemsize // len(pattern))
        repeated = np.ndarray(shape, target.dtype, element, 0, (0,) * len(shape))
        cdef StridedCopyOwner owner = self.describe(
            self.operand(target, True), target.dtype, target.strides, repeated, picks
        )
        if owner.state.written.has_gaps:
            return self.add_strided(owner)
        self.add_fill(Operand(target.storage, 0), 0, pattern)
        cdef CopySpec spec = self.specs.back()
        self.specs.pop_back()
        for run in owner.state.written.ranges:
            spec.target.offset = run.begin
            spec.count = (run.end - run.begin) // spec.kernel.target_size
            self.specs.push_back(spec)
        return 0

    cpdef run(self, HostKernelOwner owner, View target, View source, size_t position, size_t count):
        """Run `count` units of a kernel, from the start of each view. A view is None if it takes none."""
        if source is not None and (not source.is_contiguous or is_torn(source, owner.kernel.source_size)):
            source = self.staged(source, allocate(source.engine, source.shape, source.dtype, False))
        if target is not None and not target.is_contiguous:
            target = self.stand_in(target, count * owner.kernel.target_size == target.nbytes)
        self.borrowed.append(owner)
        self.specs.push_back(
            CopySpec(owner.kernel, self.operand(target, True), self.operand(source, False), position, count)
        )

    cdef View stand_in(self, View target, bint is_whole):
        """A contiguous tensor to write in place of a strided one, which `submit` then copies it to."""
        if self.stand_ins is None:
            self.stand_ins = {}
        cdef View stage = self.stand_ins.get(target)
        if stage is None:
            target.check_memory(self.name, True)
            stage = self.stand_ins[target] = allocate(self.engine, target.shape, target.dtype, False)
            if not is_whole:
                self.staged(target, stage)
        return stage

    cdef object write_back(self, event, value):
        """An event that ends once the stand-ins are copied, and has the error of `event` as its own."""
        cdef OpBuilder copies = OpBuilder(self.engine, self.name)
        for target, stage in self.stand_ins.items():
            copies.copy(target, stage)
        cdef WaitEvent copied = copies.submit(None)
        cdef Call call
        start_call(&call, self.engine.scheduler, self.name)
        lock()
        call.node = new_node(&self.engine.scheduler.memory.pending, call.name)
        depend(call.node, (<WaitEvent>event).node, ERRORS | AS_OWN)
        depend(call.node, copied.node, ERRORS | AS_OWN)
        satisfy(call.node)
        return self.engine.finish(&call, value)

    cpdef submit(self, value, bint only_if_free=False):
        """A WaitEvent for `value`. With `only_if_free`, None if it would have to wait for memory."""
        return submit_op(self, value, only_if_free, False)

    def is_ready(self):
        """Whether `submit_if_ready` would submit it at this moment."""
        cdef Call call
        _gates = self.engine.begin(&call, self.name, self.gates)
        self.engine.check(self.name)
        lock()
        cdef bint is_ready = can_start(&call, self.specs)
        advance_and_unlock()
        return is_ready and self.stand_ins is None

    def submit_if_ready(self, value):
        """`submit` for copies from arrays, or None unless they can start at once, and so are sure to end."""
        return submit_op(self, value, False, True) if self.stand_ins is None else None


cdef object submit_op(OpBuilder op, value, bint only_if_free, bint only_if_ready):
    cdef Call call
    _gates = op.engine.begin(&call, op.name, op.gates)
    call.only_if_free = only_if_free
    cdef size_t i
    if anyone_holds():
        for spec in op.specs:
            for i in range(target_ranges(&spec)):
                check_access(call.name, spec.target.storage, target_range(&spec, i), True)
            for i in range(source_ranges(&spec)):
                check_access(call.name, spec.source.storage, source_range(&spec, i), False)
    cdef PyObject* borrowed = <PyObject*>op.borrowed if op.borrowed else NULL
    lock()
    if not only_if_ready or check_open(&call) and can_start(&call, op.specs):
        submit_copies(&call, op.specs, borrowed)
    cdef bint submitted = call.node != NULL
    if submitted and borrowed != NULL:
        Py_INCREF(op.borrowed)
    event = op.engine.finish(&call, value)
    if not submitted:
        return None
    return event if op.stand_ins is None else op.write_back(event, value)
