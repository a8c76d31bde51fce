"""Replaces a file in one step: writes go to a temporary file beside it, which is flushed and then renamed.

No system call is made on a loop's thread. A write that fails only notes its error; the commit removes
the file and reports it. So the caller sees the OSError itself, and has nothing to clean up.

Thousands of saves may be under way at once, more than the process has descriptors. So only a few files stay
open between their writes, and the others are opened again each time.
"""

import os

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.errno cimport EACCES, EINTR, EINVAL, errno
from libc.stdio cimport rename
from libcpp.atomic cimport atomic
from libcpp.string cimport string
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_EXCL, O_RDONLY, O_WRONLY, open
from posix.stat cimport fchmod, stat, struct_stat
from posix.unistd cimport close, fsync, pwrite, unlink

from aiotensor._native.bindings.host_kernels cimport HostKernelOwner
from aiotensor._native.core.failure cimport Failure, into_exception, system_failure
from aiotensor._native.core.threads cimport generation
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel


cdef extern from "<mutex>" nogil:
    cppclass Mutex "std::mutex":
        void lock()
        void unlock()


cdef enum:
    MOST_KEPT_OPEN = 32

cdef atomic[int] open_files  # in the whole process


cdef cppclass TempFileState:
    string target  # the absolute path that it will replace
    string mode_from  # the file whose permissions it takes, if that exists
    string folder
    string path
    string header
    Mutex opening  # guards the next four
    bint exists  # under its temporary name
    int descriptor  # -1 while it is closed
    int users  # of the descriptor
    int mode  # that of `mode_from`, or -1
    atomic[int] error  # an errno


cdef cppclass WriteKernel(HostKernel):
    TempFileState* file


cdef int write_fully(int descriptor, const char* data, size_t nbytes, size_t offset) noexcept nogil:
    cdef Py_ssize_t written
    while nbytes:
        written = pwrite(descriptor, data, nbytes, offset)
        if written >= 0:
            data += written
            offset += written
            nbytes -= written
        elif errno != EINTR:
            return errno
    return 0


cdef int open_file(TempFileState* file) noexcept nogil:
    cdef struct_stat old
    cdef bint is_new = not file.exists
    if is_new and stat(file.mode_from.c_str(), &old) == 0:
        file.mode = old.st_mode & 0o777
    # The old file's mode is set last, since it may not let us open the file again.
    cdef int flags = O_WRONLY | O_CLOEXEC | (O_CREAT | O_EXCL if is_new else 0)
    file.descriptor = open(file.path.c_str(), flags, 0o666 if file.mode < 0 else 0o600)
    if file.descriptor < 0:
        return errno
    file.exists = True
    open_files.fetch_add(1)
    return write_fully(file.descriptor, file.header.data(), file.header.size(), 0) if is_new else 0


cdef bint note(TempFileState* file, int error) noexcept nogil:
    """Keep the first error, and say whether all is still well."""
    cdef int none = 0
    file.error.compare_exchange_strong(none, error)
    return file.error.load() == 0


cdef void close_file(TempFileState* file) noexcept nogil:
    if file.descriptor >= 0:
        note(file, errno if close(file.descriptor) != 0 else 0)
        file.descriptor = -1
        open_files.fetch_sub(1)


cdef bint enter(TempFileState* file) noexcept nogil:
    """Keep the file open until `leave`, which must follow. False if it cannot be written."""
    # Made at first use, so a save whose tensors have failed, and which never runs, leaves no file.
    file.opening.lock()
    file.users += 1
    if file.descriptor < 0 and file.error.load() == 0:
        note(file, open_file(file))
    file.opening.unlock()
    return file.error.load() == 0


cdef void leave(TempFileState* file) noexcept nogil:
    file.opening.lock()
    file.users -= 1
    if file.users == 0 and open_files.load() > MOST_KEPT_OPEN:
        close_file(file)
    file.opening.unlock()


cdef Failure* run_write(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef TempFileState* file = (<WriteKernel*>kernel).file
    if enter(file):
        note(file, write_fully(file.descriptor, source, count, file.header.size() + position))
    leave(file)
    return NULL


# The rest comes after the last write, on one thread.

cdef void flush_file(TempFileState* file) noexcept nogil:
    if enter(file):
        if file.mode >= 0:
            fchmod(file.descriptor, file.mode)  # a file system without modes may refuse
        note(file, errno if fsync(file.descriptor) != 0 else 0)
    leave(file)
    close_file(file)


cdef void discard_file(TempFileState* file) noexcept nogil:
    close_file(file)
    if file.exists:
        unlink(file.path.c_str())
        file.exists = False


cdef int flush_folder(TempFileState* file) noexcept nogil:
    cdef int descriptor = open(file.folder.c_str(), O_RDONLY | O_CLOEXEC)
    if descriptor < 0:
        return 0 if errno == EACCES else errno  # a folder may be writable and not readable
    cdef int error = errno if fsync(descriptor) != 0 and errno != EINVAL else 0  # EINVAL: it has no such call
    close(descriptor)
    return error


cdef void commit_file(TempFileState* file) noexcept nogil:
    if file.error.load() == 0 and note(file, errno if rename(file.path.c_str(), file.target.c_str()) else 0):
        file.exists = False
        note(file, flush_folder(file))
    discard_file(file)


cdef class TempFile(HostKernelOwner):
    """Writes its source's bytes to a new file, at their position after `header`.

    After the writes, a thread that may block calls `flush`, then `commit` or `discard`.
    """

    cdef TempFileState file
    cdef WriteKernel state
    cdef int generation

    def __cinit__(
        self, bytes target not None, bytes name not None, bytes header not None, bytes mode_from not None
    ):
        self.file.descriptor = self.file.mode = -1
        self.generation = generation()
        folder = os.path.dirname(target)
        self.file.target = target
        self.file.mode_from = mode_from
        self.file.folder = <bytes>folder
        self.file.path = <bytes>os.path.join(folder, name)
        self.file.header = header
        self.state.file = &self.file
        self.kernel = &self.state
        self.kernel.kind = CUSTOM
        self.kernel.weight = 1
        self.kernel.writes_files = True
        self.kernel.source_size = 1
        self.kernel.run = run_write

    def __dealloc__(self):
        # The commit never ran, because the device failed part of the way through.
        if self.generation == generation():
            discard_file(&self.file)

    cdef int check(self) except -1:
        if self.file.error.load():
            raise into_exception(system_failure(self.file.error.load(), self.file.target))
        return 0

    def write(self, size_t position, data):
        """Write a buffer from this thread, as the kernel would. `flush` reports an error."""
        cdef Py_buffer view
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        with nogil:
            run_write(self.kernel, NULL, <const char*>view.buf, position, view.len, False)
        PyBuffer_Release(&view)

    def flush(self):
        with nogil:
            flush_file(&self.file)
        self.check()

    def commit(self):
        with nogil:
            commit_file(&self.file)
        self.check()

    def discard(self):
        with nogil:
            discard_file(&self.file)
