"""Copies those parts of a sample that its dataset could still change, such as a buffer that it refills.

A part that nothing else refers to needs no copy, and its reference count tells. The counts are read here,
since in Python they depend on the interpreter's version.
"""

import numpy as np

from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport Py_REFCNT, _Py_REFCNT

from aiotensor._native.loader.small_tensors cimport SampleStack, is_constant

cdef type ndarray = np.ndarray

cdef enum:
    MOST_DEPTH = 32


cdef inline bint has_others(value) noexcept:
    """Whether more refer to it than its container and the caller's one variable."""
    return Py_REFCNT(value) > 2


cdef owning_array(array, bint* is_shared):
    """The array at the end of the chain of bases, or None if the memory is not NumPy's."""
    base = array.base
    while isinstance(base, ndarray):
        is_shared[0] |= has_others(base)
        array = base
        base = array.base
    return array if base is None else None


cdef class Detacher:
    """`detach_other` takes this and the arguments of `detach`, for all but arrays and built-in containers.

    With a `stack`, it serves one batch, whose samples go there for as long as they fit.
    """

    cdef object detach_other
    cdef dict copies  # by identity, so that a sample's two fields with one value still have one
    cdef SampleStack stack

    def __cinit__(self, detach_other, SampleStack stack=None):
        self.detach_other, self.stack = detach_other, stack
        self.copies = {}

    def detach_last(self, list samples not None):
        """Detach the sample that was just appended, which the caller must hold in no variable."""
        cdef Py_ssize_t last = len(samples) - 1
        if self.stack is not None:
            if self.stack.count == last and self.stack.add(samples[last]):
                samples[last] = None
                return
            self.unstack(samples)
        cdef PyObject* sample = PyList_GET_ITEM(samples, last)
        cdef bint is_shared = _Py_REFCNT(sample) > 1
        samples[last] = self.detach(samples[last], is_shared, False, 0)
        if self.copies:
            self.copies.clear()

    cdef unstack(self, list samples):
        samples[: self.stack.count] = self.stack
        self.stack = None

    def finish(self, list samples not None):
        """The batch's samples: the stack, if it has them all, or else the list."""
        if self.stack is not None:
            if 0 < self.stack.count == len(samples) == self.stack.capacity:
                return self.stack
            self.unstack(samples)
        return samples

    @property
    def is_stacking(self):
        return self.stack is not None

    cpdef detach(self, value, bint is_shared, bint in_list, int depth):
        if is_constant(value) or depth > MOST_DEPTH:
            return value
        if type(value) is list or type(value) is tuple:
            return self.detach_items(value, is_shared, in_list or type(value) is list, depth)
        if type(value) is dict:
            detached = {}
            for key, item in (<dict>value).items():
                detached[key] = self.detach(item, is_shared or has_others(item), in_list, depth + 1)
            return detached
        if is_shared and (known := self.copies.get(id(value))) is not None:
            return known[1]
        cdef bint shares_memory = is_shared
        if type(value) is ndarray and (owner := owning_array(value, &shares_memory)) is not None:
            detached = value.copy(order="K") if shares_memory and owner.flags.writeable else value
        else:
            detached = self.detach_other(self, value, is_shared, in_list, depth)
        if is_shared:
            self.copies[id(value)] = (value, detached)
        return detached

    cdef detach_items(self, items, bint is_shared, bint in_list, int depth):
        cdef list detached = []
        for item in items:
            if is_constant(item):
                detached.append(item)
            else:
                detached.append(self.detach(item, is_shared or has_others(item), in_list, depth + 1))
        return detached if type(items) is list else tuple(detached)
