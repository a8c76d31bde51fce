from aiotensor._native.memory.accounts cimport Memory


# Starts the thread that waits for fences, if buffers need it and there is none.
cdef void start_fencer(Memory* memory) noexcept nogil
