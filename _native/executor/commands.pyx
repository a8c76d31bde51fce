"""One worker's commands to its device, and the pinned and device memory that it works in."""

from aiotensor._native.devices.device cimport HOST
from aiotensor._native.kernels.copy cimport copy_bytes

cdef enum:
    WORTH_ISSUING = PIECE >> 1  # a longer transfer starts at once, to cross while the next is staged


cdef Failure* use_queue(WorkerContext* worker) noexcept nogil:
    cdef Failure* failure = NULL
    if worker.queue == NULL:
        failure = worker.device.open_queue(worker.device, worker.kind, &worker.queue)
    if failure == NULL:
        worker.busy = True
    return failure


cdef Failure* flush(WorkerContext* worker) noexcept nogil:
    if not worker.busy:
        return NULL
    cdef Failure* failure = finish(worker)
    if failure == NULL:
        for delivery in worker.deliveries:
            copy_bytes(delivery.target, delivery.staged, delivery.nbytes, False)
    else:
        worker.coefficients.clear()
    worker.deliveries.clear()
    worker.staged = 0
    worker.busy = False
    return failure


cdef void clear_worker(WorkerContext* worker) noexcept nogil:
    if worker.queue != NULL:
        worker.device.close_queue(worker.device, worker.queue)
    if worker.staging.nbytes:
        worker.device.release(worker.device, HOST, &worker.staging)
    if worker.scratch.nbytes:
        worker.device.release(worker.device, DEVICE, &worker.scratch)


# Memory

cdef Failure* make_staging_room(WorkerContext* worker, size_t nbytes) noexcept nogil:
    if worker.staged + nbytes <= worker.staging.nbytes:
        return NULL
    cdef Failure* failure = flush(worker) if worker.staged else NULL
    worker.busy = True
    if failure != NULL or nbytes <= worker.staging.nbytes:
        return failure
    # One unit, such as a large image, may need more than the usual ring.
    if worker.staging.nbytes:
        worker.device.release(worker.device, HOST, &worker.staging)
        worker.staging.nbytes = 0
    return worker.device.allocate(worker.device, HOST, max(nbytes, <size_t>STAGING), &worker.staging)


cdef char* stage(WorkerContext* worker, size_t nbytes) noexcept nogil:
    cdef char* start = <char*>worker.staging.handle + worker.staged
    worker.staged += nbytes
    return start


cdef Failure* make_scratch_room(WorkerContext* worker, size_t nbytes) noexcept nogil:
    if TABLE + nbytes <= worker.scratch.nbytes:
        return NULL
    cdef Failure* failure
    if worker.scratch.nbytes:
        failure = finish(worker)
        if failure != NULL:
            return failure
        worker.device.release(worker.device, DEVICE, &worker.scratch)
        worker.scratch.nbytes = 0
        worker.coefficients.clear()
    return worker.device.allocate(worker.device, DEVICE, TABLE + nbytes, &worker.scratch)


# Transfers

cdef Failure* issue_held(WorkerContext* worker) noexcept nogil:
    cdef Transfer held = worker.held
    worker.held.nbytes = 0
    if held.nbytes == 0:
        return NULL
    if held.uploads:
        return worker.device.upload(worker.queue, held.on_device, held.on_host, held.nbytes)
    return worker.device.download(worker.queue, held.on_host, held.on_device, held.nbytes)


cdef inline bint continues(const Transfer* first, const Transfer* second) noexcept nogil:
    return (
        first.uploads == second.uploads
        and first.on_host + first.nbytes == second.on_host
        and first.on_device.handle == second.on_device.handle
        and first.on_device.offset + first.nbytes == second.on_device.offset
    )


cdef Failure* add_transfer(WorkerContext* worker, Transfer transfer) noexcept nogil:
    # Only within the ring: other host memory that is adjacent may belong to another allocation.
    cdef bint is_staged = <size_t>transfer.on_host - <size_t>worker.staging.handle < worker.staging.nbytes
    cdef Failure* failure
    if is_staged and worker.held.nbytes and continues(&worker.held, &transfer):
        worker.held.nbytes += transfer.nbytes
    else:
        failure = issue_held(worker)
        if failure != NULL:
            return failure
        worker.held = transfer
    if is_staged and worker.held.nbytes < WORTH_ISSUING:
        return NULL
    return issue_held(worker)


cdef Failure* upload(WorkerContext* worker, Address target, const char* source, size_t nbytes) noexcept nogil:
    worker.bytes_to_device += nbytes
    return add_transfer(worker, Transfer(target, <char*>source, nbytes, True))


cdef Failure* download(WorkerContext* worker, char* target, Address source, size_t nbytes) noexcept nogil:
    worker.bytes_to_host += nbytes
    return add_transfer(worker, Transfer(source, target, nbytes, False))


cdef Failure* upload_table(WorkerContext* worker, const char* source, size_t nbytes) noexcept nogil:
    worker.coefficients.clear()
    cdef Failure* failure = issue_held(worker)
    if failure != NULL:
        return failure
    return worker.device.upload(worker.queue, Address(worker.scratch.handle, 0), source, nbytes)


# Other commands

cdef Failure* copy_within(
    WorkerContext* worker, Address target, Address source, size_t nbytes
) noexcept nogil:
    cdef Failure* failure = issue_held(worker)
    return failure if failure != NULL else worker.device.copy(worker.queue, target, source, nbytes)


cdef Failure* fill(
    WorkerContext* worker, Address target, size_t nbytes, const char* pattern, size_t width
) noexcept nogil:
    cdef Failure* failure = issue_held(worker)
    return failure if failure != NULL else worker.device.fill(worker.queue, target, nbytes, pattern, width)


cdef Failure* launch(WorkerContext* worker, Address target, Address source, Launch* work) noexcept nogil:
    cdef Failure* failure = issue_held(worker)
    if failure != NULL:
        return failure
    work.target_offset, work.source_offset = target.offset, source.offset
    return worker.device.launch(worker.queue, target.handle, source.handle, worker.scratch.handle, work)


cdef Failure* finish(WorkerContext* worker) noexcept nogil:
    cdef Failure* refused = issue_held(worker)
    cdef Failure* failure = worker.device.finish(worker.queue)  # earlier commands may still be running
    worker.wait_failed |= refused != NULL or failure != NULL
    if failure == NULL:
        return refused
    del refused
    return failure
