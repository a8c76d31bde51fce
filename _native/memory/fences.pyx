"""Keeps a released block out of its pool until the kernels that another library queued on it have run.

If that library may have used any stream, the fence is the whole device's, which spoils a graph capture that
is under way. If its streams are known, an event on each is enough. Either lasts as long as other people's
kernels, so each kind has a thread of its own.
"""

from libc.stdint cimport uintptr_t
from libcpp.vector cimport vector

from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport BAD_VALUE, DEVICE_LOST, Failure
from aiotensor._native.core.graph cimport advance, advance_and_unlock, note_if_lost
from aiotensor._native.core.threads cimport Condition, Routine, lock, now, sleep, start_thread, stopping
from aiotensor._native.devices.device cimport Device
from aiotensor._native.memory.accounts cimport Buffer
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


cdef bint start(Memory* memory, Routine routine, Condition* wakeup) noexcept nogil:
    cdef Failure* failure = start_thread("at-fence", routine, memory, wakeup)
    memory.references += failure == NULL
    drop_failure(failure)
    return failure == NULL


cdef void start_fencers(Memory* memory) noexcept nogil:
    if not memory.quarantine.empty() and not memory.fencer_running:
        memory.fencer_running = start(memory, fence_device, NULL)
    if not memory.behind_streams.empty() and not memory.stream_fencer_running:
        memory.stream_fencer_running = start(memory, fence_streams, &memory.stream_fencer_wakeup)


cdef void leave(Memory* memory) noexcept nogil:
    serve(memory)
    memory.wake_pool_thread(memory)
    advance()
    release_memory(memory)


cdef void fence_device(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    cdef vector[Buffer*] batch
    cdef Failure* failure
    while not memory.quarantine.empty() and not stopping():
        batch.swap(memory.quarantine)
        advance_and_unlock()
        failure = memory.device.fence(memory.device)
        lock()
        drop_failure(note_if_lost(&memory.pending, failure))
        memory.unfenced -= batch.size()
        for buffer in batch:
            buffer.needs_device_fence = False
            while not buffer.streams.empty():
                forget_last_stream(buffer)
            dispose(buffer)
        batch.clear()
    memory.fencer_running = False
    leave(memory)


# Streams

cdef void forget_last_stream(Buffer* buffer) noexcept nogil:
    release_borrowed(buffer.streams.back().owner)
    buffer.streams.pop_back()


cdef void add_to_fence(vector[StreamFence*]& fences, Buffer* buffer) noexcept nogil:
    cdef StreamFence* fence
    for fence in fences:
        if fence.event == NULL and fence.stream == buffer.streams.back().stream:
            fence.buffers.push_back(buffer)
            return
    fence = new StreamFence()
    fence.stream = buffer.streams.back().stream
    fence.buffers.push_back(buffer)
    fences.push_back(fence)


cdef void poll(Device* device, StreamFence* fence) noexcept nogil:
    # Runs without the lock.
    if fence.event == NULL:
        fence.failure = device.record_event(device, fence.stream, &fence.event)
    if fence.failure != NULL and fence.failure.kind == BAD_VALUE:  # the stream is capturing, which will end
        del fence.failure
        fence.failure = NULL
    elif fence.failure == NULL:
        fence.failure = device.poll(device, fence.event, &fence.passed)
        if fence.passed or fence.failure != NULL:
            device.drop_event(device, fence.event)


cdef void end_fence(Memory* memory, StreamFence* fence) noexcept nogil:
    cdef bint is_in_doubt = fence.failure != NULL and fence.failure.kind != DEVICE_LOST
    if fence.failure != NULL:
        fence.failure.seen = is_in_doubt  # the device's fence makes up for it
        drop_failure(note_if_lost(&memory.pending, fence.failure))
    memory.unfenced -= fence.buffers.size()
    for buffer in fence.buffers:
        buffer.needs_device_fence = is_in_doubt
        forget_last_stream(buffer)
        dispose(buffer)
    del fence


cdef void fence_streams(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    cdef vector[StreamFence*] fences, polled
    cdef double pause, newest = 0
    while not (memory.behind_streams.empty() and fences.empty() or stopping()):
        if memory.behind_streams.empty():
            pause = min(max((now() - newest) / 16, SHORTEST_PAUSE), LONGEST_PAUSE)
            sleep(&memory.stream_fencer_wakeup, pause)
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
    memory.stream_fencer_running = False
    leave(memory)
