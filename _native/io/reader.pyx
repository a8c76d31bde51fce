"""Positional reads of a file that must not change meanwhile.

They use `pread`. Copying from a mapping is no quicker into fresh memory, and is slower where the page cache
holds the file in small pages.
"""

import os
import stat

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport EINTR, errno
from libc.stdint cimport uintptr_t
from libcpp.atomic cimport atomic
from libcpp.string cimport string, to_string
from posix.mman cimport MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, pread

from aiotensor._native.bindings.host_kernels cimport HostKernelOwner
from aiotensor._native.core.failure cimport (
    BAD_FORMAT,
    CLOSED,
    Failure,
    into_exception,
    new_failure,
    system_failure,
)
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.kernels.checked_cast cimport Cast, Misfit, plan_cast, run_cast
from aiotensor._native.kernels.convert cimport ElementType, element_size, element_type
from aiotensor._native.kernels.copy cimport copy_bytes
from aiotensor._native.kernels.strided cimport Layout, pack

from aiotensor.errors import FormatError

cdef extern from *:
    """
    #include <sys/stat.h>
    static long long modified_ns(const struct stat* status) {
    #ifdef __APPLE__
        return status->st_mtimespec.tv_sec * 1000000000LL + status->st_mtimespec.tv_nsec;
    #else
        return status->st_mtim.tv_sec * 1000000000LL + status->st_mtim.tv_nsec;
    #endif
    }
    #include <sys/uio.h>
    static bool is_cached(int descriptor, size_t offset) {
    #ifdef RWF_NOWAIT
        char byte;
        struct iovec part = {&byte, 1};
        return preadv2(descriptor, &part, 1, offset, RWF_NOWAIT) == 1;
    #else
        return false;
    #endif
    }
    """
    long long modified_ns(const struct_stat* status) noexcept nogil
    bint is_cached(int descriptor, size_t offset) noexcept nogil

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    PAGE = 4096
    SLOW_LEAD = 32
    STRIDE = 2 << 20
    DETOUR = 64 << 10  # stays in the cache


cdef cppclass Opened:
    int descriptor
    string path
    long long size
    long long modified
    atomic[bint] closed
    atomic[int] users  # the SourceFile until it is closed, and each read under way


cdef cppclass Reading(HostKernel):
    Opened* file
    size_t offset  # of the first element
    Layout layout  # its elements lie at rising offsets; `data` is unused
    ElementType target_type
    bint plain  # the bytes are wanted as they are


# None of these needs the lock.

cdef bint enter(Opened* file) noexcept nogil:
    """Keep the descriptor open until `leave`. False if it has been closed."""
    cdef int users = 0 if file.closed.load() else file.users.load()
    while users and not file.users.compare_exchange_strong(users, users + 1):
        pass
    return users != 0


cdef void leave(Opened* file) noexcept nogil:
    if file.users.fetch_sub(1) == 1:
        close(file.descriptor)


cdef Failure* was_closed(Opened* file) noexcept nogil:
    cdef Failure* failure = new_failure(CLOSED, string(file.path).append(": its load was given up"))
    failure.seen = True  # whoever closed the file knows why
    return failure


cdef Failure* changed(Opened* file, const string& how) noexcept nogil:
    return new_failure(BAD_FORMAT, string(file.path).append(" changed while it was read: ").append(how))


cdef Failure* check_unchanged(Opened* file) noexcept nogil:
    # A write stamps the file before it changes a byte, so a look after a read covers that read.
    # Not ctime: that also moves when the file is replaced by a rename, which leaves our bytes as they were.
    cdef struct_stat status
    cdef string how
    if fstat(file.descriptor, &status) != 0:
        return system_failure(errno, file.path)
    if status.st_size != file.size:
        how.append("it had ").append(to_string(file.size)).append(" bytes, and now has ")
        return changed(file, how.append(to_string(<long long>status.st_size)))
    if modified_ns(&status) != file.modified:
        return changed(file, b"it was written to")
    return NULL


cdef Failure* read_fully(Opened* file, char* target, size_t nbytes, size_t offset) noexcept nogil:
    cdef Py_ssize_t got
    while nbytes:
        got = pread(file.descriptor, target, min(nbytes, <size_t>STRIDE), offset)
        if got == STRIDE:
            sched_yield()  # a chunk is long, and a loop that has woken may be waiting for this core
        if got > 0:
            target += got
            offset += got
            nbytes -= got
        elif got == 0:
            return changed(file, string("it was truncated before byte ").append(to_string(offset)))
        elif errno != EINTR:
            return system_failure(errno, file.path)
    return NULL


