"""Starts a job that waits only for other libraries' streams, so that the device goes on with no gap.

A follower is a thread with a stream of its own. It has that stream wait for theirs, and runs the job's first
chunk behind the wait; a lane runs the rest. If every follower is taken, the job waits on the host.
"""

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.core.graph cimport advance, advance_and_unlock, satisfy
from aiotensor._native.core.threads cimport lock, sleep, start_thread, stopping
from aiotensor._native.devices.device cimport FOR_FOLLOWING
from aiotensor._native.executor.commands cimport WorkerContext, clear_worker, use_queue
from aiotensor._native.executor.lanes cimport Lanes, run_first_chunk
from aiotensor._native.executor.runs cimport can_start_early
from aiotensor._native.executor.stream_events cimport borrow_points, poll_soon, return_points


cdef void set_up_followers(Followers* followers, StreamWatcher* watcher) noexcept nogil:
    cdef int index
    for index in range(<int>FOLLOWERS):
        followers.threads[index].watcher = watcher
    if watcher.lanes.device.follow_event != NULL:
        watcher.lanes.followers = followers
        watcher.lanes.on_queued = offer


cdef void close_followers(Followers* followers, Node* closing) noexcept nogil:
    cdef int index
    for index in range(<int>FOLLOWERS):
        closing.unmet += followers.threads[index].running
        followers.threads[index].wakeup.notify_one()


cdef Follower* idle_follower(Followers* followers) noexcept nogil:
    cdef Follower* follower
    cdef Failure* failure
    cdef int index
    for index in range(<int>FOLLOWERS):
        follower = &followers.threads[index]
        if not follower.running:
            failure = start_thread("at-follow", follow, follower, &follower.wakeup)
            follower.running = failure == NULL
            del failure
        if follower.running and follower.job == NULL:
            return follower
    return NULL


cdef void offer(Node* node) noexcept nogil:
    cdef Job* job = <Job*>node
    job.on_queued = NULL
    if not can_start_early(job):
        return
    cdef Follower* follower = idle_follower(<Followers*>job.lanes.followers)
    if follower != NULL:
        job.unmet += 1  # so that it is dispatched only after this chunk
        follower.job = job
        borrow_points(job, follower.points)
        follower.wakeup.notify_one()


cdef void run_job(Follower* follower, WorkerContext* worker) noexcept nogil:
    advance_and_unlock()
    cdef Failure* failure = use_queue(worker)
    for point in follower.points:
        if failure == NULL:
            failure = worker.device.follow_event(worker.queue, point.handle)
    lock()
    return_points(follower.points)
    if failure == NULL:
        run_first_chunk(follower.job, worker)
    del failure  # the lane does it all, and meets any trouble that lasts
    satisfy(follower.job)
    follower.job = NULL
    poll_soon(follower.watcher)
    advance()


cdef void follow(void* context) noexcept nogil:
    cdef Follower* follower = <Follower*>context
    cdef Lanes* lanes = follower.watcher.lanes
    cdef WorkerContext* worker = new WorkerContext()
    worker.device, worker.kind = lanes.device, FOR_FOLLOWING
    while not stopping() and lanes.closing == NULL:
        if follower.job == NULL:
            sleep(&follower.wakeup, -1)
        else:
            run_job(follower, worker)
    if not stopping():
        advance_and_unlock()
        clear_worker(worker)
        lock()
        satisfy(lanes.closing)
    del worker
    advance()
