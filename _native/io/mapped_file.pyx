"""Files that workers gather rows from. A mapping needs no descriptor and no system call for each row."""

import os

from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy
from libcpp.algorithm cimport sort
from posix.mman cimport MADV_RANDOM, MADV_WILLNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap
from posix.stat cimport fstat, stat
from posix.unistd cimport readlink

from aiotensor._native.core.failure cimport BAD_FORMAT, into_exception, new_failure
from aiotensor._native.core.threads cimport lock, start_thread, unlock
from aiotensor._native.devices.cpu cimport unmap_gradually


cdef extern from "io/bus_guard.h" namespace "bus_guard" nogil:
    struct Loan:
        char* start
        size_t nbytes
        size_t page_size
        int lost_pages

    Loan* loan
    const char* last_fault
    void install()
    bint run(Routine routine, void* argument)

cdef extern from * nogil:
    """
    #ifdef __APPLE__
    #define st_mtim st_mtimespec
    #endif
    """

cdef enum:
    QUICK_TO_UNMAP = 16 << 20
    LONGEST_PATH = 4096

cdef size_t page_size = os.sysconf("SC_PAGE_SIZE")


cdef struct Excerpt:
    char* target
    const char* source
    size_t nbytes


cdef void copy_excerpt(void* argument) noexcept nogil:
    cdef Excerpt* excerpt = <Excerpt*>argument
    memcpy(excerpt.target, excerpt.source, excerpt.nbytes)


cdef class MappedFile:
    """As a buffer it serves to describe arrays in the file. Only `lend` may read through it."""

    def __cinit__(self, bytes path not None):
        self.mapping = new Mapping()
        self.mapping.path = path

    @staticmethod
    def of_descriptor(int descriptor, bytes path not None):
        """Map the whole of a file that is not empty. `path` is absolute. The descriptor is not kept."""
        cdef MappedFile file = MappedFile(path)
        cdef Mapping* mapping = file.mapping
        cdef void* start = MAP_FAILED
        if fstat(descriptor, &mapping.stamp) == 0:
            start = mmap(NULL, mapping.stamp.st_size, PROT_READ, MAP_SHARED, descriptor, 0)
        cdef int number = errno
        if start == MAP_FAILED:
            raise OSError(number, os.strerror(number), os.fsdecode(path))
        mapping.start = <char*>start
        mapping.nbytes = mapping.stamp.st_size
        mapping.modified.store(modified_ns(&mapping.stamp))
        return file

    @staticmethod
    def of_memmap(bytes path not None, size_t least_size):
        """Stands for the file of an np.memmap, which needs `least_size` bytes of it. It maps nothing."""
        cdef MappedFile file = MappedFile(path)
        file.mapping.borrowed = True
        stat(path, &file.mapping.stamp)  # without a name, only a failed read can tell of a change
        file.mapping.stamp.st_size = least_size
        return file

    def __dealloc__(self):
        cdef Failure* failure = NULL
        cdef bint handed_over = False
        if self.mapping.nbytes > QUICK_TO_UNMAP:
            lock()
            failure = start_thread("at-unmap", unmap_in_thread, self.mapping, NULL)
            unlock()
            handed_over = failure == NULL
            del failure
        if not handed_over:
            unmap(self.mapping)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.mapping.start, self.mapping.nbytes, True, flags)

    def read(self, size_t offset, size_t nbytes):
        cdef bytearray data = bytearray(nbytes)
        cdef Excerpt excerpt = Excerpt(data, self.mapping.start + offset, nbytes)
        cdef bint whole
        install()
        with nogil:
            whole = run(copy_excerpt, &excerpt)
        if not whole:
            raise into_exception(unreadable(self.mapping))
        return data

    def lend(self, parse):
        """Call `parse`, which may read through the mapping on this thread, and return its result.

        Raises FormatError if the file has changed by the end, and the mapping must then be dropped.
        """
        global loan
        cdef Loan ours = Loan(self.mapping.start, self.mapping.nbytes, page_size, 0)
        cdef Loan* outer = loan
        install()
        loan = &ours
        try:
            return parse()
        finally:
            loan = outer
            if ours.lost_pages:
                raise into_exception(unreadable(self.mapping)) from None
            self.check()

    def check(self):
        cdef Failure* failure = check_unchanged(self.mapping)
        if failure != NULL:
            raise into_exception(failure)

    def note_header(self, size_t nbytes):
        """Say that the first `nbytes` describe the rest, so that `reopen` may accept a change."""
        self.header = bytes(self.read(0, nbytes))

    def reopen(self):
        """Accept the file as it is now, if it is still under its name, with the same size and header."""
        cdef struct_stat found
        if self.header is None or not is_at(self.mapping, self.mapping.path.c_str(), &found):
            return
        if found.st_size != self.mapping.stamp.st_size or modified_ns(&found) == self.mapping.modified.load():
            return
        if self.read(0, len(self.header)) == self.header:
            self.mapping.modified.store(modified_ns(&found))

    def expect_random_reads(self):
        """Read no pages around those asked for: in a file larger than memory they would be wasted."""
        self.mapping.cold = True
        madvise(self.mapping.start, self.mapping.nbytes, MADV_RANDOM)


