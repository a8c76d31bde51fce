"""The "opencl:N" devices. An address is a buffer and an offset: sub-buffers would have to be aligned."""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from libcpp.string cimport string, to_string
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport DEVICE_FAULT, DEVICE_LOST, OUT_OF_MEMORY, Failure, new_failure
from aiotensor._native.devices.cpu cimport map_pages, unmap_pages
from aiotensor._native.devices.device cimport (
    DEVICE,
    HOST,
    Address,
    Device,
    Launch,
    QueueKind,
    Region,
    Side,
    as_backend,
    threads_for,
)
from aiotensor._native.devices.opencl_driver cimport (
    COMPLETE,
    EVENT_COMMAND_EXECUTION_STATUS,
    MAP_FAILURE,
    MAP_READ,
    MAP_WRITE,
    MEM_ALLOC_HOST_PTR,
    MEM_READ_WRITE,
    MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED,
    OUT_OF_RESOURCES,
    PROGRAM_BUILD_LOG,
    Api,
    CommandQueue,
    Event,
    Hardware,
    Kernel,
    Mem,
    Program,
    check,
    describe_hardware,
    failure_of,
    open_hardware,
    start_driver,
)


cdef extern from "devices/kernel_text.h" nogil:
    """
    EMBED_TEXT(kernel_text, "devices/kernel_source.h");
    """
    const char* kernel_text

cdef enum:
    DLPACK_OPENCL = 4
    WORTH_STARTING = 256 << 10  # smaller uploads wait for `finish`, and go to the device together
    WIDEST = 16
    GROUP = 64  # threads; always the same, since a driver may compile the kernel again for each size
    MOST_LOG = 1000  # characters of a compiler's complaint

cdef Api* cl = NULL


cdef cppclass Card(Device):
    Hardware* hardware
    # All workers share it. Tensors share buffers, and OpenCL does not define what becomes of a buffer that
    # one queue writes while another uses it (appendix A of the specification).
    CommandQueue commands
    CommandQueue chores  # for buffers that nothing else uses yet, or any longer


cdef cppclass Queue:
    Card* card
    CommandQueue commands
    Kernel kernel  # its own, because setting arguments is not thread-safe
    vector[Event] events  # only its event tells that a command has failed


# Memory

cdef Failure* too_large(size_t nbytes, size_t largest) noexcept nogil:
    cdef string message = string("a buffer of ").append(to_string(nbytes))
    message.append(" bytes is more than this OpenCL device gives in one piece (").append(to_string(largest))
    return new_failure(DEVICE_FAULT, message.append(" bytes); split the tensor"))


cdef Failure* allocate(Device* device, Side side, size_t nbytes, Region* region) noexcept nogil:
    cdef Card* card = <Card*>device
    if nbytes > card.hardware.largest_buffer:
        if side == DEVICE:
            return too_large(nbytes, card.hardware.largest_buffer)
        return map_pages(device, side, nbytes, region)  # not pinned, so transfers are slower

    cdef int error = 0
    cdef int flags = MEM_READ_WRITE | (MEM_ALLOC_HOST_PTR if side == HOST else 0)
    cdef Mem buffer = cl.CreateBuffer(card.hardware.context, flags, nbytes, NULL, &error)
    cdef void* handle = buffer
    if error == 0 and side == HOST:  # mapping such a buffer is OpenCL's way to get pinned memory
        handle = cl.EnqueueMapBuffer(
            card.chores, buffer, True, MAP_READ | MAP_WRITE, 0, nbytes, 0, NULL, NULL, &error
        )
    elif error == 0:  # make the driver allocate now, or a later transfer could run out of memory
        error = cl.EnqueueMigrateMemObjects(
            card.chores, 1, &buffer, MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 0, NULL, NULL
        ) or cl.Finish(card.chores)
    if error == 0:
        region[0] = Region(handle, nbytes, buffer)
        return NULL
    if buffer != NULL:
        cl.ReleaseMemObject(buffer)
    cdef Failure* failure = failure_of("clCreateBuffer", error)
    if error == OUT_OF_RESOURCES or error == MAP_FAILURE:
        failure.kind = OUT_OF_MEMORY
    return failure


cdef void release(Device* device, Side side, Region* region) noexcept nogil:
    cdef Card* card = <Card*>device
    if region.nbytes > card.hardware.largest_buffer:
        unmap_pages(device, side, region)
        return
    if side == HOST:
        cl.EnqueueUnmapMemObject(card.chores, <Mem>region.token, region.handle, 0, NULL, NULL)
        cl.Finish(card.chores)
    cl.ReleaseMemObject(<Mem>region.token)


# Queues

