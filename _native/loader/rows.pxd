from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.core.threads cimport Routine
from aiotensor._native.io.mapped_file cimport MappedFile, Mapping
from aiotensor._native.kernels.convert cimport ElementType
from aiotensor._native.kernels.strided cimport Layout
from aiotensor._native.loader.order cimport OrderState

cdef enum:
    GROUP = 256  # rows found at a time
    TILE = 4096  # bytes of a strided row packed at a time


cdef struct Shard:
    # Consecutive rows. An item is one step along a row's first axis: a token, or a frame of features.
    const char* data
    Py_ssize_t stride  # in bytes, from one row to the next; with offsets, from one item to the next
    const void* offsets  # NULL, or row r is the items from offsets[r] to offsets[r + 1]
    bint wide_offsets
    size_t row_items  # without offsets
    size_t item_bytes
    ElementType type
    Layout* layout  # NULL if each row is contiguous and in this machine's byte order
    Mapping* file


cdef cppclass Shards:
    vector[Shard] shards
    vector[uint64_t] ends  # the row after each shard's last
    bint has_files
    bint has_layouts


cdef struct Found:
    # Where the rows of some consecutive steps of an order lie.
    size_t count
    uint64_t numbers[GROUP]  # in the whole table
    const Shard* shards[GROUP]
    const char* data[GROUP]
    size_t firsts[GROUP]  # within the shard: the row's number or, with offsets, that of its first item
    size_t items[GROUP]


cdef class RowTable:
    cdef Shards table
    cdef list kept
    cdef set files
    cdef bint has_begun
    cdef object last_dtype
    cdef readonly set dtypes
    cdef readonly list guards

    cdef Shard* add_shard(self, array, MappedFile file, size_t rows, int first_axis) except NULL
    cdef void guard_reads(self) noexcept


# Reads only the offsets, which are in memory, so it never waits for a disk. `count` is at most GROUP.
cdef void find_rows(
    const Shards* table, const OrderState* order, size_t step, size_t count, Found* found
) noexcept nogil

# Fills `found` with each group of the rows at `count` steps, and calls `read(argument)`, which may be cut
# short and so must own nothing. It reads `most_items` of a row at most. Fails if a file has changed.
cdef Failure* read_rows(
    const Shards* table, const OrderState* order, size_t step, size_t count, size_t most_items, Found* found,
    Routine read, void* argument,
) noexcept nogil
