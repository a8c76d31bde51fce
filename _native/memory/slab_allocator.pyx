"""Cuts blocks from slabs, best fit first, and merges free neighbours. It never calls a driver.

One block in use keeps its whole slab from the driver. So a slab serves one size class at a time, and each
class has a largest slab: a small survivor cannot pin a large one. An idle slab may go to any class.

A pageable pool also knows which pages may be resident, so that free ones can go back whatever shares their
slab.
"""

from cython.operator cimport dereference, predecrement
from posix.unistd cimport _SC_PAGESIZE, sysconf

from aiotensor._native.devices.cpu cimport HUGE_PAGE
from aiotensor._native.memory.page_set cimport add_pages, has_any, remove_pages

cdef enum:
    MIB = 1 << 20
    LARGEST_SHARED = 32 << 20  # a slab is made larger than its request only up to this, to hold several

cdef size_t PAGE = sysconf(_SC_PAGESIZE)
cdef size_t PAGES_IN_HUGE = HUGE_PAGE // PAGE
cdef size_t LARGEST_SLABS[IDLE]
LARGEST_SLABS[:] = [8 * MIB, 64 * MIB, 1024 * MIB, <size_t>-1]


cdef inline int class_of(size_t nbytes) noexcept nogil:
    return <int>(nbytes >= MIB) + <int>(nbytes >= 16 * MIB) + <int>(nbytes >= 256 * MIB)


cdef bint is_small(size_t nbytes) noexcept nogil:
    return class_of(nbytes) == 0


cdef inline size_t round_up(size_t nbytes, size_t step) noexcept nogil:
    return (nbytes + step - 1) // step * step


cdef inline size_t pages_in(size_t nbytes) noexcept nogil:
    return (nbytes + PAGE - 1) // PAGE


cdef inline void list_free(Pool* pool, Block* block) noexcept nogil:
    pool.free_blocks[block.slab.size_class].insert(SizedBlock(block.nbytes, block))


cdef inline void unlist(Pool* pool, Block* block) noexcept nogil:
    pool.free_blocks[block.slab.size_class].erase(SizedBlock(block.nbytes, block))


cdef inline void reassign(Pool* pool, Slab* slab, int size_class) noexcept nogil:
    pool.class_bytes[slab.size_class] -= slab.region.nbytes
    pool.class_bytes[size_class] += slab.region.nbytes
    slab.size_class = size_class


# Blocks

cdef Block* take_block(Pool* pool, size_t nbytes, void* holder) noexcept nogil:
    cdef int size_class = class_of(nbytes)
    cdef ordered_set[SizedBlock]* blocks = &pool.free_blocks[size_class]
    nbytes = round_up(nbytes, pool.alignment)
    best = blocks.lower_bound(SizedBlock(nbytes, NULL))
    if best == blocks.end():
        blocks = &pool.free_blocks[<int>IDLE]
        best = blocks.lower_bound(SizedBlock(nbytes, NULL))
        if best == blocks.end() or dereference(best).first > LARGEST_SLABS[size_class]:
            return NULL
    cdef Block* block = dereference(best).second
    blocks.erase(best)
    reassign(pool, block.slab, size_class)
    block.holder = holder
    if block.nbytes > nbytes:
        list_free(pool, split(block, nbytes))
    if pool.pageable:
        count_as_resident(pool, block)
    return block


cdef void count_as_resident(Pool* pool, Block* block) noexcept nogil:
    cdef Slab* slab = block.slab
    cdef size_t first = block.offset // PAGE, stop = pages_in(block.offset + block.nbytes)
    if stop == first + 1 and has_any(slab.resident, first, stop):
        return
    # The first touch of an empty huge page may bring in all of it.
    cdef size_t start = first - first % PAGES_IN_HUGE, end = round_up(stop, PAGES_IN_HUGE)
    if not has_any(slab.resident, start, start + PAGES_IN_HUGE):
        first = start
    if not has_any(slab.resident, end - PAGES_IN_HUGE, end):
        stop = min(end, pages_in(slab.region.nbytes))
    cdef size_t added = PAGE * add_pages(slab.resident, first, stop)
    slab.reserved += added
    pool.reserved += added


cdef Block* split(Block* block, size_t nbytes) noexcept nogil:
    cdef Block* rest = new Block()
    rest.slab = block.slab
    rest.offset = block.offset + nbytes
    rest.nbytes = block.nbytes - nbytes
    rest.before = block
    rest.after = block.after
    if rest.after != NULL:
        rest.after.before = rest
    block.after = rest
    block.nbytes = nbytes
    return rest


cdef void absorb_next(Block* block) noexcept nogil:
    cdef Block* gone = block.after
    block.nbytes += gone.nbytes
    block.after = gone.after
    if block.after != NULL:
        block.after.before = block
    del gone


cdef void merge_and_list(Pool* pool, Block* block) noexcept nogil:
    block.holder = NULL
    if block.after != NULL and block.after.holder == NULL:
        unlist(pool, block.after)
        absorb_next(block)
    if block.before != NULL and block.before.holder == NULL:
        block = block.before
        unlist(pool, block)
        absorb_next(block)
    if block.before == NULL and block.after == NULL:
        reassign(pool, block.slab, IDLE)
    list_free(pool, block)


