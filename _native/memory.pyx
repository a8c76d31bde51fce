"""Buffers, the limits on them, and the order in which requests for them are granted."""

from cython.operator cimport dereference, preincrement
from libcpp.unordered_set cimport unordered_set

from aiotensor._native.devices.device cimport DEVICE, HOST
from aiotensor._native.failure cimport CLOSED, new_failure, share_failure
from aiotensor._native.graph cimport (
    AS_OWN,
    GRANT,
    POOL_CHANGED,
    SUPPLY,
    advance,
    all_ended_before,
    depend,
    enrol,
    observe,
    release,
    resolve,
)
from aiotensor._native.poison cimport poison, unpoison
from aiotensor._native.pool cimport add_slab, give_block, shed_slabs, slab_size, take_block
from aiotensor._native.releases cimport drop_failure, hasten_releases, release_later, releases_are_due
from aiotensor._native.threads cimport generation, now

ctypedef Memory* MemoryPointer

cdef unordered_set[MemoryPointer]* waited_for = new unordered_set[MemoryPointer]()


cdef void release_memory(Memory* memory) noexcept nogil:
    memory.references -= 1
    if memory.references == 0:
        drop_failure(memory.agenda.refusal)
        drop_failure(memory.agenda.lost)
        for node in memory.agenda.others:  # joins that still wait for another runtime's work
            node.agenda = NULL
        del memory


cdef Buffer* new_buffer(Memory* memory, Side side, size_t nbytes, uint64_t tensor_id) noexcept nogil:
    cdef Buffer* buffer = new Buffer()
    buffer.memory = memory
    buffer.side = side
    buffer.nbytes = nbytes
    buffer.tensor_id = tensor_id
    buffer.present = nbytes == 0
    buffer.references = 1
    memory.references += 1
    return buffer


cdef void release_buffer(Buffer* buffer) noexcept nogil:
    buffer.references -= 1
    cdef Memory* memory = buffer.memory
    if buffer.references or memory.generation != generation():
        return
    if buffer.was_exported and buffer.block != NULL and memory.device.fence != NULL:
        # The consumer has let go, but kernels that it queued may not have run yet.
        memory.quarantine.push_back(buffer)
        memory.unfenced += 1
        memory.summon(memory)
    else:
        recycle(buffer)


cdef void recycle(Buffer* buffer) noexcept nogil:
    cdef Memory* memory = buffer.memory
    cdef Account* account = &memory.accounts[<int>buffer.side]
    cdef Block* block = buffer.block
    if block != NULL:
        poison(memory.device, buffer.side, &block.slab.region, block.offset, block.nbytes)
        give_block(&account.pool, block)
        account.in_use -= buffer.nbytes
        observe(&memory.agenda, POOL_CHANGED, NULL, NULL)
        if not account.waiting.empty():
            account.last_return = now()
            dereference(account.waiting.begin()).second.starved = False
            serve(memory)
        if memory.closed:
            memory.summon(memory)
    release_borrowed(buffer.owner)
    del buffer
    release_memory(memory)


cdef void release_borrowed(PyObject* borrowed) noexcept nogil:
    """It may be all that keeps an export of any runtime, so a waiter must not depend on Python passing by."""
    if borrowed == NULL:
        return
    release_later(borrowed)
    for memory in waited_for[0]:
        expect_release(memory)


cdef void expect_release(Memory* memory) noexcept nogil:
    if memory.exports and memory.generation == generation():
        memory.unreleased += 1
        memory.references += 1
        hasten_releases(after_release, memory)


cdef void after_release(void* context) noexcept nogil:
    cdef Memory* memory = <Memory*>context
    if memory.generation == generation():
        memory.unreleased -= 1
        serve(memory)
        advance()
        release_memory(memory)


# Who may have memory now

cdef bint fits(Account* account, size_t nbytes) noexcept nogil:
    return nbytes <= account.limit - account.in_use


cdef bint all_fits(Memory* memory, Needs needs) noexcept nogil:
    return fits(&memory.accounts[0], needs.nbytes[0]) and fits(&memory.accounts[1], needs.nbytes[1])


cdef bint is_stuck(Grant* grant) noexcept nogil:
    # Had the calls run one by one, it would not have fitted either, so letting others pass costs it nothing.
    cdef Memory* memory = grant.memory
    if not all_ended_before(&memory.agenda, grant.turn) or memory.unfenced or memory.unreleased:
        return False
    return grant.starved or not all_fits(memory, grant.needs)


