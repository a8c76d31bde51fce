"""Gives cached memory back: whole slabs to the driver, and free pages of unpinned slabs to the system.

Pinned host slabs go only for a trim, a shortage or the limit: pinning is slow, and takes locks of the whole
driver. All other cache also goes for lying idle.
"""

from aiotensor._native.core.graph cimport POOL_CHANGED, advance_and_unlock, observe
from aiotensor._native.core.threads cimport lock, now, stopping
from aiotensor._native.devices.cpu cimport discard_pages
from aiotensor._native.devices.device cimport Side
from aiotensor._native.memory.asan cimport unpoison
from aiotensor._native.memory.placement cimport plan_sweep
from aiotensor._native.memory.slab_allocator cimport (
    Pool,
    Purge,
    Slab,
    age_slabs,
    begin_purge,
    finish_purge,
    shed_cold_slabs,
    shed_slabs,
)

cdef enum:
    PURGE_BATCH = 64 << 20  # blocks cannot be used while they are purged, so few are taken at a time


cdef void set_tolerance(Budget* budget) noexcept nogil:
    # The margin lets one purge do for many allocations, even if it could not reach the limit.
    budget.pool.tolerated = max(budget.limit, budget.pool.reserved) + budget.limit // 16 + (4 << 20)


cdef bint hand_back(Memory* memory) noexcept nogil:
    cdef Pool* pool
    cdef Slab* slab
    cdef int side
    for side in range(2):
        pool = &memory.budgets[side].pool
        if not pool.surplus.empty():
            slab = pool.surplus.back()
            pool.surplus.pop_back()
            advance_and_unlock()
            unpoison(memory.device, <Side>side, &slab.region, 0, slab.region.nbytes)
            memory.device.release(memory.device, <Side>side, &slab.region)
            lock()
            pool.outgoing -= slab.reserved
            del slab
            return True
    return False


cdef size_t purge_batch(Memory* memory, Pool* pool, size_t wanted, bint only_cold) noexcept nogil:
    cdef Purge purge
    purge.resident = 0
    begin_purge(pool, min(wanted, <size_t>PURGE_BATCH), only_cold, &purge)
    if purge.resident:
        memory.purging = True
        observe(&memory.pending, POOL_CHANGED, NULL, NULL)
        advance_and_unlock()
        for extent in purge.extents:
            discard_pages(&extent.slab.region, extent.offset, extent.nbytes)
        lock()
        memory.purging = False
        finish_purge(pool, &purge)
    return purge.resident


cdef void purge_down_to(Memory* memory, int side, size_t reserved, bint only_cold) noexcept nogil:
    cdef Pool* pool = &memory.budgets[side].pool
    cdef size_t purged, left = pool.reserved  # so that it ends, however fast others free more
    while left and pool.reserved > reserved and not stopping():
        purged = purge_batch(memory, pool, pool.reserved - reserved, only_cold)
        if purged == 0:
            break
        left -= min(left, purged)
        if only_cold and not memory.growing.empty():
            break  # somebody is waiting for this thread; the next sweep does the rest
    cdef size_t tolerated = pool.tolerated
    set_tolerance(&memory.budgets[side])
    if only_cold:  # the warm pages that a sweep leaves are no reason to allow more
        pool.tolerated = min(pool.tolerated, tolerated)


cdef void purge_to_limit(Memory* memory, int side) noexcept nogil:
    purge_down_to(memory, side, memory.budgets[side].limit, False)


cdef void empty_caches(Memory* memory) noexcept nogil:
    cdef int side
    for side in range(2):
        shed_slabs(&memory.budgets[side].pool, 0)
        if memory.budgets[side].pool.pageable:
            purge_down_to(memory, side, 0, False)
            shed_slabs(&memory.budgets[side].pool, 0)  # those that became idle meanwhile
    while hand_back(memory):
        pass


cdef bint sweep(Memory* memory) noexcept nogil:
    cdef int side
    for side in range(2):
        budget = &memory.budgets[side]
        if 0 < budget.next_sweep <= now():
            shed_cold_slabs(&budget.pool)
            if budget.pool.pageable:
                purge_down_to(memory, side, 0, True)
            budget.next_sweep = 0
            if age_slabs(&budget.pool) or not memory.growing.empty():
                plan_sweep(budget, side)
            return True
    return False
