from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport Side
from aiotensor._native.failure cimport Failure
from aiotensor._native.graph cimport Node
from aiotensor._native.lanes cimport Job
from aiotensor._native.scheduler cimport Call
from aiotensor._native.storage cimport Range, Span, Storage, Sync


cdef cppclass LeaseNode(Job):
    # An operation whose body is the user's block.
    Storage* storage
    Range range
    bint writes
    Node* opened  # ends when the block may begin, or cannot
    # What `withdraw_lease` needs, until the block has begun.
    Node* gates
    Sync* sync
    vector[Span] before
    size_t departures[2]
    bint places  # it is one of its storage's `placing_leases`, unless a sync has come since
    bint relied_on  # withdrawn, but later calls read what it was to write


cdef void submit_lease(Call* call, Storage* storage, Range range, Side side, bint writes) noexcept nogil
cdef void enter_lease(LeaseNode* lease) noexcept nogil
cdef void withdraw_lease(LeaseNode* lease) noexcept nogil
# Takes over `failure`. The lease ends after `marker`, if there is one.
cdef void leave_lease(LeaseNode* lease, Failure* failure, Node* marker) noexcept nogil
