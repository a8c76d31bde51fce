"""Finds a block for a buffer that has been granted, as far as that can be done without waiting."""

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.core.threads cimport now
from aiotensor._native.devices.device cimport HOST, Address, Device, Region
from aiotensor._native.memory.asan cimport poison, unpoison
from aiotensor._native.memory.slab_allocator cimport (
    Block,
    Pool,
    add_slab,
    give_block,
    is_small,
    shed_slabs,
    slab_size,
    take_block,
)

cdef enum:
    LEAST_SWEPT = 4 << 20  # a smaller cache is not worth a thread
    # Cache goes back once it has been idle for one to two of these. Other libraries need a device's sooner.
    PAGEABLE_SWEEP_SECONDS = 3
    DEVICE_SWEEP_SECONDS = 1


cdef size_t make_room(Buffer* buffer) noexcept nogil:
    cdef Budget* budget = &buffer.memory.budgets[<int>buffer.side]
    cdef size_t most = budget.limit
    if is_small(buffer.nbytes):  # or each small tensor could cost a large slab, to be allocated again at once
        most += budget.limit // 16
    shed_slabs(&budget.pool, most - min(most, buffer.nbytes))
    if not budget.pool.surplus.empty():
        buffer.memory.wake_pool_thread(buffer.memory)
    return slab_size(&budget.pool, buffer.nbytes, budget.limit)


cdef void map_slab(Buffer* buffer) noexcept nogil:
    # Plain pages take microseconds to map, whatever their number; they are faulted in by who writes them.
    cdef Device* device = buffer.memory.device
    cdef Region region
    cdef Failure* failure = device.allocate(device, HOST, make_room(buffer), &region)
    if failure == NULL:
        poison(device, HOST, &region, 0, region.nbytes)
        add_slab(&buffer.memory.budgets[0].pool, region)
    else:
        del failure  # the pool thread tries again, and reports it


cdef Buffer* place(Memory* memory, vector[Buffer*]& buffers) noexcept nogil:
    cdef Pool* pool
    for buffer in buffers:
        pool = &memory.budgets[<int>buffer.side].pool
        if buffer.block == NULL:
            buffer.block = take_block(pool, buffer.nbytes, buffer)
        if buffer.block == NULL and memory.device.unified and not memory.purging:
            map_slab(buffer)
            buffer.block = take_block(pool, buffer.nbytes, buffer)
        # Nobody has touched the block yet, so purging first keeps even the peak of resident memory down.
        if buffer.block == NULL or pool.pageable and pool.reserved + pool.outgoing > pool.tolerated:
            return buffer
    for buffer in buffers:
        buffer.address = Address(buffer.block.slab.region.handle, buffer.block.offset)
        buffer.present = True
        unpoison(memory.device, buffer.side, &buffer.block.slab.region, buffer.block.offset, buffer.nbytes)
    return NULL


cdef void unplace(Buffer* buffer) noexcept nogil:
    cdef Memory* memory = buffer.memory
    cdef Budget* budget = &memory.budgets[<int>buffer.side]
    cdef Block* block = buffer.block
    buffer.block = NULL
    poison(memory.device, buffer.side, &block.slab.region, block.offset, block.nbytes)
    give_block(&budget.pool, block)
    if budget.next_sweep == 0 and budget.pool.reserved > budget.in_use + LEAST_SWEPT:
        if plan_sweep(budget, buffer.side):
            memory.wake_pool_thread(memory)


cdef bint plan_sweep(Budget* budget, int side) noexcept nogil:
    if budget.pool.pageable:
        budget.next_sweep = now() + <int>PAGEABLE_SWEEP_SECONDS
    elif side != HOST:
        budget.next_sweep = now() + <int>DEVICE_SWEEP_SECONDS
    return budget.next_sweep != 0
