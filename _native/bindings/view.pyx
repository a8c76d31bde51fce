"""Elements of a storage, with a shape, strides and a dtype. Its arguments have been checked by `Tensor`."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from aiotensor._native.aio.deadlock cimport anyone_holds, check_access
from aiotensor._native.aio.wait_event cimport WaitEvent
from aiotensor._native.bindings.export cimport Export, export_of, hold_exported
from aiotensor._native.core.deferred_release cimport drain_releases
from aiotensor._native.core.failure cimport into_exception
from aiotensor._native.core.graph cimport advance_and_unlock, retain
from aiotensor._native.core.threads cimport generation, lock
from aiotensor._native.devices.device cimport DEVICE, HOST, Address, Side
from aiotensor._native.memory.buffers cimport Buffer, release_buffer, retain_buffer
from aiotensor._native.scheduler.footprint cimport Dimension, find_footprint, intersect
from aiotensor._native.scheduler.scheduler cimport Call, check_open, check_usable, drop_storage, start_call
from aiotensor._native.scheduler.submit_ranges cimport submit_mark, submit_syncs, submit_waits
from aiotensor._native.scheduler.submit_sync cimport check_side, is_settled, submit_free, submit_sync
from aiotensor._native.storage.storage cimport (
    Span,
    bit,
    find,
    following,
    is_freed,
    new_storage,
    release_storage,
)
from aiotensor._native.storage.sync_status cimport Status, status_of_all, watch

from aiotensor.errors import NotReadyError


cdef enum Obstacle:
    NONE
    PENDING_WRITE
    FAILED_WRITE
    STALE
    ABSENT


cdef atomic[uint64_t] last_id


cdef inline Side side_of(bint on_device) noexcept nogil:
    return DEVICE if on_device else HOST


cdef Obstacle obstacle_to(Storage* storage, Footprint* footprint, Side side) noexcept nogil:
    cdef Obstacle obstacle = NONE if storage.buffers[<int>side].present else ABSENT
    cdef Span* span
    for range in footprint.ranges:
        span = find(storage, range)
        while span != NULL:
            if span.writer != NULL:
                return FAILED_WRITE if span.writer.ended.load() else PENDING_WRITE
            if span.written and (not span.current & bit(side) or storage.evicting[<int>side] != NULL):
                obstacle = STALE
            span = following(span, range)
    return obstacle


@cython.no_gc
cdef class View:
    def __dealloc__(self):
        if self.root is None and self.storage != NULL and self.engine.generation == generation():
            lock()
            drop_storage(self.engine.scheduler, self.storage)
            release_storage(self.storage)
            advance_and_unlock()
            drain_releases()

    def alias(self, tuple shape, dtype, size_t byte_offset):
        """A contiguous view of some of this one's bytes."""
        if not self.is_contiguous:
            raise ValueError(f"tensor {self.id} is not contiguous; pass its clone(), which is")
        return share_storage(self, new_view(self.engine, shape, dtype, self.range.begin + byte_offset))

    def strided(self, tuple shape, tuple strides, size_t byte_offset):
        """A view of some of this one's elements. No stride is negative."""
        cdef View view = new_view(self.engine, shape, self.dtype, self.range.begin + byte_offset)
        set_strides(view, strides)
        return share_storage(self, view)

    @cython.critical_section
    cdef Footprint* footprint(self) except NULL:
        cdef vector[Dimension] dimensions
        if not self.known_footprint.ranges.empty():
            return &self.known_footprint
        if self.is_contiguous:
            self.known_footprint.ranges.push_back(self.range)
            return &self.known_footprint
        for length, stride in zip(self.shape, self.known_strides):
            dimensions.push_back(Dimension(length, stride, NULL, 0, length - 1))
        find_footprint(&self.known_footprint, self.range.begin, self.itemsize, dimensions)
        return &self.known_footprint

    def overlaps(self, View other not None):
        """Whether the two are ordered against each other, were one of them written."""
        return self.storage == other.storage and intersect(self.footprint().ranges, other.footprint().ranges)

    cpdef int check_memory(self, bytes name, bint writes) except -1:
        if self.guard is not None:
            self.guard(name.decode())
        if writes and self.storage.read_only:
            raise ValueError(f"{name.decode()}: tensor {self.id} wraps read-only memory")
        if writes and not self.is_contiguous and elements_overlap(self):
            raise ValueError(
                f"{name.decode()}: the elements of tensor {self.id} overlap (shape {self.shape}, strides "
                f"{self.known_strides}), so it cannot be written; write to its clone()"
            )
        return 0

    cdef int check_not_held(self, const char* name, bint writes) except -1:
        if anyone_holds():
            for range in self.footprint().ranges:
                check_access(name, self.storage, range, writes)
        return 0

    # What never changes, and a flag by itself, may be read without the lock.

    @property
    def nbytes(self):
        return self.size * self.itemsize

    @property
    def strides(self):
        with cython.critical_section(self):
            if self.known_strides is None:
                self.known_strides = contiguous_strides(self.shape, self.itemsize)
            return self.known_strides

    @property
    def byte_offset(self):
        return self.range.begin

    @property
    def storage_id(self):
        return self.storage.id

    @property
    def storage_nbytes(self):
        return self.storage.nbytes

    @property
    def on_device(self):
        return self.storage.home == DEVICE

    @property
    def wrapped(self):
        return self.storage.wrapped

    @property
    def read_only(self):
        return self.storage.read_only

    @property
    def freed(self):
        lock()
        cdef bint freed = is_freed(self.storage)
        advance_and_unlock()
        return freed

    @property
    def leased(self):
        lock()
        cdef bint leased = self.storage.leases != 0
        advance_and_unlock()
        return leased

    @property
    def exports_writable(self):
        return self.storage.exports_writable

    @exports_writable.setter
    def exports_writable(self, bint value):
        self.storage.exports_writable = value

    @property
    def auto_download(self):
        return self.storage.auto_download

    @auto_download.setter
    def auto_download(self, bint value):
        cdef Call call
        enter(self, &call, "auto_download")
        if not value or check_side(&call, self.storage, HOST):
            self.storage.auto_download = value
        self.engine.finish(&call, None)

    @property
    def owner(self):
        """What keeps wrapped memory alive, or None."""
        if not self.storage.wrapped:
            return None
        lock()
        owner = None if is_freed(self.storage) else <object>self.storage.buffers[0].owner
        advance_and_unlock()
        return owner

    def has_memory(self, bint on_device):
        """Whether the storage holds, or has asked for, memory on that side."""
        lock()
        cdef Buffer* buffer = self.storage.buffers[<int>side_of(on_device)]
        cdef bint has = buffer != NULL and (buffer.present or buffer.request != NULL)
        advance_and_unlock()
        return has

    def check_usable(self, bytes name):
        cdef Call call
        enter(self, &call, name)
        advance_and_unlock()

    def status(self):
        cdef Call call
        cdef Footprint* footprint = self.footprint()
        poll(self, &call, "sync_status")
        cdef int status = status_of_all(self.storage, footprint.ranges)
        advance_and_unlock()
        return status

    def is_ready(self):
        cdef Call call
        cdef Footprint* footprint = self.footprint()
        cdef bint ready = True
        poll(self, &call, "ready")
        for range in footprint.ranges:
            ready = ready and is_settled(self.storage, range)
        advance_and_unlock()
        return ready

    def wait_event(self, value):
        cdef Call call
        cdef Footprint* footprint = self.footprint()
        self.check_not_held("await", False)
        start_call(&call, self.engine.scheduler, "await")
        lock()
        submit_waits(&call, self.storage, footprint.ranges)
        return self.engine.finish(&call, value)

    def until(self, int status, value):
        cdef Call call
        cdef Footprint* footprint = self.footprint()
        enter(self, &call, "until")
        call.node = watch(self.storage, footprint.ranges, <Status>status)
        return self.engine.finish(&call, value)

    def sync(self, bint to_device, bint keep_other, after, value):
        cdef Call call
        _gates = self.engine.begin(&call, "to_device" if to_device else "to_host", after)
        cdef Footprint* footprint = self.footprint()
        check_guard(self, call.name)
        if keep_other:
            self.check_not_held(call.name, False)
            lock()
            submit_syncs(&call, self.storage, footprint.ranges, side_of(to_device))
        else:
            check_access(call.name, self.storage, Range(0, self.storage.nbytes), True)
            lock()
            submit_sync(&call, self.storage, self.range, side_of(to_device), False)
        return self.engine.finish(&call, value)

    def mark_written(self, bint on_device, after, value):
        cdef Call call
        _gates = self.engine.begin(&call, "mark_written", after)
        cdef Footprint* footprint = self.footprint()
        check_guard(self, call.name)
        self.check_not_held(call.name, True)
        lock()
        submit_mark(&call, self.storage, footprint, side_of(on_device))
        return self.engine.finish(&call, value)

    def free(self, after):
        cdef Call call
        _gates = self.engine.begin(&call, "free", after)
        if self.engine.generation != generation():
            self.engine.check(call.name)
        check_access(call.name, self.storage, Range(0, self.storage.nbytes), True)
        lock()
        submit_free(&call, self.storage)
        return self.engine.finish(&call, None)

    def peek(self):
        """The bytes, if they are current in host memory now; or else why not, in words."""
        cdef Obstacle obstacle, on_device
        export = try_export(self, "repr", HOST, &obstacle)
        if export is None and self.engine.unified:
            export = try_export(self, "repr", DEVICE, &on_device)
        if export is not None:
            return export
        if obstacle == PENDING_WRITE or obstacle == FAILED_WRITE:
            return "a write is pending" if obstacle == PENDING_WRITE else "a write failed"
        return "the values are on the device" if obstacle == STALE else "it has no host memory yet"

    def export(self, bytes name, bint on_device):
        """The bytes of one side, which must be current now, for anybody to use on the default stream."""
        cdef Export export = self.unfenced_export(name, on_device)
        export.fence_stream(0, None)
        return export

    def take_over(self):
        """`unfenced_export` of a new tensor that nobody else has, which may therefore be written."""
        self.storage.exports_writable = not self.storage.read_only
        return self.unfenced_export(b"framework", self.storage.home == DEVICE)

    def unfenced_export(self, bytes name, bint on_device):
        """The same, for a caller who knows which work will use them."""
        cdef Obstacle obstacle
        export = try_export(self, name, side_of(on_device), &obstacle)
        if export is not None:
            return export
        if obstacle == FAILED_WRITE:
            event = self.wait_event(None)
            if event.done():
                event.result()
        where = "device" if on_device else "host"
        if obstacle == STALE and self.storage.wrapped:
            problem, remedy = f"wraps memory that is not on the {where}", "await t.numpy()"
        elif obstacle == STALE:
            problem, remedy = f"is stale on the {where}", f"await t.to_{where}()"
        elif obstacle == ABSENT:
            problem, remedy = f"has no {where} memory yet", f"await t.to_{where}()"
        else:
            problem = "has a write pending"
            remedy = "await t" if on_device == self.on_device else f"await t.to_{where}()"
        raise NotReadyError(f"{name.decode()}: tensor {self.id} {problem}. First `{remedy}`")