cdef inline char* aligned_with(char* room, size_t offset) noexcept nogil:
    """The first address in `room` that lies as far into its page as `offset` does."""
    return room + (offset - <uintptr_t>room) % PAGE


cdef Failure* read_quickly(
    Opened* file, char* target, size_t nbytes, size_t offset, bint streaming
) noexcept nogil:
    # The kernel copies with `rep movsb`, which on AMD processors is several times slower when the target lies
    # just ahead of the source within a page. A detour through the cache costs far less than that.
    if not 0 < (<uintptr_t>target - offset) % PAGE < SLOW_LEAD:
        return read_fully(file, target, nbytes, offset)
    cdef char room[DETOUR + PAGE]
    cdef char* detour = aligned_with(&room[0], offset)
    cdef Failure* failure
    cdef size_t piece, done = 0
    while done < nbytes:
        piece = min(nbytes - done, <size_t>DETOUR)
        failure = read_fully(file, detour, piece, offset + done)
        if failure != NULL:
            return failure
        copy_bytes(target + done, detour, piece, streaming)
        done += piece
    return NULL


cdef size_t offset_of(Reading* reading, size_t element) noexcept nogil:
    cdef size_t axis, offset = reading.offset
    for axis in reversed(range(reading.layout.shape.size())):
        offset += element % reading.layout.shape[axis] * reading.layout.strides[axis]
        element //= reading.layout.shape[axis]
    return offset


