from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libcpp.atomic cimport atomic


cdef extern from "io/file_range.h" namespace "io" nogil:
    const int FILE_CHANGED
    const int NOT_A_FILE

    cppclass FileRange:
        const char* path
        uint64_t offset
        uint64_t size
        uint32_t fingerprint

    cppclass Contents:
        uint8_t* data
        size_t size
        void clear()
        bint resize(size_t nbytes)

    int read_range(const FileRange&, size_t most_bytes, Contents*)
    long times_blocked()
    Contents* thread_contents()


cdef packed struct Member:
    uint64_t offset
    uint64_t size
    uint32_t fingerprint
    uint32_t file


cdef class FileRanges:
    cdef bytes paths
    cdef const int64_t[::1] starts
    cdef const Member[::1] members
    cdef readonly bint has_members

    cdef FileRange at(self, int64_t row) except *


ctypedef void (*Visit)(void* context, size_t index) noexcept nogil


cdef class SharedReads:
    cdef size_t count
    cdef Visit visit
    cdef void* context
    cdef atomic[size_t] taken
