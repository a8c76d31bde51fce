# `streaming` says that the whole operation is too large to stay in the cache, so stores may bypass it.
# Either way the bytes are visible to other threads once the caller has released a lock.

# The ranges do not overlap.
cdef void copy_bytes(char* target, const char* source, size_t nbytes, bint streaming) noexcept nogil

# `width` is 1, 2, 4, 8 or 16 and divides `nbytes`. The target may have any alignment.
cdef void fill_bytes(
    char* target, size_t nbytes, const char* pattern, size_t width, bint streaming
) noexcept nogil
