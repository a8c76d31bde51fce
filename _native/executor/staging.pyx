"""Runs part of a step, wherever its operands lie. Pageable memory reaches a device through a staging ring."""

from libc.string cimport memmove

from aiotensor._native.devices.device cimport Address, may_launch
from aiotensor._native.executor.commands cimport (
    PIECE,
    Delivery,
    copy_within,
    device_address,
    download,
    fill,
    finish,
    host_pointer,
    is_on_device,
    is_pinned,
    make_scratch_room,
    make_staging_room,
    scratch_data,
    stage,
    upload,
    use_queue,
)
from aiotensor._native.executor.host_kernel cimport COPY, CUSTOM, FILL, TILED, DeviceConversion
from aiotensor._native.executor.kernel_check cimport prepare_to_launch
from aiotensor._native.executor.launches cimport is_aligned, launch_conversion
from aiotensor._native.kernels.convert cimport element_size
from aiotensor._native.kernels.copy cimport copy_bytes, fill_bytes

cdef HostKernel* copying = new_copy(False)
cdef HostKernel* copying_from_disk = new_copy(True)


cdef HostKernel* new_copy(bint reads_files) noexcept:
    cdef HostKernel* kernel = new HostKernel()
    kernel.kind = COPY
    kernel.target_size = kernel.source_size = kernel.weight = 1
    kernel.reads_files = reads_files
    return kernel


cdef HostKernel* plain_copy(bint reads_files=False) noexcept nogil:
    return copying_from_disk if reads_files else copying


cdef bint stays_on_device(Step* step) noexcept nogil:
    cdef HostKernel* kernel = step.kernel
    if kernel.kind == TILED:
        return (<TiledKernel*>kernel).stays_on_device
    if not is_on_device(step.target) or kernel.kind != FILL and not is_on_device(step.source):
        return False
    if kernel.kind != CUSTOM:
        return True
    return may_launch(step.target.buffer.memory.device) and suits_the_kernel(kernel, step.target, step.source)


cdef bint is_direct(Step* step, RunFlags flags) noexcept nogil:
    if step.kernel.kind != COPY or flags.merges and step.count < SHORT:
        return False
    if is_on_device(step.target):
        return not is_on_device(step.source) and is_pinned(step.target.buffer.memory.device, step.source)
    return is_on_device(step.source) and is_pinned(step.source.buffer.memory.device, step.target)


cdef bint follows_its_queue(Step* step) noexcept nogil:
    if step.kernel.kind == TILED:
        return is_on_device(step.source) and not (<TiledKernel*>step.kernel).reads_host
    if is_on_device(step.source):
        return True
    if not is_on_device(step.target) or step.kernel.kind == CUSTOM:
        return False
    return step.kernel.kind == FILL or is_pinned(step.target.buffer.memory.device, step.source)


cdef Failure* run_step(
    WorkerContext* worker, Step* step, size_t first, size_t count, RunFlags flags
) noexcept nogil:
    cdef HostKernel* kernel = step.kernel
    if kernel.kind == TILED:
        return (<TiledKernel*>kernel).run_tiles(worker, step, first, count, flags)
    cdef Place target = Place(step.target.buffer, step.target.offset + first * kernel.target_size)
    cdef Place source = Place(step.source.buffer, step.source.offset + first * kernel.source_size)
    if is_on_device(target) or is_on_device(source):
        return run_with_device(worker, kernel, target, source, step.position + first, count, flags)

    if kernel.kind == CUSTOM:
        return kernel.run(
            kernel, host_pointer(target), host_pointer(source), step.position + first, count, flags.streaming
        )
    if kernel.kind == FILL:
        fill_bytes(
            host_pointer(target), count * kernel.target_size, kernel.pattern, kernel.target_size,
            flags.streaming,
        )
    elif flags.overlapping:
        memmove(host_pointer(target), host_pointer(source), count)
    else:
        copy_bytes(host_pointer(target), host_pointer(source), count, flags.streaming)
    return NULL