cdef Failure* open_queue(Device* device, QueueKind kind, void** opened) noexcept nogil:
    cdef Queue* queue = new Queue()
    queue.card = <Card*>device
    queue.commands = queue.card.commands
    opened[0] = queue
    return NULL


cdef void close_queue(Device* device, void* opened) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    if queue.kernel != NULL:
        cl.ReleaseKernel(queue.kernel)
    del queue


cdef Event* next_event(Queue* queue) noexcept nogil:
    queue.events.resize(queue.events.size() + 1)  # it stays NULL if the command is refused
    return &queue.events.back()


cdef Failure* upload(void* opened, Address target, const char* source, size_t nbytes) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    cdef int error = cl.EnqueueWriteBuffer(
        queue.commands, <Mem>target.handle, False, target.offset, nbytes, source, 0, NULL, next_event(queue)
    )
    if error == 0 and nbytes >= WORTH_STARTING:  # so that it crosses while the next piece is staged
        error = cl.Flush(queue.commands)
    return failure_of("clEnqueueWriteBuffer", error)


cdef Failure* download(void* opened, char* target, Address source, size_t nbytes) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    cdef int error = cl.EnqueueReadBuffer(
        queue.commands, <Mem>source.handle, False, source.offset, nbytes, target, 0, NULL, next_event(queue)
    )
    return failure_of("clEnqueueReadBuffer", error)


cdef Failure* copy(void* opened, Address target, Address source, size_t nbytes) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    cdef int error = cl.EnqueueCopyBuffer(
        queue.commands, <Mem>source.handle, <Mem>target.handle, source.offset, target.offset, nbytes, 0, NULL,
        next_event(queue),
    )
    return failure_of("clEnqueueCopyBuffer", error)


cdef int fill_aligned(
    Queue* queue, void* buffer, size_t offset, size_t nbytes, const char* pattern, size_t width
) noexcept nogil:
    if nbytes == 0:
        return 0
    return cl.EnqueueFillBuffer(
        queue.commands, <Mem>buffer, pattern, width, offset, nbytes, 0, NULL, next_event(queue)
    )


cdef Failure* fill(
    void* opened, Address target, size_t nbytes, const char* pattern, size_t width
) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    cdef size_t start = target.offset, half = width // 2
    if start % width == 0:
        return failure_of(
            "clEnqueueFillBuffer", fill_aligned(queue, target.handle, start, nbytes, pattern, width)
        )
    # OpenCL needs a fill aligned to its pattern's width. Fill half an element at each end, and the aligned
    # middle with the pattern's halves swapped.
    cdef char swapped[WIDEST]
    memcpy(swapped, pattern + half, half)
    memcpy(swapped + half, pattern, half)
    cdef int error = (
        fill_aligned(queue, target.handle, start, half, pattern, half)
        or fill_aligned(queue, target.handle, start + half, nbytes - width, swapped, width)
        or fill_aligned(queue, target.handle, start + nbytes - half, half, swapped, half)
    )
    return failure_of("clEnqueueFillBuffer", error)


cdef string build_log(Program program, Hardware* hardware) noexcept nogil:
    cdef string log
    cdef size_t nbytes = 0
    cl.GetProgramBuildInfo(program, hardware.id, PROGRAM_BUILD_LOG, 0, NULL, &nbytes)
    log.resize(nbytes + 1)
    cl.GetProgramBuildInfo(program, hardware.id, PROGRAM_BUILD_LOG, nbytes, &log[0], NULL)
    return string(log.c_str()).substr(0, MOST_LOG)


cdef Failure* load_kernel(Device* device) noexcept nogil:
    cdef Hardware* hardware = (<Card*>device).hardware
    cdef const char* text = kernel_text
    cdef int error = 0
    cdef Program program = cl.CreateProgramWithSource(hardware.context, 1, &text, NULL, &error)
    if error:
        return failure_of("clCreateProgramWithSource", error)
    error = cl.BuildProgram(program, 1, &hardware.id, "-w", NULL, NULL)
    cdef Failure* failure = failure_of("clBuildProgram", error)
    if failure == NULL:
        device.kernel.loaded = program
    else:
        failure.message.append(". ").append(build_log(program, hardware))
        cl.ReleaseProgram(program)
    return failure