cdef void give_block(Pool* pool, Block* block) noexcept nogil:
    block.slab.was_used = True
    if pool.pageable:
        add_pages(block.slab.recent, block.offset // PAGE, pages_in(block.offset + block.nbytes))
    merge_and_list(pool, block)


# Slabs

cdef size_t slab_size(Pool* pool, size_t nbytes, size_t limit) noexcept nogil:
    cdef int size_class = class_of(nbytes)
    nbytes = round_up(nbytes, pool.alignment)
    # Slabs grow with their class, to stay few, and hold whole requests, so that little is left over.
    cdef size_t largest = min(LARGEST_SLABS[size_class], <size_t>LARGEST_SHARED)
    cdef size_t shared = min(pool.class_bytes[size_class] // 8, largest)
    cdef size_t wanted = max(<size_t>1, shared // nbytes) * nbytes
    # Requests that have outgrown a slab may grow on, and each would leave one more behind.
    outgrown = pool.free_blocks[<int>IDLE].lower_bound(SizedBlock(nbytes, NULL))
    if outgrown != pool.free_blocks[<int>IDLE].begin():
        predecrement(outgrown)
        wanted = max(wanted, dereference(outgrown).first // 2 * 3)
    cdef size_t room = max(limit - min(limit, pool.reserved), min(limit // 32, <size_t>HUGE_PAGE))
    return round_up(max(nbytes, min(round_up(wanted, HUGE_PAGE), room)), PAGE)


cdef void add_slab(Pool* pool, Region region) noexcept nogil:
    cdef Slab* slab = new Slab()
    slab.region = region
    slab.size_class = IDLE
    slab.first = new Block()
    slab.first.slab = slab
    slab.first.nbytes = region.nbytes
    if pool.pageable:
        slab.resident.resize((round_up(region.nbytes, HUGE_PAGE) // PAGE + 63) // 64)
        slab.recent.resize(slab.resident.size())
    else:
        slab.reserved = region.nbytes
    pool.slabs.insert(slab)
    pool.reserved += slab.reserved
    pool.class_bytes[<int>IDLE] += region.nbytes
    list_free(pool, slab.first)


cdef void shed(Pool* pool, Slab* slab) noexcept nogil:
    unlist(pool, slab.first)
    del slab.first
    pool.slabs.erase(slab)
    pool.class_bytes[<int>IDLE] -= slab.region.nbytes
    pool.reserved -= slab.reserved
    pool.outgoing += slab.reserved
    pool.surplus.push_back(slab)


cdef void shed_slabs(Pool* pool, size_t reserved) noexcept nogil:
    while (reserved == 0 or pool.reserved > reserved) and not pool.free_blocks[<int>IDLE].empty():
        shed(pool, dereference(pool.free_blocks[<int>IDLE].begin()).second.slab)


cdef void shed_cold_slabs(Pool* pool) noexcept nogil:
    cdef vector[Slab*] cold
    for entry in pool.free_blocks[<int>IDLE]:
        if not entry.second.slab.was_used:
            cold.push_back(entry.second.slab)
    for slab in cold:
        shed(pool, slab)


# Pages

cdef bint choose_pages(Block* block, size_t wanted, bint only_cold, Purge* purge) noexcept nogil:
    """Go through a free block a huge page at a time, from its end, since blocks are cut from its start."""
    cdef Slab* slab = block.slab
    cdef size_t start = pages_in(block.offset), stop = (block.offset + block.nbytes) // PAGE
    cdef size_t first, resident, before = purge.resident
    while stop > start and purge.resident < wanted:
        first = max(start, (stop - 1) // PAGES_IN_HUGE * PAGES_IN_HUGE)
        resident = 0
        if not (only_cold and has_any(slab.recent, first, stop)):
            resident = PAGE * remove_pages(slab.resident, first, stop)
        if resident and purge.resident > before and purge.extents.back().offset == stop * PAGE:
            extent = &purge.extents.back()
            extent.offset = first * PAGE
            extent.nbytes += (stop - first) * PAGE
        elif resident:
            purge.extents.push_back(Extent(slab, first * PAGE, (stop - first) * PAGE))
        slab.reserved -= resident
        purge.resident += resident
        stop = first
    return purge.resident > before


cdef void begin_purge(Pool* pool, size_t wanted, bint only_cold, Purge* purge) noexcept nogil:
    # Large blocks first: they take the fewest system calls, and best fit reuses them last.
    cdef int size_class
    for size_class in range(<int>IDLE, -1, -1):
        position = pool.free_blocks[size_class].end()
        while position != pool.free_blocks[size_class].begin() and purge.resident < wanted:
            predecrement(position)
            if dereference(position).first < PAGE:
                break
            if choose_pages(dereference(position).second, wanted, only_cold, purge):
                purge.blocks.push_back(dereference(position).second)
    for block in purge.blocks:
        unlist(pool, block)
        block.holder = pool
    pool.reserved -= purge.resident
    pool.outgoing += purge.resident


cdef void finish_purge(Pool* pool, Purge* purge) noexcept nogil:
    pool.outgoing -= purge.resident
    for block in purge.blocks:
        merge_and_list(pool, block)


cdef bint age_slabs(Pool* pool) noexcept nogil:
    cdef bint any_was_used = False
    for slab in pool.slabs:
        any_was_used |= slab.was_used
        slab.was_used = False
        if pool.pageable:
            remove_pages(slab.recent, 0, pages_in(slab.region.nbytes))
    return any_was_used
