"""The "cuda:N" devices: NVIDIA's driver API, on the primary context that other libraries use too."""

from libc.stdint cimport uint16_t, uint32_t, uintptr_t
from libc.string cimport memcmp, memcpy
from libcpp.atomic cimport atomic
from posix.unistd cimport usleep

from aiotensor._native.core.failure cimport BAD_VALUE, Failure, new_failure
from aiotensor._native.core.threads cimport now, relax
from aiotensor._native.devices.cuda_driver cimport (
    ERROR_CAPTURED_EVENT,
    ERROR_NOT_READY,
    ERROR_STREAM_CAPTURE_IMPLICIT,
    ERROR_STREAM_CAPTURE_UNSUPPORTED,
    EVENT_BLOCKING_SYNC,
    EVENT_DISABLE_TIMING,
    MEMHOSTALLOC_PORTABLE,
    STREAM_CAPTURE_MODE_RELAXED,
    STREAM_DEFAULT,
    STREAM_NON_BLOCKING,
    Api,
    Context,
    Event,
    Kernel,
    Module,
    Pointer,
    Stream,
    check,
    failure_of,
    start_driver,
)
from aiotensor._native.devices.device cimport (
    FOR_FOLLOWING,
    FOR_UPLOADS,
    HOST,
    SPREAD,
    Address,
    Device,
    Launch,
    QueueKind,
    Region,
    Side,
    as_backend,
    threads_for,
)


cdef extern from "devices/kernel_text.h" nogil:
    """
    EMBED_TEXT(kernel_ptx, "devices/kernel.ptx");
    """
    const char* kernel_ptx

cdef enum:
    DLPACK_CUDA = 2
    BRIEF = 256 << 10  # bytes; this many cross the bus in less time than it takes to wake a thread
    CAPTURE_PAUSE = 10000  # microseconds
    LONGEST_TRANSFER = 4 << 20  # for one command, since a copy engine changes streams only between commands
    SECOND_UPLOADS = <int>FOR_FOLLOWING  # the shared streams are one for each other kind of queue, and this
    SHARED_STREAMS

cdef double POLL_SECONDS = 200e-6  # long enough for one chunk to cross PCIe 4

cdef Api* cu = NULL


cdef cppclass Card(Device):
    Context context
    atomic[int] waiting  # threads in `finish`
    # A card has 8 hardware queues, for all libraries, and streams beyond that wait for each other. So workers
    # of one kind share a stream. Uploads have two, so that one may copy while the other converts.
    atomic[uintptr_t] streams[SHARED_STREAMS]
    atomic[size_t] uploaders
    Stream behind_default  # see `record_fence`


cdef cppclass Queue:
    Card* card
    Stream stream
    bint owns_stream
    Event event
    size_t queued  # bytes since the last `finish`


cdef inline Pointer pointer(Address address) noexcept nogil:
    return <uintptr_t>address.handle + address.offset


cdef int bind(Device* device) noexcept nogil:
    """Make the context current on one of our own threads."""
    # Otherwise an allocation or a query here would spoil a graph that another thread is capturing.
    cdef int mode = STREAM_CAPTURE_MODE_RELAXED
    return cu.CtxSetCurrent((<Card*>device).context) or cu.ThreadExchangeStreamCaptureMode(&mode)


# Memory

cdef Failure* allocate(Device* device, Side side, size_t nbytes, Region* region) noexcept nogil:
    cdef void* start = NULL
    cdef Pointer on_device = 0
    cdef Failure* failure
    if side == HOST:
        failure = failure_of(
            "cuMemHostAlloc", bind(device) or cu.MemHostAlloc(&start, nbytes, MEMHOSTALLOC_PORTABLE)
        )
    else:
        failure = failure_of("cuMemAlloc", bind(device) or cu.MemAlloc(&on_device, nbytes))
        start = <void*><uintptr_t>on_device
    if failure == NULL:
        region[0] = Region(start, nbytes, NULL)
    return failure


cdef void release(Device* device, Side side, Region* region) noexcept nogil:
    # This fails only when the context is lost or the driver is shutting down, and the memory goes with it.
    bind(device)
    if side == HOST:
        cu.MemFreeHost(region.handle)
    else:
        cu.MemFree(<uintptr_t>region.handle)


# Queues

