"""Lets one wait for the device serve many jobs.

On a GPU a small copy takes far less time than learning that it has ended. So a worker takes a *run*: the job
whose turn it is, the short jobs that are queued behind it, and the jobs that wait only for those. A queue
keeps its commands in order, so the last kind can start early. All end, in order, after one wait.
"""

from aiotensor._native.core.deferred_release cimport drop_failure
from aiotensor._native.core.failure cimport share_failure
from aiotensor._native.core.graph cimport OPERATION, note_if_lost, satisfy
from aiotensor._native.executor.chunks cimport next_chunk, run_chunk
from aiotensor._native.executor.commands cimport STAGING, flush, is_on_device, issue_held
from aiotensor._native.executor.jobs cimport FILE_LANE, HOST_LANE, all_claimed, has_begun
from aiotensor._native.executor.staging cimport follows_its_queue, is_direct

cdef enum:
    # A job ends only with its run, so these keep a run to about half a millisecond.
    MOST_JOBS = 256
    MOST_COST = STAGING
    SHORT_COST = 256 << 10
    DEVICE_SPEED = 32  # of its own memory, as a multiple of the bus's


cdef inline size_t cost_of(Job* job) noexcept nogil:
    return job.weight if job.uses_host else job.weight // <size_t>DEVICE_SPEED


cdef inline bint suits_a_run(Job* job) noexcept nogil:
    if not job.lanes.device.concurrent_queues or job.lane == HOST_LANE or job.lane >= FILE_LANE:
        return False
    return not (job.flags.overlapping or job.broken)


cdef bint is_short(Job* job) noexcept nogil:
    return suits_a_run(job) and cost_of(job) <= SHORT_COST


cdef bint can_start_early(Job* job) noexcept nogil:
    cdef size_t index
    if job.steps.empty() or job.lane >= FILE_LANE or job.withdrawn or job.pending.lost != NULL:
        return False
    for index in range(job.steps.size()):
        if not follows_its_queue(&job.steps[index]):
            return False
    return True


cdef bint can_be_followed(Job* job) noexcept nogil:
    """Whether its results are in place once the queue has run it. A staged download's are not."""
    cdef size_t index
    for index in range(job.steps.size()):
        step = &job.steps[index]
        if is_on_device(step.source) and not is_on_device(step.target) and not is_direct(step, job.flags):
            return False
    return job.failure == NULL


cdef size_t add_dependents(Run* run, Job* earlier, size_t room) noexcept nogil:
    """Add the jobs that wait for nothing else outside the run. Returns the room that is left."""
    cdef Job* job
    for edge in earlier.dependents:
        if run.chunks.size() == MOST_JOBS:
            break
        job = <Job*>edge.node
        if edge.node.role != OPERATION or job.lanes != earlier.lanes:
            continue
        if job.seen_by_run != job.lanes.runs:
            job.seen_by_run = job.lanes.runs
            job.met_by_run = 0
        job.met_by_run += 1
        if job.met_by_run != job.unmet or job.failure != NULL or has_begun(job) or cost_of(job) > room:
            continue
        if job.steps.size() < MANY_STEPS and suits_a_run(job) and can_start_early(job):
            job.unmet += 1
            room -= cost_of(job)
            run.chunks.push_back(next_chunk(job))
            chunk = &run.chunks.back()
            chunk.is_early = True
    return room


cdef void extend_run(Lane* lane, Run* run) noexcept nogil:
    cdef Job* job = run.chunks[0].job
    if not suits_a_run(job) or cost_of(job) > MOST_COST or lane.lanes.pending.lost != NULL:
        return
    lane.lanes.runs += 1
    cdef size_t searched = 0, room = <size_t>MOST_COST - cost_of(job)
    while run.chunks.size() < MOST_JOBS:
        if searched < run.chunks.size():
            job = run.chunks[searched].job
            searched += 1
            if all_claimed(job) and job.running <= 1 and can_be_followed(job):
                room = add_dependents(run, job, room)
        elif not lane.small.empty() and is_short(lane.small.front()) and cost_of(lane.small.front()) <= room:
            job = lane.small.front()
            lane.small.pop_front()
            job.running += 1
            room -= cost_of(job)
            run.chunks.push_back(next_chunk(job))
        else:
            break


cdef void issue_run(WorkerContext* worker, Run* run) noexcept nogil:
    cdef Failure* failure = NULL
    worker.wait_failed = False
    run.issued = 0
    while failure == NULL and run.issued < run.chunks.size():
        chunk = &run.chunks[run.issued]
        run.issued += 1
        failure = run_chunk(worker, chunk[0], &run.blocked)
        if failure == NULL:
            failure = issue_held(worker)  # now, so that a refusal is not laid on the next job
        chunk.failure = failure
    run.wait_failure = flush(worker)


cdef void settle_run(WorkerContext* worker, Run* run) noexcept nogil:
    cdef Chunk* last = &run.chunks[run.issued - 1]
    pending = last.job.pending
    if last.failure != NULL and run.wait_failure != NULL and run.issued == 1:
        run.wait_failure.seen = True  # only a job's first error is reported
    last.failure = note_if_lost(pending, last.failure)
    # If a wait has failed, at the end or within the last chunk, none is known to have run.
    cdef Failure* common = note_if_lost(pending, run.wait_failure)
    if common == NULL and worker.wait_failed and last.failure != NULL:
        common = share_failure(last.failure)
    cdef size_t index
    for index in range(run.issued):
        chunk = &run.chunks[index]
        if common != NULL and chunk.failure == NULL:
            chunk.failure = share_failure(common)
    drop_failure(common)


cdef void put_back(Lane* lane, Run* run) noexcept nogil:
    cdef Chunk chunk
    while run.chunks.size() > run.issued:
        chunk = run.chunks.back()
        run.chunks.pop_back()
        chunk.job.cursor = chunk.first
        if chunk.is_early:
            satisfy(chunk.job)
        else:
            chunk.job.running -= 1
            lane.small.push_front(chunk.job)
