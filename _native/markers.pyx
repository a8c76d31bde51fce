"""Watches points in other libraries' streams. It polls, because a blocking wait could watch only one."""

from aiotensor._native.devices.device cimport Device
from aiotensor._native.failure cimport Failure
from aiotensor._native.graph cimport (
    STREAM,
    advance,
    advance_and_unlock,
    enrol,
    note_if_lost,
    resolve,
    satisfy,
)
from aiotensor._native.threads cimport lock, now, sleep, start_thread, stopping

# The pause grows with the wait, so a marker is seen at most a sixteenth late and a long kernel costs little.
cdef double SHORTEST_PAUSE = 10e-6
cdef double LONGEST_PAUSE = 1e-3


cdef Node* await_marker(Markers* markers, void* handle) noexcept nogil:
    cdef Node* node = new Node()
    enrol(node, markers.lanes.agenda, "stream", True)
    node.role = STREAM
    cdef Failure* failure = NULL
    if not markers.running:
        failure = start_thread("at-streams", watch, markers, &markers.bell)
    if failure != NULL:
        markers.lanes.device.drop_marker(markers.lanes.device, handle)
        resolve(node, failure)
        return node
    markers.running = True
    markers.arrived.push_back(Marker(node, handle))
    markers.bell.notify_one()
    return node


cdef void close_markers(Markers* markers, Node* closing) noexcept nogil:
    closing.unmet += markers.running
    markers.bell.notify_one()


cdef void poll_all(Lanes* lanes, vector[Marker]& watched) noexcept nogil:
    # Runs without the lock.
    cdef Device* device = lanes.device
    cdef vector[Marker] polled
    cdef Failure* failure
    cdef bint passed
    polled.swap(watched)
    for marker in polled:
        passed = False
        failure = device.poll(device, marker.handle, &passed)
        if failure == NULL and not passed:
            watched.push_back(marker)
            continue
        device.drop_marker(device, marker.handle)
        lock()
        note_if_lost(lanes.agenda, failure)
        resolve(marker.node, failure)
        advance_and_unlock()


cdef void watch(void* context) noexcept nogil:
    cdef Markers* markers = <Markers*>context
    cdef vector[Marker] watched
    cdef double newest = 0
    while not stopping() and markers.lanes.closing == NULL:
        if not markers.arrived.empty():
            watched.insert(watched.end(), markers.arrived.begin(), markers.arrived.end())
            markers.arrived.clear()
            newest = now()
        if watched.empty():
            sleep(&markers.bell, -1)
            continue
        advance_and_unlock()
        poll_all(markers.lanes, watched)
        lock()
        if markers.arrived.empty() and not watched.empty():
            sleep(&markers.bell, min(max((now() - newest) / 16, SHORTEST_PAUSE), LONGEST_PAUSE))
    if not stopping():
        satisfy(markers.lanes.closing)
    advance()
