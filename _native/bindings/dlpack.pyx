"""DLPack capsules, out and in, in both the versioned and the legacy form."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from aiotensor._native.bindings.export cimport Export, drop_exported, fence_now, hold_exported
from aiotensor._native.core.threads cimport lock, unlock
from aiotensor._native.memory.buffers cimport Buffer


cdef extern from "Python.h":
    object PyCapsule_New(void* pointer, const char* name, void (*destructor)(PyObject*) noexcept)
    bint PyCapsule_IsValid(PyObject* capsule, const char* name) noexcept
    void* PyCapsule_GetPointer(PyObject* capsule, const char* name) noexcept
    void* PyCapsule_GetContext(PyObject* capsule) noexcept
    int PyCapsule_SetContext(object capsule, void* context) except -1
    int PyCapsule_SetName(object capsule, const char* name) except -1

cdef enum:
    READ_ONLY = 1
    IS_COPIED = 2
    CPU = 1
    OPENCL = 4


cdef struct Legacy:
    DLTensor tensor
    void* context
    void (*deleter)(Legacy*) noexcept nogil


cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor


cdef cppclass CapsuleContext:
    # It holds no Python object, so its deleter may run on any thread, even after the interpreter has gone.
    Legacy legacy
    Versioned versioned
    vector[int64_t] extents  # the shape, then the strides
    Buffer* buffer
    size_t serial
    size_t stream


# A consumer that fails may call the deleter and yet leave the capsule marked as unused, as PyTorch does for a
# device that it lacks. So a capsule carries its context's serial number, and looks it up here first.
cdef unordered_set[size_t]* live_contexts = new unordered_set[size_t]()
cdef size_t last_serial = 0


cdef void delete_context(CapsuleContext* context) noexcept nogil:
    lock()
    live_contexts.erase(context.serial)
    unlock()
    if context.stream:
        fence_now(context.buffer, context.stream)
    drop_exported(context.buffer)
    del context


cdef void delete_legacy(Legacy* managed) noexcept nogil:
    delete_context(<CapsuleContext*>managed.context)


cdef void delete_versioned(Versioned* managed) noexcept nogil:
    delete_context(<CapsuleContext*>managed.context)


cdef void delete_unconsumed(PyObject* capsule) noexcept:
    cdef size_t serial = <size_t>PyCapsule_GetContext(capsule)
    lock()
    cdef bint is_live = live_contexts.count(serial)
    unlock()
    if not is_live:
        return
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_legacy(<Legacy*>PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))


def to_capsule(
    Export export not None, tuple shape, tuple strides, tuple element, tuple device, bint versioned,
    bint copied, size_t stream=0,
):
    """`strides` are in bytes, or None for a contiguous array.

    The block will wait for what `stream`, unless it is 0, has queued when the consumer lets go.
    """
    global last_serial
    cdef DLTensor tensor
    cdef vector[int64_t] extents = vector[int64_t](2 * len(shape) + 1)
    cdef int64_t stride = 1
    cdef int axis
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = element
    tensor.lanes = 1
    tensor.ndim = len(shape)
    for axis in reversed(range(tensor.ndim)):
        extents[axis] = shape[axis]
        extents[tensor.ndim + axis] = stride if strides is None else strides[axis] * 8 // tensor.bits
        stride *= max(extents[axis], 1)
    tensor.data = export.buffer.address.handle
    tensor.byte_offset = export.offset
    if export.nbytes == 0:
        tensor.data, tensor.byte_offset = NULL, 0
    elif tensor.device_type != OPENCL:  # some consumers ignore the offset
        tensor.data, tensor.byte_offset = <char*>tensor.data + tensor.byte_offset, 0

    cdef CapsuleContext* context = new CapsuleContext()
    context.extents.swap(extents)
    context.stream = stream
    tensor.shape = context.extents.data()
    tensor.strides = tensor.shape + tensor.ndim
    lock()
    context.buffer = hold_exported(export.buffer)
    last_serial += 1
    context.serial = last_serial
    live_contexts.insert(context.serial)
    unlock()
    cdef uint64_t flags = (READ_ONLY if export.read_only else 0) | (IS_COPIED if copied else 0)
    if versioned:
        context.versioned = Versioned(1, 1, context, delete_versioned, flags, tensor)
        capsule = PyCapsule_New(&context.versioned, "dltensor_versioned", delete_unconsumed)
    else:
        context.legacy = Legacy(tensor, context, delete_legacy)
        capsule = PyCapsule_New(&context.legacy, "dltensor", delete_unconsumed)
    PyCapsule_SetContext(capsule, <void*>context.serial)
    return capsule


cdef class ImportedTensor:
    """Another library's tensor, taken from its capsule. As a buffer it is its bytes, lowest to highest."""

    cdef Legacy* legacy
    cdef Versioned* versioned
    cdef readonly tuple shape, strides, element, device  # strides in bytes
    cdef readonly size_t handle, offset
    cdef readonly size_t below, span  # bytes before the first element; bytes in all
    cdef public bint read_only
    cdef public object guard  # as a View's

    def __cinit__(self, capsule):
        cdef DLTensor* tensor
        if PyCapsule_IsValid(<PyObject*>capsule, "dltensor_versioned"):
            self.versioned = <Versioned*>PyCapsule_GetPointer(<PyObject*>capsule, "dltensor_versioned")
            PyCapsule_SetName(capsule, "used_dltensor_versioned")
            if self.versioned.major != 1:
                raise BufferError(f"the producer gave DLPack {self.versioned.major}.x, and only 1.x is known")
            tensor = &self.versioned.tensor
            self.read_only = self.versioned.flags & READ_ONLY
        elif PyCapsule_IsValid(<PyObject*>capsule, "dltensor"):
            self.legacy = <Legacy*>PyCapsule_GetPointer(<PyObject*>capsule, "dltensor")
            PyCapsule_SetName(capsule, "used_dltensor")
            tensor = &self.legacy.tensor
        else:
            raise TypeError(f"__dlpack__ gave {capsule!r}, which is not an unused DLPack capsule")
        if tensor.lanes != 1:
            raise TypeError(f"vector elements ({tensor.lanes} lanes) are not supported")
        self.element = (tensor.code, tensor.bits)
        self.device = (tensor.device_type, tensor.device_id)
        self.handle = <size_t>tensor.data
        self.offset = tensor.byte_offset
        self.read_extents(tensor)

    cdef int read_extents(self, DLTensor* tensor) except -1:
        cdef int axis
        cdef object itemsize = tensor.bits // 8  # Python's integers, which a wild shape cannot overflow
        if tensor.ndim < 0 or tensor.ndim and tensor.shape == NULL:
            raise BufferError(f"the producer gave {tensor.ndim} dimensions and no shape for them")
        self.shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
        strides, compact, below, above = [0] * tensor.ndim, itemsize, 0, itemsize
        for axis in reversed(range(tensor.ndim)):
            if tensor.shape[axis] < 0:
                raise BufferError(f"the producer gave shape {self.shape}, which has a negative dimension")
            strides[axis] = compact if tensor.strides == NULL else tensor.strides[axis] * itemsize
            compact *= self.shape[axis]
            reach = (self.shape[axis] - 1) * strides[axis]
            if reach < 0:
                below -= reach
            else:
                above += reach
        self.strides = tuple(strides)
        if compact and tensor.data == NULL:
            raise BufferError(f"the producer gave shape {self.shape} and no data")
        if compact:
            self.below, self.span = below, below + above
        return 0

    @property
    def is_legacy(self):
        return self.legacy != NULL

    def __dealloc__(self):
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)
        if self.legacy != NULL and self.legacy.deleter != NULL:
            self.legacy.deleter(self.legacy)

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef char* start = <char*>(self.handle + self.offset - self.below) if self.span else <char*>""
        PyBuffer_FillInfo(view, self, start, self.span, self.read_only, flags)
