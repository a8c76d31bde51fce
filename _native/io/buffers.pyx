"""Reads from buffers at positions that came out of a file, and so may be anything."""

import numpy as np

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure, into_exception
from aiotensor._native.io.mapped_file cimport (
    MappedFile,
    Mapping,
    check_all_unchanged,
    install_guard,
    read_guarded,
    unreadable,
)


class OutOfBounds(Exception):
    """An offset, a length or an index leads outside its buffer."""


cdef struct Region:
    const char* data
    int64_t nbytes
    Mapping* file


cdef struct Copy:
    char* target
    const char* source
    size_t nbytes
    Mapping* file


cdef void copy_one(void* argument) noexcept nogil:
    cdef Copy* copy = <Copy*>argument
    memcpy(copy.target, copy.source, copy.nbytes)


cdef int run_copies(vector[Copy]& copies) except -1:
    cdef vector[Mapping*] files
    cdef Failure* failure = NULL
    cdef size_t i
    for i in range(copies.size()):
        if copies[i].file != NULL and (files.empty() or files.back() != copies[i].file):
            files.push_back(copies[i].file)
    if not files.empty():
        install_guard()
    with nogil:
        for i in range(copies.size()):
            if copies[i].file == NULL:
                copy_one(&copies[i])
            elif read_guarded(copy_one, &copies[i]) != NULL:
                failure = unreadable(copies[i].file)
                break
        if failure == NULL:
            failure = check_all_unchanged(files)
    if failure != NULL:
        raise into_exception(failure)
    return 0


cdef class Buffers:
    """Numbered arrays of bytes, each in memory or in its mapped file of `files`.

    A read raises OutOfBounds if it leads outside them, and FormatError if a file has changed.
    """

    cdef vector[Region] regions
    cdef object kept

    def __cinit__(self, list arrays not None, list files not None):
        cdef const unsigned char[::1] raw
        cdef MappedFile file
        self.kept = (arrays, files)
        for raw, file in zip(arrays, files, strict=True):
            self.regions.push_back(Region(<const char*>&raw[0], raw.shape[0], NULL))
            if file is not None:
                self.regions.back().file = file.mapping

    cdef Copy plan(self, int64_t number, int64_t start, int64_t count, int64_t width) except *:
        """The copy of `count` items of `width` bytes, from item `start` on. It has no target yet."""
        if not 0 <= number < <int64_t>self.regions.size():
            raise OutOfBounds
        cdef Region region = self.regions[number]
        cdef int64_t items = region.nbytes // width
        if not (0 <= start <= items and 0 <= count <= items - start):
            raise OutOfBounds
        return Copy(NULL, region.data + start * width, count * width, region.file)

    def items(self, const int64_t[::1] numbers not None, const int64_t[::1] indices not None, dtype):
        """An array that has, for each pair, item `index` of buffer `number`."""
        cdef Py_ssize_t i, count = min(numbers.shape[0], indices.shape[0])
        cdef int64_t width = dtype.itemsize
        cdef bytearray data = bytearray(count * width)
        cdef char* target = data
        cdef vector[Copy] copies
        for i in range(count if width else 0):
            copies.push_back(self.plan(numbers[i], indices[i], 1, width))
            copies.back().target = target + i * width
        run_copies(copies)
        return np.ndarray(count, dtype, data)

    def run(self, int64_t number, int64_t start, int64_t count, dtype):
        """A new array of `count` consecutive items of one buffer."""
        cdef vector[Copy] copies
        copies.push_back(self.plan(number, start, count, dtype.itemsize))
        cdef bytearray data = bytearray(copies[0].nbytes)
        copies[0].target = data
        run_copies(copies)
        return np.ndarray(count, dtype, data)

    def pieces(
        self, const int64_t[::1] numbers not None, const int64_t[::1] starts not None,
        const int64_t[::1] sizes not None,
    ):
        """A `bytes` for each number, start and size."""
        cdef list pieces = []
        cdef vector[Copy] copies
        cdef Copy copy
        cdef Py_ssize_t i
        for i in range(min(numbers.shape[0], starts.shape[0], sizes.shape[0])):
            copy = self.plan(numbers[i], starts[i], sizes[i], 1)
            piece = PyBytes_FromStringAndSize(NULL, copy.nbytes)
            copy.target = PyBytes_AS_STRING(piece)
            pieces.append(piece)
            copies.push_back(copy)
        run_copies(copies)
        return pieces