cdef int find_stream(Queue* queue, QueueKind kind) noexcept nogil:
    if kind == FOR_FOLLOWING:
        queue.owns_stream = True
        return cu.StreamCreate(&queue.stream, STREAM_NON_BLOCKING)
    cdef size_t slot = kind
    if kind == FOR_UPLOADS and queue.card.uploaders.fetch_add(1) % 2:
        slot = SECOND_UPLOADS
    cdef uintptr_t shared = queue.card.streams[slot].load()
    cdef int error
    if shared == 0:
        error = cu.StreamCreate(&queue.stream, STREAM_NON_BLOCKING)
        if error or queue.card.streams[slot].compare_exchange_strong(shared, <uintptr_t>queue.stream):
            return error
        cu.StreamDestroy(queue.stream)  # another thread came first
    queue.stream = <Stream>shared
    return 0


cdef Failure* open_queue(Device* device, QueueKind kind, void** opened) noexcept nogil:
    cdef Queue* queue = new Queue()
    queue.card = <Card*>device
    cdef Failure* failure = failure_of("cuStreamCreate", bind(device) or find_stream(queue, kind))
    if failure == NULL:
        # Waits spin by default, and other libraries share the context's flags, so each event asks to sleep.
        failure = failure_of(
            "cuEventCreate", cu.EventCreate(&queue.event, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)
        )
    if failure == NULL:
        opened[0] = queue
    else:
        close_queue(device, queue)
    return failure


cdef void close_queue(Device* device, void* opened) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    if queue.event != NULL:
        cu.EventDestroy(queue.event)
    if queue.owns_stream and queue.stream != NULL:
        cu.StreamDestroy(queue.stream)
    del queue


cdef inline Stream stream_for(void* queue, size_t nbytes) noexcept nogil:
    (<Queue*>queue).queued += nbytes
    return (<Queue*>queue).stream


cdef Failure* upload(void* queue, Address target, const char* source, size_t nbytes) noexcept nogil:
    cdef Stream stream = stream_for(queue, nbytes)
    cdef size_t piece, done = 0
    cdef int error = 0
    while done < nbytes and not error:
        piece = min(nbytes - done, <size_t>LONGEST_TRANSFER)
        error = cu.MemcpyHtoDAsync(pointer(target) + done, source + done, piece, stream)
        done += piece
    return failure_of("cuMemcpyHtoDAsync", error)


cdef Failure* download(void* queue, char* target, Address source, size_t nbytes) noexcept nogil:
    cdef Stream stream = stream_for(queue, nbytes)
    cdef size_t piece, done = 0
    cdef int error = 0
    while done < nbytes and not error:
        piece = min(nbytes - done, <size_t>LONGEST_TRANSFER)
        error = cu.MemcpyDtoHAsync(target + done, pointer(source) + done, piece, stream)
        done += piece
    return failure_of("cuMemcpyDtoHAsync", error)


cdef Failure* copy(void* queue, Address target, Address source, size_t nbytes) noexcept nogil:
    cdef Stream stream = stream_for(queue, nbytes)
    cdef int error = cu.MemcpyDtoDAsync(pointer(target), pointer(source), nbytes, stream)
    return failure_of("cuMemcpyDtoDAsync", error)


cdef int set_elements(
    Stream stream, Pointer start, size_t count, const char* pattern, size_t width
) noexcept nogil:
    cdef uint16_t half
    cdef uint32_t word
    if width == 1:
        return cu.MemsetD8Async(start, pattern[0], count, stream)
    if width == 2 and start % 2 == 0:
        memcpy(&half, pattern, 2)
        return cu.MemsetD16Async(start, half, count, stream)
    if width == 4 and start % 4 == 0:
        memcpy(&word, pattern, 4)
        return cu.MemsetD32Async(start, word, count, stream)

    # No memset takes a wider or unaligned element. Treat each as a matrix's row, and set column by column.
    cdef size_t column = 0
    cdef int error = 0
    while column < width and not error:
        if width % 4 == 0 and start % 4 == 0:
            memcpy(&word, pattern + column, 4)
            error = cu.MemsetD2D32Async(start + column, width, word, 1, count, stream)
            column += 4
        else:
            error = cu.MemsetD2D8Async(start + column, width, pattern[column], 1, count, stream)
            column += 1
    return error


