"""Copies and fills host memory."""

from libc.string cimport memcpy


cdef extern from "kernels/copy.h" namespace "kernels" nogil:
    enum: LINE
    size_t gap_to(const void* address, size_t alignment)
    void copy(char* target, const char* source, size_t nbytes, bint streaming)
    void fill_lines(char* target, const char* pattern, size_t count, bint streaming)
    void finish_streaming()


cdef void copy_bytes(char* target, const char* source, size_t nbytes, bint streaming) noexcept nogil:
    copy(target, source, nbytes, streaming)
    if streaming:
        finish_streaming()


cdef void fill_bytes(
    char* target, size_t nbytes, const char* pattern, size_t width, bint streaming
) noexcept nogil:
    # Two lines of the pattern hold one line of it at every phase.
    cdef char repeated[2 * LINE]
    cdef char unit[16]
    cdef size_t i
    if nbytes == 0:
        return
    for i in range(sizeof(unit)):
        unit[i] = pattern[i & (width - 1)]
    for i in range(sizeof(repeated) // sizeof(unit)):
        memcpy(repeated + i * sizeof(unit), unit, sizeof(unit))

    cdef size_t head = min(gap_to(target, LINE), nbytes)
    cdef size_t lines = (nbytes - head) // LINE
    cdef size_t done = head + lines * LINE
    memcpy(target, repeated, head)
    fill_lines(target + head, repeated + head, lines, streaming)
    memcpy(target + done, repeated + head, nbytes - done)
    if streaming:
        finish_streaming()
