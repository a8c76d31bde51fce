"""A shared mapping, the atomic words in it, and blocks of it that give themselves back when dropped.

Another process may write any byte at any time. So each word is read once, and no offset is used unchecked.
ipc/shared_memory.py has the layout.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from libcpp.atomic cimport atomic
from posix.mman cimport (
    MADV_REMOVE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)
from posix.types cimport pid_t
from posix.unistd cimport _SC_PAGESIZE, getpid, sysconf

from aiotensor._native.core.deferred_release cimport drain_releases, note_stall
from aiotensor._native.core.threads cimport lock, now, unlock


# Python has these only if it was built against a recent C library, which conda's is not.
cdef extern from "<sys/mman.h>" nogil:
    enum: MFD_CLOEXEC, MFD_ALLOW_SEALING, MREMAP_FIXED, MREMAP_MAYMOVE
    void* mremap(void* address, size_t old_size, size_t new_size, int flags, ...)

cdef extern from "<sys/syscall.h>" nogil:
    enum: SYS_memfd_create
    long syscall(long number, ...)

cdef extern from "<fcntl.h>" nogil:
    enum: F_ADD_SEALS, F_GET_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK
    int fcntl(int descriptor, int command, ...)


def new_memfd():
    """The descriptor of an empty file that has no name."""
    cdef int descriptor = syscall(SYS_memfd_create, <const char*>"aiotensor", MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


def forbid_shrinking(int descriptor):
    if fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL):
        PyErr_SetFromErrno(OSError)


def may_shrink(int descriptor):
    cdef int seals = fcntl(descriptor, F_GET_SEALS)
    return seals < 0 or not seals & F_SEAL_SHRINK


cdef class Mapping:
    """The first `nbytes` of a file, as a writable buffer. Unlike `mmap.mmap`, it keeps no descriptor."""

    cdef char* data
    cdef readonly size_t nbytes

    def __cinit__(self, int descriptor, size_t nbytes):
        cdef void* data = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
        if data == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.data = <char*>data
        self.nbytes = nbytes

    def __dealloc__(self):
        if self.data != NULL:
            munmap(self.data, self.nbytes)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, False, flags)

    cdef int check(self, size_t offset, size_t nbytes) except -1:
        if offset % sizeof(uint64_t) or offset > self.nbytes or nbytes > self.nbytes - offset:
            raise ValueError(f"{nbytes} bytes at offset {offset} are no part of {self.nbytes} shared bytes")
        return 0

    cdef atomic[uint64_t]* word(self, size_t offset) except NULL:
        self.check(offset, sizeof(uint64_t))
        return <atomic[uint64_t]*>(self.data + offset)

    def load(self, size_t offset):
        return self.word(offset).load()

    def exchange(self, size_t offset, uint64_t value):
        """Store a word, and return the one that was there."""
        return self.word(offset).exchange(value)

    cpdef push(self, size_t stack, size_t node):
        """Put `node` on the stack whose top is the word at `stack`. A node's first word is the next node."""
        cdef atomic[uint64_t]* top = self.word(stack)
        cdef atomic[uint64_t]* link = self.word(node)
        cdef uint64_t below = top.load()
        link.store(below)
        while not top.compare_exchange_strong(below, node):
            link.store(below)

    def discard(self, size_t offset, size_t nbytes):
        """Give these whole pages back to the system. If it refuses, they only stay resident."""
        self.check(offset, nbytes)
        with nogil:
            madvise(self.data + offset, nbytes, MADV_REMOVE)


@cython.no_gc
cdef class Block:
    """Part of a mapping, as a writable buffer. Dropping it pushes `node` on `stack` and calls `on_drop`."""

    cdef Mapping mapping
    cdef size_t offset, nbytes, stack, node
    cdef object on_drop
    cdef pid_t process

    def __cinit__(
        self, Mapping mapping not None, size_t offset, size_t nbytes, size_t stack, size_t node, on_drop
    ):
        mapping.check(offset, nbytes)
        mapping.word(stack)
        mapping.word(node)
        self.mapping = mapping
        self.offset, self.nbytes, self.stack, self.node = offset, nbytes, stack, node
        self.on_drop = on_drop
        self.process = getpid()

    def __dealloc__(self):
        if self.process == getpid():  # a forked child must not give back what its parent still reads
            self.mapping.push(self.stack, self.node)
            if self.on_drop is not None:
                self.on_drop()

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.mapping.data + self.offset, self.nbytes, False, flags)


cdef class PageCopy:
    """A private copy of the pages that hold `nbytes` from the address `begin`, for a forked child."""

    cdef object shared  # keeps those pages mapped
    cdef void* pages
    cdef void* copy
    cdef size_t nbytes

    def __cinit__(self, shared, size_t begin, size_t nbytes):
        cdef size_t page = sysconf(_SC_PAGESIZE)
        self.shared = shared
        self.pages = <void*>(begin - begin % page)
        self.nbytes = (begin % page + nbytes + page - 1) // page * page
        cdef void* copy = mmap(NULL, self.nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if copy == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.copy = memcpy(copy, self.pages, self.nbytes)

    def __dealloc__(self):
        if self.copy != NULL:
            munmap(self.copy, self.nbytes)

    def put_in_place(self):
        cdef int flags = MREMAP_MAYMOVE | MREMAP_FIXED
        if mremap(self.copy, self.nbytes, self.nbytes, flags, self.pages) == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.copy = NULL


def release_dropped(double stalled_for=0):
    """Let go of wrapped memory that native code has finished with, as the next call of a runtime would.

    If somebody has waited `stalled_for` seconds for it, garbage is collected as for a stalled pool.
    """
    if stalled_for > 0:
        lock()
        note_stall(now() - stalled_for, -1)
        unlock()
    drain_releases()