cdef inline int check_guard(View view, const char* name) except -1:
    return 0 if view.guard is None else view.check_memory(name, False)


cdef int enter(View view, Call* call, const char* name) except -1:
    """Take the lock for a look at the storage, or raise without it."""
    check_guard(view, name)
    start_call(call, view.engine.scheduler, name)
    lock()
    if not (check_open(call) and check_usable(call, view.storage)):
        advance_and_unlock()
        raise into_exception(call.refusal)
    return 0


cdef int poll(View view, Call* call, const char* name) except -1:
    """`enter`, for a caller who may ask again and again about work that waits for a release."""
    drain_releases()
    return enter(view, call, name)


cdef object try_export(View view, const char* name, Side side, Obstacle* obstacle):
    cdef Call call
    cdef Buffer* buffer = NULL
    cdef Footprint* footprint = view.footprint()
    poll(view, &call, name)
    obstacle[0] = obstacle_to(view.storage, footprint, side)
    if obstacle[0] == NONE:
        buffer = hold_exported(view.storage.buffers[<int>side])
    advance_and_unlock()
    if buffer == NULL:
        return None
    cdef size_t extent = view.range.end - view.range.begin
    return export_of(buffer, view.range.begin, extent, not view.storage.exports_writable)


cdef View new_view(Engine engine, tuple shape, dtype, size_t begin):
    cdef View view = View.__new__(View)
    cdef size_t extent
    view.engine = engine
    view.shape = shape
    view.dtype = dtype
    view.itemsize = dtype.itemsize
    view.is_contiguous = True
    view.size = 1
    for extent in shape:
        view.size *= extent
    view.range = Range(begin, begin + view.size * view.itemsize)
    view.id = last_id.fetch_add(1) + 1
    return view


