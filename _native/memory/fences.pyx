"""Keeps a released block out of its pool until the kernels that another library queued on it have run.

A *fence* is an event on each stream that the block was lent on. Waiting for the whole device would need no
list of streams, but it spoils any graph that is being captured, so it is only for a stream that the driver
rejects. A fence lasts as long as other people's kernels, so fences have a thread of their own.
"""

from libc.stdint cimport uintptr_t
from libcpp.vector cimport vector

from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport BAD_VALUE, DEVICE_LOST, Failure
from aiotensor._native.core.graph cimport advance, advance_and_unlock, note_if_lost
from aiotensor._native.core.threads cimport lock, now, sleep, start_thread, stopping
from aiotensor._native.devices.device cimport Device
from aiotensor._native.memory.accounts cimport Buffer, StreamUse
from aiotensor._native.memory.buffers cimport dispose, release_borrowed, release_memory, serve

# The pause between polls grows with the wait, so that a long kernel costs little.
cdef double SHORTEST_PAUSE = 20e-6
cdef double LONGEST_PAUSE = 1e-3


cdef cppclass StreamFence:
    uintptr_t stream
    vector[Buffer*] buffers
    void* event  # NULL until it could be recorded
    bint passed
    Failure* failure


cdef void start_fencer(Memory* memory) noexcept nogil:
    if memory.behind_streams.empty() or memory.fencer_running:
        return
    cdef Failure* failure = start_thread("at-fence", run_fencer, memory, &memory.fencer_wakeup)
    memory.fencer_running = failure == NULL
    memory.references += failure == NULL
    drop_failure(failure)


cdef void add_to_fence(vector[StreamFence*]& fences, Buffer* buffer) noexcept nogil:
    cdef StreamUse use = buffer.streams.back()
    cdef StreamFence* fence
    for fence in fences:
        if fence.event == NULL and use.event == NULL and fence.stream == use.stream:
            fence.buffers.push_back(buffer)
            return
    fence = new StreamFence()
    fence.stream = use.stream
    fence.event = use.event
    fence.buffers.push_back(buffer)
    fences.push_back(fence)


cdef void poll(Device* device, StreamFence* fence) noexcept nogil:
    # Runs without the lock.
    cdef Failure* failure = NULL
    if fence.event == NULL:
        failure = device.record_fence(device, fence.stream, &fence.event)
    if failure == NULL:
        failure = device.poll(device, fence.event, &fence.passed)
    if fence.event != NULL and (fence.passed or failure != NULL):
        device.drop_event(device, fence.event)
        fence.event = NULL
    if failure == NULL or failure.kind == DEVICE_LOST:
        fence.failure = failure
        return
    if failure.kind != BAD_VALUE:  # or else a capture was in the way, and it will end
        fence.failure = device.fence(device)
        fence.passed = True
    del failure


cdef void end_fence(Memory* memory, StreamFence* fence) noexcept nogil:
    drop_failure(note_if_lost(&memory.pending, fence.failure))
    memory.unfenced -= fence.buffers.size()
    for buffer in fence.buffers:
        release_borrowed(buffer.streams.back().owner)
        buffer.streams.pop_back()
        dispose(buffer)
    del fence


cdef void run_fencer(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    cdef vector[StreamFence*] fences, polled
    cdef double pause, newest = 0
    while not (memory.behind_streams.empty() and fences.empty() or stopping()):
        if memory.behind_streams.empty():
            pause = min(max((now() - newest) / 16, SHORTEST_PAUSE), LONGEST_PAUSE)
            sleep(&memory.fencer_wakeup, pause)
        for buffer in memory.behind_streams:
            add_to_fence(fences, buffer)
            newest = now()
        memory.behind_streams.clear()
        advance_and_unlock()
        for fence in fences:
            poll(memory.device, fence)
        lock()
        polled.clear()
        polled.swap(fences)
        for fence in polled:
            if fence.passed or fence.failure != NULL:
                end_fence(memory, fence)
            else:
                fences.push_back(fence)
        advance()
    memory.fencer_running = False
    serve(memory)
    memory.wake_pool_thread(memory)
    advance()
    release_memory(memory)
