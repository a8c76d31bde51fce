"""Copies PyTorch's small tensors on the host, for which a capsule or a `clone` costs more than the bytes."""

import numpy as np

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uint32_t, uintptr_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from aiotensor._native.bindings.dlpack cimport DLTensor

cdef enum:
    SMALL = 64 << 10  # bytes that take less time to copy than it takes to learn who else has them
    CPU = 1  # DLPack's codes
    FLOAT = 2
    COMPLEX = 5

SMALL_BYTES = SMALL

cdef object empty = np.empty
cdef type generic = np.generic


cdef struct Exchange:
    # The table of C functions that a producer's type offers since DLPack 1.3.
    uint32_t major
    uint32_t minor
    void* older
    void* allocate
    void* export_managed
    void* import_managed
    int (*describe)(PyObject* producer, DLTensor* tensor) except -1


cdef Exchange* exchange_of(type kind) except? NULL:
    """NULL for any type but PyTorch's plain tensor: a subclass may mean more than its bytes."""
    if kind.__name__ != "Tensor" or kind.__module__ != "torch":
        return NULL
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef Exchange* exchange = <Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return exchange if exchange.major == 1 and exchange.describe != NULL else NULL


cdef Py_ssize_t describe(Exchange* exchange, producer, DLTensor* tensor) except -2:
    """The bytes of a small tensor whose values lie in C order on the host; -1 for any other."""
    try:
        exchange.describe(<PyObject*>producer, tensor)
    except (BufferError, RuntimeError):  # it is sparse or nested, or has no memory
        return -1
    if tensor.device_type != CPU or tensor.data == NULL or tensor.lanes != 1:
        return -1
    cdef int64_t size = 1, itemsize = tensor.bits // 8
    for axis in reversed(range(tensor.ndim)):
        if tensor.strides != NULL and tensor.shape[axis] != 1 and tensor.strides[axis] != size:
            return -1
        size *= tensor.shape[axis]
    # A lazy conjugate, and its imaginary part, have a sign that is not in their bytes.
    if size * itemsize > SMALL or tensor.code == COMPLEX or tensor.code == FLOAT and producer.is_neg():
        return -1
    # PyTorch describes a tensor even if its storage has shrunk, or has no memory and so starts at address 0.
    cdef int64_t first = producer.storage_offset(), stored = producer.untyped_storage().nbytes()
    if <size_t>tensor.data + tensor.byte_offset == <size_t>(first * itemsize):
        return -1
    return size * itemsize if (first + size) * itemsize <= stored else -1


def copy_if_small(producer, dtype_of):
    """A NumPy copy of a small contiguous PyTorch tensor on the host; None for any other.

    `dtype_of` gives the dtype for a DLPack element, or None.
    """
    cdef DLTensor tensor
    cdef Exchange* exchange = exchange_of(type(producer))
    cdef Py_ssize_t nbytes = -1 if exchange == NULL else describe(exchange, producer, &tensor)
    if nbytes < 0 or (dtype := dtype_of((tensor.code, tensor.bits))) is None:
        return None
    copy = empty([tensor.shape[axis] for axis in range(tensor.ndim)], dtype)
    cdef Py_buffer view
    PyObject_GetBuffer(copy, &view, PyBUF_WRITABLE)
    memcpy(view.buf, <char*>tensor.data + tensor.byte_offset, nbytes)
    PyBuffer_Release(&view)
    return copy


cdef bint is_constant(value) except -1:
    cdef type kind = type(value)
    if kind is int or kind is float or kind is str or kind is bytes or kind is bool or value is None:
        return True
    return isinstance(value, generic) and value.base is None


cdef class TensorColumn:
    """One field of a stack: an array with a row for each sample."""

    cdef object rows
    cdef char* start
    cdef type kind
    cdef Exchange* exchange
    cdef tuple element
    cdef vector[int64_t] shape

    cdef bint open(self, first, Py_ssize_t capacity, new_column) except -1:
        cdef DLTensor tensor
        self.kind, self.exchange = type(first), exchange_of(type(first))
        if self.exchange == NULL or describe(self.exchange, first, &tensor) <= 0:
            return False
        self.element = (tensor.code, tensor.bits)
        self.shape.assign(tensor.shape, tensor.shape + tensor.ndim)
        if (made := new_column(first, self.element, capacity)) is None:
            return False
        self.rows, self.start = made[0], <char*><uintptr_t>made[1]
        return True

    cdef bint write(self, Py_ssize_t row, value) except -1:
        cdef DLTensor tensor
        if type(value) is not self.kind or value.requires_grad:
            return False
        cdef Py_ssize_t nbytes = describe(self.exchange, value, &tensor)
        if nbytes < 0 or tensor.code != <int>self.element[0] or tensor.bits != <int>self.element[1]:
            return False
        if <size_t>tensor.ndim != self.shape.size():
            return False
        for axis in range(tensor.ndim):
            if tensor.shape[axis] != self.shape[axis]:
                return False
        memcpy(self.start + row * nbytes, <char*>tensor.data + tensor.byte_offset, nbytes)
        return True


cdef class SampleStack:
    """A batch's samples, whose tensors are copied into one array for each field as they arrive.

    A dataset's tensor must be copied anyway, since it may be refilled, and this way that copy also stacks
    it. It takes small tensors, and flat dicts and tuples of those and of constants. It reads as a sequence
    of samples. `new_column(tensor, element, rows)` gives an empty contiguous array and its address, or None.
    """

    def __cinit__(self, Py_ssize_t capacity, new_column):
        self.capacity, self.new_column = capacity, new_column

    cdef bint add(self, sample) except -1:
        cdef TensorColumn tensors
        cdef type kind = type(sample)
        cdef list keys = list(<dict>sample) if kind is dict else None
        cdef tuple values = tuple(sample.values()) if kind is dict else sample if kind is tuple else (sample,)
        if not self.count:
            self.kind, self.keys, self.columns = kind, keys, []
            for value in values:
                if is_constant(value):
                    self.columns.append([])
                    continue
                tensors = TensorColumn()
                if not tensors.open(value, self.capacity, self.new_column):
                    return False
                self.columns.append(tensors)
            if TensorColumn not in set(map(type, self.columns)):
                return False
        if kind is not self.kind or keys != self.keys or len(values) != len(self.columns):
            return False
        if self.count == self.capacity:
            return False
        for column, value in zip(self.columns, values):
            if type(column) is TensorColumn:
                if not (<TensorColumn>column).write(self.count, value):
                    return False
            elif is_constant(value):
                (<list>column).append(value)
            else:
                return False
        self.count += 1
        return True

    cdef shaped(self, list values):
        if self.kind is dict:
            return dict(zip(self.keys, values))
        return tuple(values) if self.kind is tuple else values[0]

    def whole(self):
        """Like a sample, with an array in the place of each tensor, and a list in that of each constant."""
        return self.shaped([c if type(c) is list else (<TensorColumn>c).rows for c in self.columns])

    def __len__(self):
        return self.count

    def __getitem__(self, Py_ssize_t row):
        if not 0 <= row < self.count:
            raise IndexError(row)
        return self.shaped(
            [c[row] if type(c) is list else (<TensorColumn>c).rows[row, ...] for c in self.columns]
        )