cdef View share_storage(View parent, View view):
    view.root = parent if parent.root is None else parent.root
    view.storage = parent.storage
    view.guard = parent.guard
    return view


cdef tuple contiguous_strides(tuple shape, size_t itemsize):
    cdef list strides = []
    cdef size_t length
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, <size_t>1)
    return tuple(reversed(strides))


cdef int set_strides(View view, tuple strides) except -1:
    # As in NumPy, an empty view is contiguous, and the stride of an axis with one element does not count.
    cdef size_t length, stride, dense = view.itemsize
    view.known_strides = strides
    if view.size == 0:
        return 0
    view.range.end = view.range.begin + view.itemsize
    for axis in reversed(range(len(strides))):
        length = view.shape[axis]
        if length > 1:
            stride = strides[axis]
            view.is_contiguous &= stride == dense
            view.range.end += (length - 1) * stride
            dense *= length
    return 0


cdef bint elements_overlap(View view) except -1:
    """False if each axis steps clear of all that the narrower ones cover, as in every slice of an array."""
    if not view.storage.wrapped:
        return False
    covered = view.itemsize
    for stride, length in sorted(zip(view.known_strides, view.shape)):
        if length > 1 and stride < covered:
            return True
        covered += (length - 1) * stride
    return False


cpdef View allocate(Engine engine, tuple shape, dtype, bint on_device):
    return add_storage(new_view(engine, shape, dtype, 0), on_device)