cdef bint may_have(Memory* memory, Needs needs, Grant* grant) noexcept nogil:
    cdef Grant* oldest
    cdef int side
    for side in range(2):
        if needs.nbytes[side] and not memory.accounts[side].waiting.empty():
            oldest = dereference(memory.accounts[side].waiting.begin()).second
            if oldest != grant and not is_stuck(oldest):
                return False
    return all_fits(memory, needs)


cdef inline bint is_wanted(Memory* memory, Buffer* buffer) noexcept nogil:
    return not buffer.present and buffer.grant == NULL and buffer.memory == memory


cdef Needs needs_of(Memory* memory, vector[Buffer*]& buffers) noexcept nogil:
    cdef Needs needs
    needs.nbytes[0] = needs.nbytes[1] = 0
    for buffer in buffers:
        if is_wanted(memory, buffer):
            needs.nbytes[<int>buffer.side] += buffer.nbytes
    return needs


cdef bint would_wait(Memory* memory, vector[Buffer*]& buffers) noexcept nogil:
    cdef Needs needs = needs_of(memory, buffers)
    cdef int side
    for side in range(2):
        if needs.nbytes[side] and not memory.accounts[side].waiting.empty():
            return True
    return not all_fits(memory, needs)


# Granting

cdef void charge(Memory* memory, Needs needs) noexcept nogil:
    cdef Account* account
    cdef int side
    for side in range(2):
        account = &memory.accounts[side]
        account.in_use += needs.nbytes[side]
        account.peak = max(account.peak, account.in_use)
    observe(&memory.agenda, POOL_CHANGED, NULL, NULL)


cdef size_t make_room(Buffer* buffer) noexcept nogil:
    """Let the cache give way to a new slab for `buffer`, and return that slab's size."""
    cdef Account* account = &buffer.memory.accounts[<int>buffer.side]
    # Without the second bound, ever larger requests would leave ever more slabs that none of them fits.
    cdef size_t budget = min(account.limit, 2 * account.peak)
    shed_slabs(&account.pool, budget - min(budget, buffer.nbytes), account.surplus)
    if not account.surplus.empty():
        buffer.memory.summon(buffer.memory)
    return slab_size(&account.pool, buffer.nbytes, account.limit)


cdef void map_slab(Buffer* buffer) noexcept nogil:
    # Plain pages take microseconds to map, whatever their number; they are faulted in by who writes them.
    cdef Device* device = buffer.memory.device
    cdef Region region
    cdef Failure* failure = device.allocate(device, HOST, make_room(buffer), &region)
    if failure == NULL:
        poison(device, HOST, &region, 0, region.nbytes)
        add_slab(&buffer.memory.accounts[0].pool, region, buffer.nbytes)
    else:
        del failure  # the keeper tries again, and reports it


cdef Buffer* place(Memory* memory, vector[Buffer*]& buffers) noexcept nogil:
    """Give each buffer a block, and return the first for which there is none."""
    cdef Pool* pool
    for buffer in buffers:
        if buffer.block != NULL:
            continue
        pool = &memory.accounts[<int>buffer.side].pool
        buffer.block = take_block(pool, buffer.nbytes, buffer)
        if buffer.block == NULL and memory.device.unified:
            map_slab(buffer)
            buffer.block = take_block(pool, buffer.nbytes, buffer)
        if buffer.block == NULL:
            return buffer
    for buffer in buffers:
        buffer.address = Address(buffer.block.slab.region.handle, buffer.block.offset)
        buffer.present = True
        unpoison(memory.device, buffer.side, &buffer.block.slab.region, buffer.block.offset, buffer.nbytes)
    return NULL


cdef void send_to_keeper(Grant* grant) noexcept nogil:
    grant.memory.growing.push_back(grant)
    grant.memory.agenda.active += 1
    grant.memory.summon(grant.memory)


cdef void revoke(Grant* grant) noexcept nogil:
    cdef Account* account
    for buffer in grant.buffers:
        account = &grant.memory.accounts[<int>buffer.side]
        account.in_use -= buffer.nbytes
        if buffer.block != NULL:
            give_block(&account.pool, buffer.block)
            buffer.block = NULL