cdef size_t count_within(Reading* reading, size_t first, size_t most, size_t nbytes) noexcept nogil:
    """How many elements from `first` on, up to `most`, lie within `nbytes` of the file."""
    cdef size_t size = element_size(reading.layout.type)
    cdef size_t last_offset = offset_of(reading, first) + nbytes - size
    cdef size_t middle, fitting = 1
    most = min(most, nbytes // size)
    while fitting < most:
        middle = (fitting + most + 1) // 2
        if offset_of(reading, first + middle - 1) <= last_offset:
            fitting = middle
        else:
            most = middle - 1
    return fitting


cdef bint skips_gaps(Reading* reading, size_t first) noexcept nogil:
    """Whether to read a slice row by row: a call must skip a page to pay, and must not go to the disk."""
    cdef Layout* layout = &reading.layout
    cdef size_t axes = layout.shape.size()
    if axes < 2 or layout.strides.back() != <Py_ssize_t>element_size(layout.type):
        return False
    if layout.strides[axes - 2] - layout.shape.back() * layout.strides.back() < PAGE:
        return False
    return is_cached(reading.file.descriptor, offset_of(reading, first))


cdef Failure* read_and_pack(Reading* reading, char* target, size_t first, size_t count) noexcept nogil:
    """Slices and conversions: read the bytes that enclose some elements, and pick those out."""
    cdef char room[DETOUR + PAGE]
    cdef char* detour
    cdef Layout layout = reading.layout  # this thread's own, since `data` moves
    cdef Failure* failure
    cdef size_t taken, offset, end, since_yield = 0
    cdef size_t size = element_size(layout.type), row = layout.shape.back()
    cdef bint by_rows = skips_gaps(reading, first)
    cdef bint as_they_are = by_rows and layout.type == reading.target_type and not layout.swapped
    while count:
        offset = offset_of(reading, first)
        if by_rows:
            taken = min(count, row - first % row, DETOUR // size)
        else:
            taken = count_within(reading, first, count, DETOUR)
        end = offset_of(reading, first + taken - 1) + size
        detour = target if as_they_are else aligned_with(&room[0], offset)
        failure = read_fully(reading.file, detour, end - offset, offset)
        if failure != NULL:
            return failure
        if not as_they_are:
            layout.data = detour - (offset - reading.offset)
            pack(target, reading.target_type, &layout, first, taken)
        target += taken * reading.target_size
        first += taken
        count -= taken
        since_yield += end - offset
        if since_yield >= STRIDE:  # as in read_fully
            sched_yield()
            since_yield = 0
    return NULL


cdef Failure* run_reading(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef Reading* reading = <Reading*>kernel
    if not enter(reading.file):
        return was_closed(reading.file)
    cdef Failure* failure
    cdef size_t offset = reading.offset + position * reading.target_size
    if reading.plain:
        failure = read_quickly(reading.file, target, count * reading.target_size, offset, streaming)
    else:
        failure = read_and_pack(reading, target, position, count)
    if failure == NULL:
        failure = check_unchanged(reading.file)
    leave(reading.file)
    return failure


cdef class SourceFile:
    """A regular file, open until it is closed or dropped. Opening and reading block this thread.

    A read raises FormatError if the file has changed since it was opened. Messages call the file `name`.
    """

    cdef Opened file
    cdef readonly tuple fingerprint

    def __cinit__(self, str path not None, str name not None):
        self.file.path = <bytes>os.fsencode(name)
        self.file.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a pipe would wait for a writer
        self.file.users.store(1)
        status = os.fstat(self.file.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{name} is not a regular file")
        os.set_blocking(self.file.descriptor, True)
        self.file.size = status.st_size
        self.file.modified = status.st_mtime_ns
        self.fingerprint = (status.st_ino, status.st_size, status.st_mtime_ns)

    def __dealloc__(self):
        if self.file.users.load():  # no read is under way, since each keeps this object
            close(self.file.descriptor)

    @property
    def size(self):
        return self.file.size

    def read(self, offset, count):
        """`count` bytes from `offset` on, or as many as the file has there."""
        cdef size_t first = min(offset, self.size)
        cdef size_t nbytes = min(count, self.size - first)
        data = PyBytes_FromStringAndSize(NULL, nbytes)
        cdef char* target = PyBytes_AS_STRING(data)
        cdef Failure* failure
        if not enter(&self.file):
            raise into_exception(was_closed(&self.file))
        with nogil:
            failure = read_fully(&self.file, target, nbytes, first)
            if failure == NULL:
                failure = check_unchanged(&self.file)
            leave(&self.file)
        if failure != NULL:
            raise into_exception(failure)
        return data

    def close(self):
        """Give back the descriptor once the reads under way have ended. Later ones fail."""
        if not self.file.closed.exchange(True):
            leave(&self.file)


cdef class PrivateMapping:
    """A whole file as a buffer. It needs no descriptor. A write copies its page, and stays here."""

    cdef void* start
    cdef size_t nbytes

    def __cinit__(self, SourceFile source not None):
        if not enter(&source.file):
            raise into_exception(was_closed(&source.file))
        cdef int flags = MAP_PRIVATE | MAP_NORESERVE
        self.start = mmap(NULL, source.file.size, PROT_READ | PROT_WRITE, flags, source.file.descriptor, 0)
        cdef int number = errno
        leave(&source.file)
        if self.start == MAP_FAILED:
            raise into_exception(system_failure(number, source.file.path))
        self.nbytes = source.file.size

    def __dealloc__(self):
        if self.nbytes:
            munmap(self.start, self.nbytes)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.nbytes, False, flags)


cdef class ReadKernel(HostKernelOwner):
    """Produces, as `target_dtype`, the elements of an array that starts at `offset` of the file.

    The array is not empty, and its strides put the elements at rising offsets, as a slice of C order does.
    """

    cdef Reading state
    cdef SourceFile source

    def __cinit__(self, SourceFile source not None, size_t offset, shape, strides, dtype, target_dtype):
        cdef Layout* layout = &self.state.layout
        cdef Py_ssize_t length, stride, size = dtype.itemsize
        layout.type = element_type(dtype)
        layout.swapped = not dtype.isnative
        layout.shape.push_back(1)
        layout.strides.push_back(size)
        for length, stride in zip(shape, strides):
            if length == 1:
                continue
            if layout.shape.back() == 1 or layout.strides.back() == length * stride:  # the two axes merge
                length *= layout.shape.back()
                layout.shape.pop_back()
                layout.strides.pop_back()
            layout.shape.push_back(length)
            layout.strides.push_back(stride)
        self.source = source
        self.state.file = &source.file
        self.state.offset = offset
        self.state.target_type = element_type(target_dtype)
        self.state.plain = dtype == target_dtype and layout.shape.size() == 1 and layout.strides[0] == size
        self.state.kind = CUSTOM
        self.state.target_size = element_size(self.state.target_type)
        self.state.weight = size
        self.state.reads_files = True
        self.state.run = run_reading
        self.kernel = &self.state


def first_misfit(values, target_dtype):
    """As text, the first of a contiguous array's values that does not fit in the dtype. Empty if all do."""
    cdef Cast cast = plan_cast(values.dtype, target_dtype)
    cdef const char* source = <const char*><uintptr_t>values.ctypes.data
    cdef size_t step, count = values.size
    cdef char discarded[DETOUR]
    cdef Misfit misfit
    misfit.shown[0] = 0
    with nogil:
        while count and not misfit.shown[0]:
            step = min(count, DETOUR // element_size(cast.target))
            run_cast(&cast, discarded, source, step, &misfit)
            source += step * element_size(cast.source)
            count -= step
    return (<bytes><const char*>misfit.shown).decode()