cdef Failure* fill(
    void* queue, Address target, size_t nbytes, const char* pattern, size_t width
) noexcept nogil:
    while width > 1 and memcmp(pattern, pattern + width // 2, width // 2) == 0:
        width //= 2
    cdef Stream stream = stream_for(queue, nbytes)
    return failure_of("cuMemsetAsync", set_elements(stream, pointer(target), nbytes // width, pattern, width))


cdef Failure* load_kernel(Device* device) noexcept nogil:
    cdef Module module = NULL
    cdef Kernel kernel = NULL
    cdef Failure* failure = failure_of("cuModuleLoadData", cu.ModuleLoadData(&module, kernel_ptx))
    if failure == NULL:
        failure = failure_of("cuModuleGetFunction", cu.ModuleGetFunction(&kernel, module, "transform"))
    device.kernel.loaded = kernel
    return failure


cdef Failure* launch(void* queue, void* target, void* source, void* table, Launch* work) noexcept nogil:
    cdef Kernel kernel = <Kernel>(<Queue*>queue).card.kernel.loaded
    cdef Stream stream = stream_for(queue, <size_t>work.count * work.target_size)
    cdef void* arguments[4]
    arguments[:] = [<void*>&target, <void*>&source, <void*>&table, <void*>work]
    cdef unsigned blocks = threads_for(work[0]) // SPREAD
    cdef int error = cu.LaunchKernel(kernel, blocks, 1, 1, SPREAD, 1, 1, 0, stream, arguments, NULL)
    return failure_of("cuLaunchKernel", error)


cdef Failure* follow_event(void* queue, void* stream_event) noexcept nogil:
    return failure_of("cuStreamWaitEvent", cu.StreamWaitEvent((<Queue*>queue).stream, <Event>stream_event, 0))


cdef Failure* finish(void* opened) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    cdef int error = cu.EventRecord(queue.event, queue.stream)
    if error:
        cu.StreamSynchronize(queue.stream)
        return failure_of("cuEventRecord", error)

    # Polling avoids the delay of waking up, which matters for short work and when the bus would go idle.
    cdef bint alone = queue.card.waiting.fetch_add(1) == 0
    cdef double deadline = now() + (POLL_SECONDS if alone or queue.queued <= BRIEF else 0)
    error = ERROR_NOT_READY
    while error == ERROR_NOT_READY and now() < deadline:
        relax()
        error = cu.EventQuery(queue.event)
    if error:
        error = cu.EventSynchronize(queue.event)
    queue.card.waiting.fetch_sub(1)
    queue.queued = 0
    return failure_of("cuEventSynchronize", error)


# Other libraries' work

cdef Failure* stream_failure(const char* call, int error) noexcept nogil:
    # The first says that the default stream is tied to a capturing one.
    if error == ERROR_STREAM_CAPTURE_IMPLICIT or error == ERROR_CAPTURED_EVENT:
        return new_failure(BAD_VALUE, b"the stream is capturing a graph, so its work will not run now")
    return failure_of(call, error)


cdef Failure* check_not_capturing(Stream stream) noexcept nogil:
    cdef int capturing = 0
    cdef int error = cu.StreamIsCapturing(stream, &capturing)
    return stream_failure("cuStreamIsCapturing", ERROR_CAPTURED_EVENT if capturing and not error else error)


cdef Failure* enter_stream(Device* device, Stream stream) noexcept nogil:
    """Push our context, unless a call on `stream` would fail or spoil a capture. The caller pops it."""
    cdef Context context = (<Card*>device).context
    cdef Failure* failure = failure_of("cuCtxPushCurrent", cu.CtxPushCurrent(context))
    if failure != NULL:
        return failure
    failure = check_not_capturing(stream)
    if failure != NULL:
        cu.CtxPopCurrent(&context)
    return failure


cdef Failure* record(Stream stream, void** stream_event) noexcept nogil:
    cdef Event event = NULL
    cdef Failure* failure = failure_of("cuEventCreate", cu.EventCreate(&event, EVENT_DISABLE_TIMING))
    if failure != NULL:
        return failure
    failure = stream_failure("cuEventRecord", cu.EventRecord(event, stream))
    # Another thread may have begun a capture since the check. Recording in it does no harm, but using that
    # event would spoil it. If the capture is already over again, `poll` finds out.
    if failure == NULL:
        failure = check_not_capturing(stream)
    if failure == NULL:
        stream_event[0] = event
    else:
        cu.EventDestroy(event)
    return failure


cdef Failure* record_event(Device* device, uintptr_t stream, void** stream_event) noexcept nogil:
    cdef Context context
    cdef Failure* failure = enter_stream(device, <Stream>stream)
    if failure == NULL:
        failure = record(<Stream>stream, stream_event)
        cu.CtxPopCurrent(&context)  # the thread may be the user's, so it gets its own context back
    return failure


cdef Failure* record_fence(Device* device, uintptr_t stream, void** stream_event) noexcept nogil:
    if stream:
        return record_event(device, stream, stream_event)
    # Any call on the default stream spoils a capture on a blocking stream, and one may begin after any check.
    # A blocking stream of our own follows the default one's work, and is tied to no other.
    cdef Card* card = <Card*>device
    cdef Stream created = card.behind_default
    cdef int error = bind(device)
    if created == NULL and not error:
        error = cu.StreamCreate(&created, STREAM_DEFAULT)
    if error:
        return failure_of("cuStreamCreate", error)
    card.behind_default = created
    return record(created, stream_event)


cdef Failure* order_stream(Device* device, uintptr_t stream, void* stream_event) noexcept nogil:
    cdef Context context
    cdef Failure* failure = enter_stream(device, <Stream>stream)
    if failure == NULL:
        failure = failure_of("cuStreamWaitEvent", cu.StreamWaitEvent(<Stream>stream, <Event>stream_event, 0))
        cu.CtxPopCurrent(&context)
    return failure


cdef Failure* poll(Device* device, void* stream_event, bint* passed) noexcept nogil:
    cdef int error = bind(device) or cu.EventQuery(<Event>stream_event)
    passed[0] = error == 0
    return stream_failure("cuEventQuery", 0 if error == ERROR_NOT_READY else error)


cdef void drop_event(Device* device, void* stream_event) noexcept nogil:
    cu.EventDestroy(<Event>stream_event)


cdef Failure* fence(Device* device) noexcept nogil:
    cdef int error = bind(device) or cu.CtxSynchronize()
    while error == ERROR_STREAM_CAPTURE_UNSUPPORTED:  # giving up would free blocks that kernels still use
        usleep(CAPTURE_PAUSE)
        error = cu.CtxSynchronize()
    return failure_of("cuCtxSynchronize", error)


cdef void destroy(Device* device) noexcept nogil:
    # The context stays retained. The last release would reset it while other libraries may be using it.
    cdef Card* card = <Card*>device
    cdef size_t slot
    for slot in range(<size_t>SHARED_STREAMS):
        if card.streams[slot].load():
            cu.StreamDestroy(<Stream>card.streams[slot].load())
    if card.behind_default != NULL:
        cu.StreamDestroy(card.behind_default)
    del card


def describe_devices():
    """The model and the bytes of memory of each card."""
    global cu
    cdef Api* started = start_driver()
    if cu == NULL:  # set only once, since workers read it without a lock
        cu = started
    cdef int index, number, count
    cdef char model[256]
    cdef size_t capacity
    check("cuDeviceGetCount", cu.DeviceGetCount(&count))
    cards = []
    for index in range(count):
        check("cuDeviceGet", cu.DeviceGet(&number, index))
        check("cuDeviceGetName", cu.DeviceGetName(model, sizeof(model), number))
        check("cuDeviceTotalMem", cu.DeviceTotalMem(&capacity, number))
        cards.append(((<bytes>model).decode(errors="replace"), capacity))
    return cards


def open_device(int index):
    cdef size_t capacity = describe_devices()[index][1]
    cdef Context context = NULL
    cdef int number, error
    check("cuDeviceGet", cu.DeviceGet(&number, index))
    with nogil:
        error = cu.DevicePrimaryCtxRetain(&context, number)
    check("cuDevicePrimaryCtxRetain", error)

    cdef Card* card = new Card()
    card.context = context
    card.name = f"cuda:{index}".encode()
    card.pointers = card.concurrent_queues = True
    card.capacity = capacity
    card.dlpack_type = DLPACK_CUDA
    card.dlpack_id = index
    card.allocate = allocate
    card.release = release
    card.open_queue = open_queue
    card.close_queue = close_queue
    card.upload = upload
    card.download = download
    card.copy = copy
    card.fill = fill
    card.finish = finish
    card.load_kernel = load_kernel
    card.launch = launch
    card.record_event = record_event
    card.record_fence = record_fence
    card.poll = poll
    card.drop_event = drop_event
    card.fence = fence
    card.follow_event = follow_event
    card.order_stream = order_stream
    card.destroy = destroy
    return as_backend(card)
