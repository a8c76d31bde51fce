"""Watches points in other libraries' streams. It polls, because a blocking wait could watch only one."""

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.core.graph cimport (
    STREAM,
    advance,
    advance_and_unlock,
    mark_queued,
    note_if_lost,
    register_node,
    release_weak,
    resolve,
    retain_weak,
    satisfy,
)
from aiotensor._native.core.threads cimport lock, now, sleep, start_thread, stopping
from aiotensor._native.devices.device cimport Device

# The pause grows with the wait, so an event is seen at most a sixteenth late and a long kernel costs little.
cdef double SHORTEST_PAUSE = 10e-6
cdef double LONGEST_PAUSE = 1e-3


cdef void destroy_point(Node* node) noexcept nogil:
    cdef StreamPoint* point = <StreamPoint*>node
    del point


cdef Node* await_stream_event(StreamWatcher* watcher, void* handle) noexcept nogil:
    cdef StreamPoint* point = new StreamPoint()
    register_node(point, watcher.lanes.pending, "stream", True)
    point.role = STREAM
    point.destroy = destroy_point
    point.handle = handle
    cdef Failure* failure = NULL
    if not watcher.running:
        failure = start_thread("at-streams", watch, watcher, &watcher.wakeup)
    if failure != NULL:
        watcher.lanes.device.drop_event(watcher.lanes.device, handle)
        resolve(point, failure)
        return point
    watcher.running = True
    mark_queued(point, point)
    watcher.arrived.push_back(<StreamPoint*>retain_weak(point))
    poll_soon(watcher)
    return point


cdef void poll_soon(StreamWatcher* watcher) noexcept nogil:
    watcher.has_news = True
    watcher.wakeup.notify_one()


cdef void close_watcher(StreamWatcher* watcher, Node* closing) noexcept nogil:
    closing.unmet += watcher.running
    watcher.wakeup.notify_one()


cdef void borrow_points(Node* node, vector[StreamPoint*]& points) noexcept nogil:
    for point in node.points_ahead:
        if point.unmet and (points.empty() or points.back() != point):
            (<StreamPoint*>point).borrowers += 1
            points.push_back(<StreamPoint*>point)


cdef void return_points(vector[StreamPoint*]& points) noexcept nogil:
    for point in points:
        point.borrowers -= 1
    points.clear()


cdef bint poll(Lanes* lanes, StreamPoint* point) noexcept nogil:
    """Whether it is finished with. Runs without the lock; only this thread ends a point."""
    cdef Device* device = lanes.device
    cdef bint passed = point.ended.load()
    cdef Failure* failure = NULL
    if not passed:
        failure = device.poll(device, point.handle, &passed)
    if failure == NULL and not passed:
        return False
    lock()
    resolve(point, note_if_lost(lanes.pending, failure))
    cdef bint is_borrowed = point.borrowers != 0
    cdef void* handle = point.handle
    if not is_borrowed:
        release_weak(point)
    advance_and_unlock()
    if not is_borrowed:
        device.drop_event(device, handle)
    return not is_borrowed


cdef void watch(void* context) noexcept nogil:
    cdef StreamWatcher* watcher = <StreamWatcher*>context
    cdef vector[StreamPoint*] watched, polled
    cdef double newest = 0
    while not stopping() and not (watcher.lanes.closing != NULL and watched.empty()):
        if watcher.has_news:
            watched.insert(watched.end(), watcher.arrived.begin(), watcher.arrived.end())
            watcher.arrived.clear()
            watcher.has_news = False
            newest = now()
        if watched.empty():
            sleep(&watcher.wakeup, -1)
            continue
        advance_and_unlock()
        polled.clear()
        polled.swap(watched)
        for point in polled:
            if not poll(watcher.lanes, point):
                watched.push_back(point)
        lock()
        if not watcher.has_news and not watched.empty():
            sleep(&watcher.wakeup, min(max((now() - newest) / 16, SHORTEST_PAUSE), LONGEST_PAUSE))
    if not stopping():
        satisfy(watcher.lanes.closing)
    advance()
