from libcpp.vector cimport vector

from aiotensor._native.graph cimport Node
from aiotensor._native.lanes cimport Lanes
from aiotensor._native.threads cimport Condition


cdef struct Marker:
    Node* node
    void* handle


cdef cppclass Markers:
    Lanes* lanes
    vector[Marker] arrived
    Condition bell
    bint running


# A node that ends when the device has passed the marker, which it takes over.
cdef Node* await_marker(Markers* markers, void* handle) noexcept nogil
cdef void close_markers(Markers* markers, Node* closing) noexcept nogil