cdef View add_storage(View view, bint on_device):
    cdef Engine engine = view.engine
    cdef Call call
    start_call(&call, engine.scheduler, "new tensor")
    lock()
    if check_open(&call):
        view.storage = new_storage(engine.scheduler.memory, view.range.end, side_of(on_device), view.id)
        engine.scheduler.storages.insert(view.storage)
    advance_and_unlock()
    if call.refusal != NULL:
        raise into_exception(call.refusal)
    return view


def wrap_address(
    Engine engine, tuple shape, dtype, bint on_device, size_t handle, size_t offset, bint read_only, owner,
    WaitEvent written, tuple strides=None,
):
    """A view of memory that `owner` keeps alive. Its values are there once `written` has ended."""
    cdef View view = new_view(engine, shape, dtype, 0)
    if strides is not None:
        set_strides(view, strides)
    add_storage(view, on_device)
    cdef Storage* storage = view.storage
    cdef int home = storage.home
    cdef Buffer* buffer = storage.buffers[home]
    Py_INCREF(owner)
    lock()
    storage.wrapped = True
    storage.read_only = read_only
    buffer.owner = <PyObject*>owner
    buffer.address = Address(<void*>handle, offset)
    buffer.present = True
    release_buffer(storage.buffers[1 - home])
    storage.buffers[1 - home] = retain_buffer(buffer)
    cdef Span* span = find(storage, view.range)
    if span != NULL:
        span.written = True
        span.current = bit(storage.home)
        span.writer = retain(written.node) if written is not None else NULL
    advance_and_unlock()
    return view


def wrap_array(Engine engine, array):
    """A view of a NumPy array that has no negative stride."""
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    strides = None if PyBuffer_IsContiguous(&buffer, b"C") else array.strides
    PyBuffer_Release(&buffer)
    return wrap_address(
        engine, array.shape, array.dtype, False, <size_t>buffer.buf, 0, buffer.readonly, array, None, strides
    )
