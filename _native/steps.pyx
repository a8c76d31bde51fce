"""Runs part of a step, wherever its operands lie. Pageable memory reaches a device through a staging ring."""

from libc.string cimport memmove

from aiotensor._native.devices.device cimport HOST, Address
from aiotensor._native.kernels.copy cimport copy_bytes, fill_bytes
from aiotensor._native.memory cimport pointer_to

cdef Recipe* copying = new_copy(False)
cdef Recipe* copying_from_disk = new_copy(True)


cdef Recipe* new_copy(bint reads_files) noexcept:
    cdef Recipe* recipe = new Recipe()
    recipe.kind = COPY
    recipe.target_size = recipe.source_size = recipe.weight = 1
    recipe.reads_files = reads_files
    return recipe


cdef Recipe* plain_copy(bint reads_files=False) noexcept nogil:
    return copying_from_disk if reads_files else copying


cdef inline char* host_pointer(Place place) noexcept nogil:
    return <char*>place.offset if place.buffer == NULL else pointer_to(place.buffer, place.offset)


cdef inline Address device_address(Place place) noexcept nogil:
    return Address(place.buffer.address.handle, place.buffer.address.offset + place.offset)


cdef inline bint is_pinned(Workbench* bench, Place place) noexcept nogil:
    return place.buffer != NULL and place.buffer.block != NULL and place.buffer.memory.device == bench.device


cdef Failure* run_step(
    Workbench* bench, Step* step, size_t first, size_t count, Manner manner
) noexcept nogil:
    cdef Recipe* recipe = step.recipe
    cdef Place target = Place(step.target.buffer, step.target.offset + first * recipe.target_size)
    cdef Place source = Place(step.source.buffer, step.source.offset + first * recipe.source_size)
    if is_on_device(target) or is_on_device(source):
        return run_with_device(bench, recipe, target, source, step.position + first, count, manner)

    if recipe.kind == CUSTOM:
        return recipe.run(
            recipe, host_pointer(target), host_pointer(source), step.position + first, count, manner.streaming
        )
    if recipe.kind == FILL:
        fill_bytes(
            host_pointer(target), count * recipe.target_size, recipe.pattern, recipe.target_size,
            manner.streaming,
        )
    elif manner.overlapping:
        memmove(host_pointer(target), host_pointer(source), count)
    else:
        copy_bytes(host_pointer(target), host_pointer(source), count, manner.streaming)
    return NULL


cdef Failure* run_with_device(
    Workbench* bench, Recipe* recipe, Place target, Place source, size_t position, size_t count, Manner manner
) noexcept nogil:
    cdef Device* device = bench.device
    cdef Failure* failure
    if bench.queue == NULL:
        failure = device.open_queue(device, &bench.queue)
        if failure != NULL:
            return failure
    bench.busy = True

    if recipe.kind == FILL:
        return device.fill(
            bench.queue, device_address(target), count * recipe.target_size, recipe.pattern,
            recipe.target_size,
        )
    if recipe.kind == COPY:
        if is_on_device(target) and is_on_device(source):
            return copy_on_device(bench, device_address(target), device_address(source), count, manner)
        if is_on_device(target) and is_pinned(bench, source):
            return upload(bench, target, host_pointer(source), count)
        if is_on_device(source) and is_pinned(bench, target):
            return download(bench, host_pointer(target), source, count)

    cdef size_t piece
    while count:
        piece = min(count, PIECE // max(recipe.target_size, recipe.source_size))
        failure = run_staged(bench, recipe, target, source, position, piece, manner)
        if failure != NULL:
            return failure
        target.offset += piece * recipe.target_size
        source.offset += piece * recipe.source_size
        position += piece
        count -= piece
    return NULL


cdef Failure* upload(Workbench* bench, Place target, const char* source, size_t nbytes) noexcept nogil:
    bench.bytes_to_device += nbytes
    return bench.device.upload(bench.queue, device_address(target), source, nbytes)


cdef Failure* download(Workbench* bench, char* target, Place source, size_t nbytes) noexcept nogil:
    bench.bytes_to_host += nbytes
    return bench.device.download(bench.queue, target, device_address(source), nbytes)


cdef Failure* copy_on_device(
    Workbench* bench, Address target, Address source, size_t nbytes, Manner manner
) noexcept nogil:
    cdef Device* device = bench.device
    cdef size_t distance = max(target.offset, source.offset) - min(target.offset, source.offset)
    if not manner.overlapping or distance >= nbytes:
        return device.copy(bench.queue, target, source, nbytes)
    cdef Failure* failure = NULL
    if bench.scratch.nbytes == 0:
        failure = device.allocate(device, DEVICE, PIECE, &bench.scratch)
    cdef Address scratch = Address(bench.scratch.handle, 0)
    if failure == NULL:
        failure = device.copy(bench.queue, scratch, source, nbytes)
    return failure if failure != NULL else device.copy(bench.queue, target, scratch, nbytes)


cdef Failure* run_staged(
    Workbench* bench, Recipe* recipe, Place target, Place source, size_t position, size_t count, Manner manner
) noexcept nogil:
    # An upload is not waited for, so the next piece is prepared while this one crosses.
    cdef size_t incoming = count * recipe.source_size if is_on_device(source) else 0
    cdef size_t outgoing = count * recipe.target_size if is_on_device(target) else 0
    cdef Failure* failure = make_staging_room(bench, incoming + outgoing)
    if failure != NULL:
        return failure
    cdef char* read = stage(bench, incoming) if incoming else host_pointer(source)
    cdef char* written = stage(bench, outgoing) if outgoing else host_pointer(target)

    if incoming:
        failure = download(bench, read, source, incoming)
    if recipe.kind == CUSTOM:
        if incoming and failure == NULL:
            failure = bench.device.finish(bench.queue)
        if failure == NULL:
            failure = recipe.run(recipe, written, read, position, count, manner.streaming and not outgoing)
    elif incoming:
        bench.deliveries.push_back(Delivery(written, read, incoming))
    else:
        copy_bytes(written, read, outgoing, False)
    if outgoing and failure == NULL:
        failure = upload(bench, target, written, outgoing)
    return failure


cdef Failure* make_staging_room(Workbench* bench, size_t nbytes) noexcept nogil:
    if bench.staging.nbytes == 0:
        return bench.device.allocate(bench.device, HOST, STAGING, &bench.staging)
    if bench.staged + nbytes <= STAGING:
        return NULL
    cdef Failure* failure = flush(bench)
    bench.busy = True
    return failure


cdef char* stage(Workbench* bench, size_t nbytes) noexcept nogil:
    cdef char* start = <char*>bench.staging.handle + bench.staged
    bench.staged += nbytes
    return start


cdef Failure* flush(Workbench* bench) noexcept nogil:
    if not bench.busy:
        return NULL
    cdef Failure* failure = bench.device.finish(bench.queue)
    if failure == NULL:
        for delivery in bench.deliveries:
            copy_bytes(delivery.target, delivery.staged, delivery.nbytes, False)
    bench.deliveries.clear()
    bench.staged = 0
    bench.busy = False
    return failure


cdef void clear_bench(Workbench* bench) noexcept nogil:
    if bench.queue != NULL:
        bench.device.close_queue(bench.device, bench.queue)
    if bench.staging.nbytes:
        bench.device.release(bench.device, HOST, &bench.staging)
    if bench.scratch.nbytes:
        bench.device.release(bench.device, DEVICE, &bench.scratch)
