from libc.stdint cimport uint64_t, uintptr_t
from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.list cimport list as linked_list
from libcpp.vector cimport vector

from aiotensor._native.core.completion cimport Port
from aiotensor._native.core.failure cimport Failure


cdef enum:
    # What passes along an edge, besides the order.
    ORDER = 0
    ERRORS = 1  # the failure of the earlier node
    SUPPLY = 2  # its failure only if it did not deliver, and then the later node cannot run at all
    AS_OWN = 4  # with either: the later node reports that failure as the earlier one does
    QUEUED = 8  # the graph's own: the later node counts this edge in `unmet_queued`
    SHORT_OF_MEMORY = 16  # the graph's own: it counts this edge in `shortages`


cdef enum Role:
    # What a node stands for.
    JOIN  # it only waits for others
    OPERATION  # a Job
    LEASE  # a LeaseNode
    ALLOCATION  # an AllocationRequest
    USER_EVENT
    STREAM  # a point in another library's stream


cdef enum Trigger:
    # What a JOIN waits for besides other nodes.
    NOTHING_ELSE
    STATUS_CHANGE  # an `until`
    POOL_THREAD  # a trim


cdef enum TraceEvent:
    SUBMITTED
    DISPATCHED
    BEGAN  # a chunk of a job, or the block of a lease
    RAN  # a worker's chunk
    ENDING
    POOL_CHANGED  # it has no node

cdef cppclass Node
cdef cppclass PendingNodes
ctypedef Node* NodePointer
ctypedef void (*NodeHook)(Node*) noexcept nogil


cdef struct Edge:
    Node* node
    int passes


cdef struct Listener:
    Port* port
    uint64_t ticket


cdef cppclass Observer:
    # A tracer. It is called under the lock, and changes nothing. `worker` is NULL inside a call.
    void (*tell)(Observer*, TraceEvent, Node*, void* worker) noexcept nogil


cdef cppclass Node:
    # Something that ends once: an operation, an event, a request for memory, or a join of others.
    const char* name
    uint64_t sequence  # call order
    PendingNodes* pending
    linked_list[NodePointer].iterator entry
    bint is_work  # counts as pending, and `synchronize` waits for it

    size_t unmet  # what it still waits for
    bint held  # user code must end it (an event, a lease), or it waits at a limit; closing fails these
    bint withdrawn  # a cancelled lease, or its sync
    bint broken  # a node that it follows by a SUPPLY edge did not deliver
    bint delivered  # it did its work, which a sync may do even though it reports a failure
    atomic[bint] ended
    Failure* failure
    bint inherited  # the failure is another node's

    vector[Edge] dependents
    vector[Listener] listeners
    size_t sleepers  # Python threads that are blocked on it
    size_t total_refs
    size_t strong_refs  # the references through which somebody may yet see the failure

    Role role
    Trigger trigger
    uintptr_t caller  # the task or thread that submitted it, if it may need memory
    unsigned long thread  # the one that made a request for memory, or that is running a Python function
    const char* origin  # the line that submitted it, in asyncio's debug mode
    Node* blocker  # NULL except during a search for what something waits for

    # A node is *queued* once it waits only for a point in another library's stream. What follows such nodes
    # need not wait on the host, if its own stream is made to wait for those points.
    Node* stream_point  # not NULL if it is queued; a STREAM is its own
    size_t unmet_queued  # how many of `unmet` are queued; counted only while it has `on_queued`
    vector[NodePointer] points_ahead  # their points

    # A request that waits at a limit is *short of memory*, and so is all that follows it, until it has ended.
    size_t shortages  # how many of `unmet` are short; 1 in such a request
    size_t short_inputs  # how many of those are not requests

    NodeHook on_inputs_supplied  # runs when `short_inputs` falls to 0
    NodeHook on_queued  # runs when all that is unmet is queued
    NodeHook on_ready  # runs when nothing is unmet; if NULL, the node then ends
    NodeHook on_end
    NodeHook destroy


cdef cppclass PendingNodes:
    # The nodes of one runtime that have not ended.
    linked_list[NodePointer] work  # in call order
    linked_list[NodePointer] others
    deque[NodePointer] barriers
    size_t active  # jobs and allocations that threads are working on, or have queued
    Failure* refusal  # why new calls are refused: the runtime is closed, or its device lost
    Failure* lost  # why the device was lost
    void (*on_progress)(void*) noexcept nogil  # the oldest work has ended, or nothing is active
    void* context
    Observer* observer  # NULL unless it is being traced


# A new node has one reference, the caller's, and waits for one `satisfy`.
cdef void register_node(Node* node, PendingNodes* pending, const char* name, bint is_work) noexcept nogil
cdef Node* new_node(PendingNodes* pending, const char* name) noexcept nogil
cdef Node* new_barrier(PendingNodes* pending, const char* name) noexcept nogil
cdef bint all_ended_before(PendingNodes* pending, uint64_t sequence) noexcept nogil

cdef void depend(Node* node, Node* earlier, int passes) noexcept nogil
cdef void satisfy(Node* node) noexcept nogil
cdef void mark_queued(Node* node, Node* stream_point) noexcept nogil
# These take over the caller's reference to the failure. `resolve` waits for no dependency.
cdef void fail(Node* node, Failure* failure) noexcept nogil
cdef void resolve(Node* node, Failure* failure) noexcept nogil
cdef void refuse(PendingNodes* pending, Failure* failure) noexcept nogil
cdef void leave_active(PendingNodes* pending) noexcept nogil
# Takes what a driver call returned, and gives the failure to report. Every thread that touches a lost device
# gets an error of its own; all give way to the first, so that the loss has one cause and is logged only once.
cdef Failure* note_if_lost(PendingNodes* pending, Failure* failure) noexcept nogil

# `satisfy` and `resolve` only queue a node; hooks run in `advance`. So nothing changes under a planner.
cdef void advance() noexcept nogil
cdef void advance_and_unlock() noexcept nogil
cdef void end(Node* node) noexcept nogil

cdef void release(Node* node) noexcept nogil
cdef void release_weak(Node* node) noexcept nogil


cdef inline void observe(PendingNodes* pending, TraceEvent event, Node* node, void* worker) noexcept nogil:
    if pending.observer != NULL:
        pending.observer.tell(pending.observer, event, node, worker)


cdef inline Node* retain(Node* node) noexcept nogil:
    if node != NULL:
        node.total_refs += 1
        node.strong_refs += 1
    return node


cdef inline Node* retain_weak(Node* node) noexcept nogil:
    # Keeps the node but not its failure, which is logged as soon as nobody can see it.
    node.total_refs += 1
    return node