cdef Failure* run_with_device(
    WorkerContext* worker, HostKernel* kernel, Place target, Place source, size_t position, size_t count,
    RunFlags flags,
) noexcept nogil:
    cdef Failure* failure = use_queue(worker)
    if failure != NULL:
        return failure
    cdef bint both = is_on_device(target) and is_on_device(source)
    if kernel.kind == FILL:
        return fill(
            worker, device_address(target), count * kernel.target_size, kernel.pattern, kernel.target_size
        )
    if kernel.kind == COPY and both:
        return copy_on_device(worker, device_address(target), device_address(source), count, flags)
    if kernel.kind == COPY and not (flags.merges and count < SHORT):
        if is_pinned(worker.device, source) and is_on_device(target):
            return upload(worker, device_address(target), host_pointer(source), count)
        if is_pinned(worker.device, target) and is_on_device(source):
            return download(worker, host_pointer(target), device_address(source), count)

    cdef bint launches = suits_the_kernel(kernel, target, source)
    cdef size_t piece, unit = max(kernel.target_size, kernel.source_size)
    cdef size_t narrow = min(kernel.target_size, unconverted_size(kernel))
    if launches:
        failure = prepare_to_launch(worker, max(narrow, <size_t>PIECE), &launches)
    if launches and both:
        return launch_conversion(
            worker, &kernel.conversion, device_address(target), device_address(source), position, count
        )
    while count and failure == NULL:
        piece = min(count, max(PIECE // (narrow if launches else unit), <size_t>1))
        if not launches:
            failure = run_staged(worker, kernel, target, source, position, piece, flags)
        elif is_on_device(target):
            failure = upload_and_convert(worker, kernel, target, source, position, piece)
        else:
            failure = convert_and_download(worker, kernel, target, source, position, piece)
        target.offset += piece * kernel.target_size
        source.offset += piece * kernel.source_size
        position += piece
        count -= piece
    return failure


cdef Failure* copy_on_device(
    WorkerContext* worker, Address target, Address source, size_t nbytes, RunFlags flags
) noexcept nogil:
    cdef size_t distance = max(target.offset, source.offset) - min(target.offset, source.offset)
    if not flags.overlapping or distance >= nbytes:
        return copy_within(worker, target, source, nbytes)
    cdef Failure* failure = make_scratch_room(worker, PIECE)
    if failure == NULL:
        failure = copy_within(worker, scratch_data(worker), source, nbytes)
    return failure if failure != NULL else copy_within(worker, target, scratch_data(worker), nbytes)


cdef Failure* run_staged(
    WorkerContext* worker, HostKernel* kernel, Place target, Place source, size_t position, size_t count,
    RunFlags flags,
) noexcept nogil:
    # An upload is not waited for, so the next piece is prepared while this one crosses.
    cdef size_t incoming = count * kernel.source_size if is_on_device(source) else 0
    cdef size_t outgoing = count * kernel.target_size if is_on_device(target) else 0
    cdef Failure* failure = make_staging_room(worker, incoming + outgoing)
    if failure != NULL:
        return failure
    cdef char* read = stage(worker, incoming) if incoming else host_pointer(source)
    cdef char* written = stage(worker, outgoing) if outgoing else host_pointer(target)

    if incoming:
        failure = download(worker, read, device_address(source), incoming)
    if kernel.kind == CUSTOM:
        if incoming and failure == NULL:
            failure = finish(worker)
        if failure == NULL:
            failure = kernel.run(kernel, written, read, position, count, flags.streaming and not outgoing)
    elif incoming:
        worker.deliveries.push_back(Delivery(written, read, incoming))
    else:
        copy_bytes(written, read, outgoing, False)
    if outgoing and failure == NULL:
        failure = upload(worker, device_address(target), written, outgoing)
    return failure


# Conversions on the device. Where data crosses the bus, its narrower form does.

cdef inline size_t unconverted_size(HostKernel* kernel) noexcept nogil:
    return kernel.conversion.length * element_size(kernel.conversion.source)


cdef bint suits_the_kernel(HostKernel* kernel, Place target, Place source) noexcept nogil:
    cdef DeviceConversion* conversion = &kernel.conversion
    if kernel.kind != CUSTOM or conversion.length == 0:
        return False
    if is_on_device(target) and not is_aligned(target, conversion.target):
        return False
    if not is_on_device(source):
        return unconverted_size(kernel) < kernel.target_size
    if kernel.run_unconverted != NULL or not is_aligned(source, conversion.source):
        return False
    return is_on_device(target) or kernel.target_size < unconverted_size(kernel)


cdef Failure* upload_and_convert(
    WorkerContext* worker, HostKernel* kernel, Place target, Place source, size_t position, size_t count
) noexcept nogil:
    cdef size_t nbytes = count * unconverted_size(kernel)
    cdef char* data = host_pointer(source)
    cdef Failure* failure = NULL
    if kernel.run_unconverted != NULL or not is_pinned(worker.device, source):
        failure = make_staging_room(worker, nbytes)
        if failure != NULL:
            return failure
        data = stage(worker, nbytes)
        if kernel.run_unconverted == NULL:
            copy_bytes(data, host_pointer(source), nbytes, False)
        else:
            failure = kernel.run_unconverted(kernel, data, host_pointer(source), position, count, False)
    if failure == NULL:
        failure = upload(worker, scratch_data(worker), data, nbytes)
    if failure != NULL:
        return failure
    return launch_conversion(
        worker, &kernel.conversion, device_address(target), scratch_data(worker), position, count
    )


cdef Failure* convert_and_download(
    WorkerContext* worker, HostKernel* kernel, Place target, Place source, size_t position, size_t count
) noexcept nogil:
    cdef size_t nbytes = count * kernel.target_size
    cdef char* data = host_pointer(target)
    cdef Failure* failure = launch_conversion(
        worker, &kernel.conversion, scratch_data(worker), device_address(source), position, count
    )
    if failure == NULL and not is_pinned(worker.device, target):
        failure = make_staging_room(worker, nbytes)
        if failure == NULL:
            data = stage(worker, nbytes)
            worker.deliveries.push_back(Delivery(host_pointer(target), data, nbytes))
    return failure if failure != NULL else download(worker, data, scratch_data(worker), nbytes)
