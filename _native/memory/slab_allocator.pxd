from libcpp.set cimport set as ordered_set
from libcpp.unordered_set cimport unordered_set
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport Region
from aiotensor._native.memory.page_set cimport PageSet

cdef cppclass Block
cdef cppclass Slab
ctypedef Block* BlockPointer
ctypedef Slab* SlabPointer
ctypedef pair[size_t, BlockPointer] SizedBlock

cdef enum:
    IDLE = 4  # in place of a size class, for a slab with no block in use


cdef cppclass Slab:
    Region region
    Block* first
    int size_class
    size_t reserved  # its share of the pool's
    bint was_used  # since the last sweep
    # Only in a pageable pool.
    PageSet resident  # may have been touched since they were last purged
    PageSet recent  # freed since the last sweep


cdef cppclass Block:
    Slab* slab
    size_t offset
    size_t nbytes
    Block* before
    Block* after
    void* holder  # NULL while it is free, and the pool itself while it is being purged


cdef cppclass Pool:
    size_t alignment
    bint pageable  # not pinned, so the system can take back any free page
    size_t reserved  # what it holds of the system's memory: resident pages, or else whole slabs
    size_t outgoing  # no longer counted there, but not back with the system yet
    size_t tolerated  # the most that those two may come to before a purge
    unordered_set[SlabPointer] slabs
    vector[Slab*] surplus  # for the pool thread to hand back
    size_t class_bytes[IDLE + 1]
    ordered_set[SizedBlock] free_blocks[IDLE + 1]


cdef struct Extent:
    Slab* slab
    size_t offset
    size_t nbytes


cdef cppclass Purge:
    # Free pages for the system to take back. Their blocks are out of the pool until `finish_purge`.
    vector[Extent] extents
    vector[Block*] blocks
    size_t resident


cdef bint is_small(size_t nbytes) noexcept nogil
# NULL if no slab has room.
cdef Block* take_block(Pool* pool, size_t nbytes, void* holder) noexcept nogil
cdef void give_block(Pool* pool, Block* block) noexcept nogil

cdef size_t slab_size(Pool* pool, size_t nbytes, size_t limit) noexcept nogil
cdef void add_slab(Pool* pool, Region region) noexcept nogil
# Moves idle slabs to `surplus` until no more than `reserved` bytes are left. 0 moves them all.
cdef void shed_slabs(Pool* pool, size_t reserved) noexcept nogil
# Moves those that have not been used since the last sweep.
cdef void shed_cold_slabs(Pool* pool) noexcept nogil

# Chooses about `wanted` resident bytes, or as many as there are; with `only_cold`, no recent ones.
cdef void begin_purge(Pool* pool, size_t wanted, bint only_cold, Purge* purge) noexcept nogil
cdef void finish_purge(Pool* pool, Purge* purge) noexcept nogil
# Ends a sweep: no slab or page is recent any more. Returns whether any was.
cdef bint age_slabs(Pool* pool) noexcept nogil
