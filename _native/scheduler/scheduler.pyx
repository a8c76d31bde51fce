"""One runtime's native state: what every call checks first, and how it all shuts down."""

from libcpp.string cimport string, to_string

from aiotensor._native.core.failure cimport CLOSED, FORKED, OUT_OF_MEMORY, new_failure
from aiotensor._native.core.graph cimport (
    AS_OWN,
    ERRORS,
    ORDER,
    PendingNodes,
    depend,
    end,
    new_barrier,
    new_node,
    refuse,
    register_node,
    release,
    satisfy,
)
from aiotensor._native.core.heap cimport keep_reserve
from aiotensor._native.core.threads cimport generation, stopping
from aiotensor._native.executor.followers cimport close_followers, set_up_followers
from aiotensor._native.executor.lanes cimport close_lanes, release_operands, set_up_lanes
from aiotensor._native.executor.stream_events cimport close_watcher
from aiotensor._native.memory.buffers cimport release_memory, request_buffers, resume_requests, would_wait
from aiotensor._native.memory.oom cimport check_possible
from aiotensor._native.memory.pool_thread cimport new_memory, trim
from aiotensor._native.storage.coherence cimport give_up, review_evictions
from aiotensor._native.storage.storage cimport is_freed

cdef enum:
    # What the reserve of heap.pyx must cover, in bytes.
    RESERVE_PER_ITEM = 64  # for each tensor and pending job: the tables that list them grow by doubling
    RESERVE_PER_OPERAND = 1024  # steps, spans and edges
    OPERANDS_PER_CHECK = 1024


cdef Scheduler* new_scheduler(
    Device* device, size_t host_limit, size_t device_limit, double timeout, size_t workers, bint spins
) noexcept nogil:
    cdef Scheduler* scheduler = new Scheduler()
    scheduler.references = 1
    scheduler.memory = new_memory(device, host_limit, device_limit, timeout)
    scheduler.watcher.lanes = &scheduler.lanes
    set_up_lanes(&scheduler.lanes, device, &scheduler.memory.pending, workers, spins)
    set_up_followers(&scheduler.followers, &scheduler.watcher)
    return scheduler


cdef void release_scheduler(Scheduler* scheduler) noexcept nogil:
    scheduler.references -= 1
    if scheduler.references == 0:
        release(scheduler.closed)
        release_memory(scheduler.memory)
        del scheduler


cdef void drop_storage(Scheduler* scheduler, Storage* storage) noexcept nogil:
    if scheduler.storages.erase(storage):
        give_up(storage)


# Checks

cdef bint decline(Call* call, Failure* failure) noexcept nogil:
    failure.message = string(call.name).append(": ").append(failure.message)
    call.refusal = failure
    return False


cdef bint check_generation(Call* call, Memory* memory) noexcept nogil:
    if memory.generation == generation():
        return True
    return decline(call, new_failure(FORKED, b"the runtime was made before a fork; make a new one here"))


cdef bint check_running(Call* call) noexcept nogil:
    cdef Memory* memory = call.scheduler.memory
    if not check_generation(call, memory):
        return False
    if memory.pending.refusal != NULL:
        return decline(call, new_failure(memory.pending.refusal.kind, memory.pending.refusal.message))
    if stopping():
        return decline(call, new_failure(CLOSED, b"the interpreter is exiting"))
    return True


cdef bint check_reserve(Call* call) noexcept nogil:
    cdef size_t items = call.scheduler.storages.size() + call.scheduler.memory.pending.work.size()
    if keep_reserve(items * RESERVE_PER_ITEM + call.operands * RESERVE_PER_OPERAND):
        return True
    return decline(call, new_failure(
        OUT_OF_MEMORY,
        b"the process is out of memory, so nothing was queued. Free tensors, await pending work, "
        b"or raise the process's limit (ulimit -v)",
    ))


cdef bint check_open(Call* call) noexcept nogil:
    return check_running(call) and check_reserve(call)


