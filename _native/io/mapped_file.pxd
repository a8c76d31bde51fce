from libcpp.atomic cimport atomic
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.stat cimport struct_stat

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.core.threads cimport Routine


cdef cppclass Mapping:
    char* start
    size_t nbytes
    string path
    struct_stat stamp  # as it was when it was opened
    atomic[long long] modified  # in nanoseconds, as last accepted
    bint borrowed  # an np.memmap's, whose owner may write to the file, but not shorten it
    bint cold  # too large to stay in the page cache, and read in no order


cdef class MappedFile:
    cdef Mapping* mapping
    cdef bytes header


# Call it before each round of guarded reads, since another library may have replaced the SIGBUS handler.
cdef void install_guard() noexcept

# None of these needs the lock. `read_guarded` gives NULL, or the address of a page that is gone.
cdef const char* read_guarded(Routine routine, void* argument) noexcept nogil
# Call it after the reads, so that a change during them is caught. `files` may have repeats.
cdef Failure* check_all_unchanged(vector[Mapping*]& files) noexcept nogil
cdef Failure* unreadable(Mapping* mapping) noexcept nogil
cdef void ask_for_pages(const char* start, size_t nbytes) noexcept nogil
