"""The files, or the members of tar files, behind a column; and reading a batch of them without the GIL."""

import errno
import os

import numpy as np

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport SIZE_MAX
from libcpp.vector cimport vector

from aiotensor._native.core.threads cimport now

from aiotensor.errors import FormatError

MEMBER = np.dtype([("offset", "u8"), ("size", "u8"), ("fingerprint", "u4"), ("file", "u4")])


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    PATIENCE = 4  # waits for the disk, after which more threads are worth starting

cdef double TURN_SECONDS = 700e-6


cdef class FileRanges:
    """Path `i` is at `starts[i]` of `paths`, and ends with a zero. A row is a path, or one of `members`."""

    def __cinit__(self, bytes paths not None, const int64_t[::1] starts not None, members=None):
        self.paths = paths
        self.starts = starts
        self.has_members = members is not None
        if self.has_members:
            self.members = members

    cdef FileRange at(self, int64_t row) except *:
        cdef FileRange place
        cdef Member member = Member(0, 0, 0, 0)
        if not 0 <= row < (self.members.shape[0] if self.has_members else self.starts.shape[0] - 1):
            raise IndexError(f"row {row} is out of range")
        if self.has_members:
            member = self.members[row]
            row = member.file
        place.path = <const char*>self.paths + self.starts[row]
        place.offset, place.size, place.fingerprint = member.offset, member.size, member.fingerprint
        return place


cdef class SharedReads:
    """Calls `visit` once for each index below `count`, on whichever threads call `run`."""

    def run(self, bint until_slow=False):
        """Returns whether all have been taken. With `until_slow`, it stops once it has waited for a disk."""
        cdef size_t index
        cdef double turn_began = now()
        cdef long blocked
        with nogil:
            blocked = times_blocked()
            while True:
                index = self.taken.fetch_add(1)
                if index >= self.count:
                    break
                self.visit(self.context, index)
                if now() - turn_began > TURN_SECONDS:
                    if until_slow and times_blocked() - blocked >= PATIENCE:
                        break
                    sched_yield()  # with a worker on every core, an event loop may be waiting for this one
                    turn_began = now()
        return self.taken.load() >= self.count


cdef cppclass Read:
    FileRange place
    Contents contents
    int result


cdef void read_one(void* reads, size_t index) noexcept nogil:
    cdef Read* read = <Read*>reads + index
    read.result = read_range(read.place, SIZE_MAX, &read.contents)


cdef class ByteReads(SharedReads):
    """Reads some rows into memory."""

    cdef FileRanges ranges
    cdef vector[Read] reads

    def __cinit__(self, FileRanges ranges not None, const int64_t[::1] rows not None):
        self.ranges = ranges
        self.reads.resize(rows.shape[0])
        for index in range(rows.shape[0]):
            self.reads[index].place = ranges.at(rows[index])
        self.count = self.reads.size()
        self.visit = read_one
        self.context = self.reads.data()

    def take(self, size_t index):
        """The bytes of one row, once every `run` has returned; or raises what went wrong with it."""
        cdef Read* read = &self.reads.at(index)
        if read.result == 0:
            try:
                return PyBytes_FromStringAndSize(<const char*>read.contents.data, read.contents.size)
            finally:
                read.contents.clear()
        path = os.fsdecode(<bytes>read.place.path)
        if read.result == NOT_A_FILE:
            raise FormatError(f"{path} is a pipe, a socket or a device; only regular files can be read")
        if read.result == FILE_CHANGED and read.place.offset:
            raise FormatError(f"{path} has changed since it was indexed; make a new TarShards")
        if read.result == FILE_CHANGED:
            raise FormatError(f"{path} shrank while it was being read")
        if read.result == errno.ENOMEM:
            raise MemoryError(f"there is no memory to read {path}")
        raise OSError(read.result, os.strerror(read.result), path)