cdef void install_guard() noexcept:
    install()


cdef void unmap(Mapping* mapping) noexcept nogil:
    unmap_gradually(mapping.start, mapping.nbytes)
    del mapping


cdef void unmap_in_thread(void* mapping) noexcept nogil:
    unlock()
    unmap(<Mapping*>mapping)
    lock()


cdef const char* read_guarded(Routine routine, void* argument) noexcept nogil:
    if run(routine, argument):
        return NULL
    return last_fault


cdef Failure* complain(Mapping* mapping, const char* problem) noexcept nogil:
    return new_failure(BAD_FORMAT, string(mapping.path).append(problem))


cdef inline long long modified_ns(const struct_stat* status) noexcept nogil:
    return status.st_mtim.tv_sec * 1000000000LL + status.st_mtim.tv_nsec


cdef bint is_at(Mapping* mapping, const char* path, struct_stat* found) noexcept nogil:
    if stat(path, found) != 0:
        return False
    return found.st_ino == mapping.stamp.st_ino and found.st_dev == mapping.stamp.st_dev


cdef bint find_moved(Mapping* mapping, struct_stat* found) noexcept nogil:
    """Ask Linux for the file's present name, which follows renames and costs no descriptor."""
    cdef char link[64]
    cdef char path[LONGEST_PATH]
    cdef size_t start = <uintptr_t>mapping.start, pages = (mapping.nbytes + page_size - 1) // page_size
    snprintf(link, sizeof(link), "/proc/self/map_files/%zx-%zx", start, start + pages * page_size)
    cdef Py_ssize_t length = readlink(link, path, sizeof(path) - 1)
    if length < 0:
        return False
    path[length] = 0
    return is_at(mapping, path, found)


cdef Failure* compare(Mapping* mapping, const struct_stat* found) noexcept nogil:
    if found.st_size < mapping.stamp.st_size:
        return complain(mapping, ": the file was truncated after it was opened")
    if mapping.borrowed:
        return NULL
    if found.st_size != mapping.stamp.st_size or modified_ns(found) != mapping.modified.load():
        return complain(mapping, ": the file was changed after it was opened")
    return NULL


cdef Failure* check_unchanged(Mapping* mapping) noexcept nogil:
    # A file that has no name any more, being deleted or replaced, stays whole in the mapping.
    cdef struct_stat found
    if is_at(mapping, mapping.path.c_str(), &found) or not mapping.borrowed and find_moved(mapping, &found):
        return compare(mapping, &found)
    return NULL


cdef Failure* check_all_unchanged(vector[Mapping*]& files) noexcept nogil:
    cdef Failure* failure = NULL
    cdef size_t i
    sort(files.begin(), files.end())
    for i in range(files.size()):
        if failure == NULL and (i == 0 or files[i] != files[i - 1]):
            failure = check_unchanged(files[i])
    return failure


cdef Failure* unreadable(Mapping* mapping) noexcept nogil:
    cdef struct_stat found
    cdef Failure* known = compare(mapping, &found) if is_at(mapping, mapping.path.c_str(), &found) else NULL
    if known != NULL:
        return known
    return complain(mapping, ": part of the file could not be read; it was truncated, or its disk failed")


cdef void ask_for_pages(const char* start, size_t nbytes) noexcept nogil:
    cdef size_t lead = <uintptr_t>start % page_size
    madvise(<char*>start - lead, nbytes + lead, MADV_WILLNEED)