cdef Failure* launch(void* opened, void* target, void* source, void* table, Launch* work) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    cdef size_t threads = threads_for(work[0]), group = GROUP
    cdef int error = 0
    if queue.kernel == NULL:
        queue.kernel = cl.CreateKernel(<Program>queue.card.kernel.loaded, "transform", &error)
    error = (
        error
        or cl.SetKernelArg(queue.kernel, 0, sizeof(target), &target)
        or cl.SetKernelArg(queue.kernel, 1, sizeof(source), &source)
        or cl.SetKernelArg(queue.kernel, 2, sizeof(table), &table)
        or cl.SetKernelArg(queue.kernel, 3, sizeof(Launch), work)
        or cl.EnqueueNDRangeKernel(
            queue.commands, queue.kernel, 1, NULL, &threads, &group, 0, NULL, next_event(queue)
        )
    )
    return failure_of("clEnqueueNDRangeKernel", error)


cdef int status_of(Event event) noexcept nogil:
    """COMPLETE, more if it has yet to end, and an error code if it failed."""
    cdef int status = COMPLETE
    return cl.GetEventInfo(event, EVENT_COMMAND_EXECUTION_STATUS, sizeof(status), &status, NULL) or status


cdef Failure* finish(void* opened) noexcept nogil:
    cdef Queue* queue = <Queue*>opened
    while not queue.events.empty() and queue.events.back() == NULL:
        queue.events.pop_back()
    # Not clFinish, which might also wait for what other workers queue meanwhile.
    cdef int error = 0 if queue.events.empty() else cl.WaitForEvents(1, &queue.events.back())
    if error:
        cl.Finish(queue.commands)
    for event in queue.events:
        if event != NULL:
            error = error or min(status_of(event), 0)
            cl.ReleaseEvent(event)
    queue.events.clear()
    cdef Failure* failure = failure_of("a command on the device", error)
    if failure != NULL:
        failure.kind = DEVICE_LOST
        failure.message.append(". OpenCL promises nothing of a context after that: the process must restart")
    return failure


# Other libraries' work

cdef Failure* record_event(Device* device, uintptr_t stream, void** stream_event) noexcept nogil:
    cdef CommandQueue commands = <CommandQueue>stream if stream else (<Card*>device).hardware.default_queue
    cdef Event event = NULL
    # A driver need not start a command until its queue is flushed.
    cdef int error = cl.EnqueueMarkerWithWaitList(commands, 0, NULL, &event) or cl.Flush(commands)
    if error == 0:
        stream_event[0] = event
    elif event != NULL:
        cl.ReleaseEvent(event)
    return failure_of("clEnqueueMarkerWithWaitList", error)


cdef Failure* poll(Device* device, void* stream_event, bint* passed) noexcept nogil:
    cdef int status = status_of(<Event>stream_event)
    passed[0] = status == COMPLETE
    return failure_of("a command on the user's queue", min(status, 0))


cdef void drop_event(Device* device, void* stream_event) noexcept nogil:
    cl.ReleaseEvent(<Event>stream_event)


cdef Failure* fence(Device* device) noexcept nogil:
    # OpenCL cannot wait for a whole context. Work on any other queue needs a lease that names it.
    cdef void* stream_event = NULL
    cdef Failure* failure = record_event(device, 0, &stream_event)
    if failure != NULL:
        return failure
    cdef Event event = <Event>stream_event
    failure = failure_of("clWaitForEvents", cl.WaitForEvents(1, &event))
    cl.ReleaseEvent(event)
    return failure


cdef void destroy(Device* device) noexcept nogil:
    cdef Card* card = <Card*>device
    cl.ReleaseCommandQueue(card.commands)
    cl.ReleaseCommandQueue(card.chores)
    del card


def describe_devices():
    """The model and the bytes of memory of each device."""
    return describe_hardware()


def shared_handles(size_t index):
    """The `cl_context` of a device, and its default `cl_command_queue`. Both last as long as the process."""
    cdef Hardware* hardware = open_hardware(index)
    return <uintptr_t>hardware.context, <uintptr_t>hardware.default_queue


def open_device(size_t index):
    global cl
    cdef Api* started = start_driver()
    if cl == NULL:  # set only once, since workers read it without a lock
        cl = started
    cdef Hardware* hardware = open_hardware(index)
    cdef int error = 0
    cdef CommandQueue chores = cl.CreateCommandQueue(hardware.context, hardware.id, 0, &error)
    check("clCreateCommandQueue", error)
    cdef CommandQueue commands = cl.CreateCommandQueue(hardware.context, hardware.id, 0, &error)
    if error:
        cl.ReleaseCommandQueue(chores)
    check("clCreateCommandQueue", error)

    cdef Card* card = new Card()
    card.hardware = hardware
    card.commands = commands
    card.chores = chores
    card.name = f"opencl:{index}".encode()
    card.capacity = hardware.capacity
    card.dlpack_type = DLPACK_OPENCL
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
    card.record_event = card.record_fence = record_event
    card.poll = poll
    card.drop_event = drop_event
    card.fence = fence
    card.destroy = destroy
    return as_backend(card)
