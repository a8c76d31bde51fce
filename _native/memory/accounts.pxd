# The state that the modules of memory/ share: buffers, requests for them, and the two budgets of a runtime.

from cpython.object cimport PyObject
from cython.operator cimport dereference
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.deque cimport deque
from libcpp.map cimport map as ordered_map
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from aiotensor._native.core.graph cimport Node, PendingNodes
from aiotensor._native.core.threads cimport Condition, now
from aiotensor._native.devices.device cimport Address, Device, Side
from aiotensor._native.memory.ledger cimport Entry, Ledger
from aiotensor._native.memory.slab_allocator cimport Block, Pool


cdef extern from "<pthread.h>" nogil:
    unsigned long this_thread "pthread_self"()

cdef cppclass Memory
cdef cppclass AllocationRequest
ctypedef AllocationRequest* RequestPointer


cdef enum:
    # The one timer of the rule for memory. A waiter's claim on memory that is not sure to come back lapses
    # after this long without progress.
    CLAIM_MILLISECONDS = 500


cdef enum Outlook:
    # Whether a buffer comes back when the calls that use it have ended, from the surest to the least sure.
    CERTAIN = 1
    LIKELY = 2  # unless an export outlives those calls, or the move that gives it up fails
    UNLIKELY = 3  # only exports hold it, though those may go with a call that borrowed them
    OWNED = 0  # no: its storage still has it


cdef struct StreamUse:
    uintptr_t stream
    PyObject* owner  # keeps the stream from being destroyed
    void* event  # if not NULL, its use ended at this point, and the stream may be gone


cdef cppclass Buffer:
    # One copy of one storage. Whatever can touch its bytes holds a reference; the last one frees them.
    Memory* memory
    Side side  # where the bytes really are: always the host on a unified device
    size_t nbytes
    uint64_t tensor_id
    bint present  # `address` is valid
    Address address
    Block* block
    PyObject* owner  # of wrapped memory
    AllocationRequest* request  # the pending request for it
    size_t references
    size_t exports
    size_t leases  # whose blocks are running; each accounts for one export
    vector[StreamUse] streams  # whose work must end before its block is reused
    void* visitor  # the job that last listed it

    uint64_t last_use  # the sequence of the latest call that uses it
    Outlook outlook
    bint may_stay  # its storage takes it back if a move fails
    Entry* forecast_entry  # unless it is OWNED
    Entry* passer_entry  # if it was granted ahead of a waiter
    uintptr_t caller  # who asked for it, in that case
    bint is_kept  # and that caller has not given it up


cdef struct Needs:
    size_t nbytes[2]


cdef cppclass AllocationRequest(Node):
    # A request for memory that could not be met inside the call. It is `held` while it is a waiter.
    Memory* memory
    vector[Buffer*] buffers
    Needs needs
    uint64_t turn  # the sequence of the operation that asked
    double since
    double last_expected  # when memory was last seen to be on its way, behind running work
    bint is_waiter
    bint refused  # within the limit, but the driver had nothing to give
    bint deferred  # its operation follows one that waits for memory, so it would only hold this idle

    Entry* forecast_entries[2]
    int filed_under  # the side whose `sizes` and `passers` list it: the one that it last lacked
    Entry* size_entry
    Entry* claim_entry


cdef cppclass Budget:
    # One side's limit, the pool under it, and those who wait for it.
    Pool pool
    size_t limit
    size_t in_use
    size_t peak
    double last_return  # kept only while somebody waits
    ordered_map[uint64_t, RequestPointer] waiting  # by turn
    ordered_map[uint64_t, RequestPointer] refused  # those of them that wait for the driver
    Ledger forecast  # waiters take from the total, and buffers on their way back add to it
    size_t bytes_by_outlook[4]  # of the buffers in `forecast`
    Ledger sizes  # waiters, each with its need as its value
    Ledger passers  # buffers that were granted ahead of a waiter, and the waiters among them
    double next_sweep  # for idle cache; 0 if none is planned


cdef struct Holdings:
    # One caller's passers.
    size_t count
    size_t kept
    uint64_t last_use  # of those that it has given up


cdef cppclass Priority:
    # The waiter that later requests may not pass. See starvation.pyx.
    AllocationRequest* claimant
    uint64_t newest_passer  # the turn of the last buffer that it waits for
    double last_progress
    bint excuses  # callers who have passers may go on
    unordered_map[uintptr_t, Holdings] holdings


cdef cppclass Memory:
    # The two pools of a runtime. It outlives the runtime for as long as an export does.
    Device* device
    PendingNodes pending
    Budget budgets[2]
    Priority priority
    double timeout  # negative: none
    int generation
    size_t references
    bint closed

    deque[RequestPointer] growing  # within the limits, and waiting for the pool thread to make room
    vector[Buffer*] behind_streams  # waiting for an event on the last of their streams
    size_t unfenced  # those, and the ones whose wait has begun
    size_t exports
    size_t unreleased  # borrowed objects that Python has yet to drop, and that may hold one of those
    double last_progress  # when a call before every waiter was last running, or left an export behind
    vector[Node*] trims
    Condition wakeup
    double next_review  # of the waiters
    uint64_t last_retried  # the turn of a refused request
    bint purging  # some free blocks are out of the pool for a moment
    bint pool_thread_running
    bint fencer_running
    Condition fencer_wakeup
    void (*wake_pool_thread)(Memory*) noexcept nogil  # which starts it, if need be


cdef inline double intervals_since(double time) noexcept nogil:
    return (now() - time) * 1000 / <int>CLAIM_MILLISECONDS


cdef inline size_t available(Budget* budget) noexcept nogil:
    return budget.limit - budget.in_use


cdef inline bint fits(Budget* budget, size_t nbytes) noexcept nogil:
    return nbytes <= available(budget)


cdef inline bint all_fits(Memory* memory, Needs needs) noexcept nogil:
    return fits(&memory.budgets[0], needs.nbytes[0]) and fits(&memory.budgets[1], needs.nbytes[1])


cdef inline bint has_waiters(Memory* memory) noexcept nogil:
    return not (memory.budgets[0].waiting.empty() and memory.budgets[1].waiting.empty())


cdef inline AllocationRequest* oldest_waiter(Budget* budget) noexcept nogil:
    if budget.waiting.empty():
        return NULL
    return dereference(budget.waiting.begin()).second


cdef inline AllocationRequest* oldest_of_all(Memory* memory) noexcept nogil:
    cdef AllocationRequest* host = oldest_waiter(&memory.budgets[0])
    cdef AllocationRequest* device = oldest_waiter(&memory.budgets[1])
    return host if device == NULL or host != NULL and host.turn < device.turn else device