cdef void enqueue(Grant* grant) noexcept nogil:
    cdef Memory* memory = grant.memory
    cdef Account* account
    cdef int side
    if memory.agenda.refusal != NULL:
        resolve(grant, share_failure(memory.agenda.refusal))
        return
    grant.held = True
    if waited_for.insert(memory).second and releases_are_due():
        expect_release(memory)
    for side in range(2):
        if grant.needs.nbytes[side]:
            account = &memory.accounts[side]
            if account.waiting.empty() or grant.needs.nbytes[side] < account.least_wanted:
                account.least_wanted = grant.needs.nbytes[side]
            account.waiting[grant.turn] = grant
    observe(&memory.agenda, POOL_CHANGED, NULL, NULL)
    memory.summon(memory)  # it keeps the time


cdef bint dequeue(Grant* grant) noexcept nogil:
    grant.held = False
    cdef Account* accounts = grant.memory.accounts
    cdef bint was_waiting = accounts[0].waiting.erase(grant.turn) + accounts[1].waiting.erase(grant.turn)
    if was_waiting and not has_waiters(grant.memory):
        waited_for.erase(grant.memory)
    return was_waiting


cdef void end_grant(Node* node) noexcept nogil:
    cdef Grant* grant = <Grant*>node
    cdef bint was_waiting = dequeue(grant)
    for buffer in grant.buffers:
        buffer.grant = NULL
        release_buffer(buffer)
    if was_waiting:
        serve(grant.memory)


cdef void destroy_grant(Node* node) noexcept nogil:
    cdef Grant* grant = <Grant*>node
    del grant


cdef bint request(Memory* memory, vector[Buffer*]& buffers, Node* node) noexcept nogil:
    cdef vector[Buffer*] wanted
    cdef Needs needs = needs_of(memory, buffers)
    for buffer in buffers:
        if is_wanted(memory, buffer):
            wanted.push_back(buffer)
        elif buffer.grant != NULL:
            depend(node, buffer.grant, SUPPLY)
    if wanted.empty():
        return False

    cdef bint allowed = may_have(memory, needs, NULL)
    if allowed:
        charge(memory, needs)
        if place(memory, wanted) == NULL:
            return False

    cdef Grant* grant = new Grant()
    enrol(grant, &memory.agenda, "memory", False)
    grant.role = GRANT
    grant.on_end = end_grant
    grant.destroy = destroy_grant
    grant.memory = memory
    grant.needs = needs
    grant.turn = node.sequence
    grant.since = now()
    for buffer in wanted:
        buffer.grant = grant
        grant.buffers.push_back(retain_buffer(buffer))
    depend(node, grant, SUPPLY | AS_OWN)
    if allowed:
        send_to_keeper(grant)
    else:
        enqueue(grant)
    release(grant)
    return not allowed


cdef void reconsider(Buffer* buffer) noexcept nogil:
    """Drop the request for `buffer` if all who wanted it have withdrawn."""
    if buffer.grant == NULL or not buffer.grant.held:
        return
    for edge in buffer.grant.dependents:
        if not edge.node.withdrawn:
            return
    cdef Failure* failure = new_failure(CLOSED, b"the request for memory was withdrawn")
    failure.seen = True
    resolve(buffer.grant, failure)


cdef bint serve_account(Memory* memory, Side side) noexcept nogil:
    cdef Account* account = &memory.accounts[<int>side]
    cdef size_t least = account.limit
    cdef Grant* grant
    cdef bint served = False
    position = account.waiting.begin()
    while position != account.waiting.end():
        if not fits(account, account.least_wanted):  # which spares a walk over all of them
            return served
        grant = dereference(position).second
        preincrement(position)
        if grant.held and not grant.starved and may_have(memory, grant.needs, grant):
            dequeue(grant)
            charge(memory, grant.needs)
            if place(memory, grant.buffers) == NULL:
                resolve(grant, NULL)
            else:
                send_to_keeper(grant)
            served = True
        elif not is_stuck(dereference(account.waiting.begin()).second):
            return served
        else:
            least = min(least, grant.needs.nbytes[<int>side])
    account.least_wanted = least
    return served


cdef void serve(Memory* memory) noexcept nogil:
    # A grant that needs both pools may uncover a waiter in the other one.
    while serve_account(memory, HOST) | serve_account(memory, DEVICE):
        pass