cdef bint check_usable(Call* call, Storage* storage) noexcept nogil:
    call.operands += 1
    if call.operands % OPERANDS_PER_CHECK == 0 and not check_reserve(call):
        return False
    if not check_generation(call, storage.memory):  # a source may be another runtime's
        return False
    if not is_freed(storage) and storage.freeing == NULL:
        review_evictions(storage)
        return True
    cdef string message = string("tensor ").append(to_string(storage.id))
    message.append(" was freed" if storage.freeing != NULL else " belongs to a runtime that is closed")
    return decline(call, new_failure(CLOSED, message))


cdef bint admit(Call* call, Job* job) noexcept nogil:
    cdef Memory* memory = call.scheduler.memory
    call.refusal = check_possible(memory, call.name, job.buffers)
    if call.refusal == NULL and not (call.only_if_free and would_wait(memory, job.buffers)):
        register_node(job, &memory.pending, call.name, True)
        job.caller = call.caller
        for buffer in job.buffers:
            buffer.last_use = job.sequence
        return True
    release_operands(job)
    job.destroy(job)
    return False


cdef void follow_gates(Call* call, Node* node, int passes) noexcept nogil:
    cdef Node* proxy
    for gate in call.after:
        if gate.ended.load() or gate.pending == node.pending or gate.is_work:
            depend(node, gate, passes)
            continue
        # Another runtime's event may never be set, so closing this one needs a node of its own to fail.
        proxy = new_node(node.pending, gate.name)
        proxy.held = True
        depend(proxy, gate, ERRORS | AS_OWN)
        depend(node, proxy, passes)
        satisfy(proxy)
        release(proxy)


cdef void request_memory(Call* call, Job* job) noexcept nogil:
    cdef bint deferred = job.short_inputs and not call.only_if_free
    job.on_inputs_supplied = resume_job
    call.short_of_memory |= request_buffers(call.scheduler.memory, job.buffers, job, deferred)


cdef void resume_job(Node* job) noexcept nogil:
    resume_requests((<Job*>job).buffers)


# Closing: the work drains, then the threads leave, then the pools are handed back.

cdef cppclass Closing(Node):
    Scheduler* scheduler


cdef void follow_once(Node* node, Node* earlier) noexcept nogil:
    depend(node, earlier, ORDER)
    release(earlier)
    satisfy(node)


cdef void close_scheduler(Scheduler* scheduler) noexcept nogil:
    if scheduler.closed != NULL:
        return
    cdef PendingNodes* pending = &scheduler.memory.pending
    cdef Failure* failure = new_failure(CLOSED, b"the runtime is closed")
    failure.seen = True
    refuse(pending, failure)
    for storage in scheduler.storages:
        give_up(storage)
    scheduler.storages.clear()

    cdef Closing* closing = new Closing()
    register_node(closing, pending, "close", False)
    closing.scheduler = scheduler
    closing.on_ready = dismiss_threads
    closing.destroy = destroy_closing
    scheduler.closed = closing
    scheduler.references += 1
    follow_once(closing, new_barrier(pending, "close"))


cdef void dismiss_threads(Node* closing) noexcept nogil:
    cdef Scheduler* scheduler = (<Closing*>closing).scheduler
    closing.unmet = 1
    closing.on_ready = hand_back_pools
    close_lanes(&scheduler.lanes, closing)
    close_followers(&scheduler.followers, closing)
    close_watcher(&scheduler.watcher, closing)
    satisfy(closing)


cdef void hand_back_pools(Node* closing) noexcept nogil:
    cdef Memory* memory = (<Closing*>closing).scheduler.memory
    closing.unmet = 1
    closing.on_ready = finish_closing
    memory.closed = True
    follow_once(closing, trim(memory))


cdef void finish_closing(Node* closing) noexcept nogil:
    cdef Scheduler* scheduler = (<Closing*>closing).scheduler
    end(closing)
    release_scheduler(scheduler)


cdef void destroy_closing(Node* node) noexcept nogil:
    cdef Closing* closing = <Closing*>node
    del closing
