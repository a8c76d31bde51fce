"""The Python threads that run the functions of `rt.run`, for all the runtimes of the process.

A job may become ready on a native thread, which cannot start a Python one. So while any job has yet to
start, one thread is kept spare: whoever submits a job or takes the last spare thread starts another.
"""

import atexit
import os
import threading
from contextvars import Context

from cpython.ref cimport Py_INCREF
from libcpp.algorithm cimport find
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport CLOSED, new_failure, share_failure
from aiotensor._native.core.graph cimport (
    BEGAN,
    DISPATCHED,
    Node,
    advance,
    end,
    fail,
    leave_active,
    observe,
)
from aiotensor._native.core.threads cimport Condition, generation, lock, now, sleep, unlock
from aiotensor._native.executor.lanes cimport set_up_job

cdef enum:
    MOST_THREADS = 32

cdef double IDLE_SECONDS = 30  # then a thread ends, and with it whatever libraries keep for each thread
cdef double START_PATIENCE = 1  # Ctrl-C may have kept a thread from starting
cdef double EXIT_PATIENCE = 1  # for functions that are running when the interpreter exits


cdef cppclass FunctionJob(Job):
    bint is_waiting  # no thread has taken it yet
    # Another job's function submitted it, and may wait for it. So it comes first, and raises the limit.
    bint is_nested


cdef cppclass Sleeper:
    Condition wakeup
    FunctionJob* job  # handed over while it slept
    bint is_dismissed


ctypedef Sleeper* SleeperPointer


cdef cppclass Pool:
    deque[FunctionJob*] ready
    # The last to fall asleep is woken first, so that a model that runs again and again stays on one thread.
    vector[SleeperPointer] idle
    size_t threads
    size_t starting  # those of them that have yet to look for a job
    Condition started
    size_t busy
    size_t waiting
    size_t nested
    bint is_exiting


cdef Pool* pool = new Pool()
cdef dict workers = {}  # by thread identifier


cdef class Body:
    cdef Failure* execute(self, Job* job) except? NULL:
        raise NotImplementedError


# Jobs

cdef Job* new_function_job(Lanes* lanes) except NULL:
    cdef bint is_nested = threading.get_ident() in workers
    cdef FunctionJob* job = new FunctionJob()
    set_up_job(job, lanes)
    job.on_ready = hand_over
    job.destroy = destroy_job
    job.is_waiting = True
    job.is_nested = is_nested
    lock()
    pool.waiting += 1
    pool.nested += is_nested
    unlock()
    try:
        keep_a_spare_thread()
    except BaseException:
        lock()
        destroy_job(job)
        unlock()
        raise
    return job


cdef void stop_waiting(FunctionJob* job) noexcept nogil:
    pool.waiting -= job.is_waiting
    job.is_waiting = False


cdef void retire(FunctionJob* job) noexcept nogil:
    stop_waiting(job)
    pool.nested -= job.is_nested
    job.is_nested = False


cdef void destroy_job(Node* node) noexcept nogil:
    cdef FunctionJob* job = <FunctionJob*>node
    retire(job)
    del job


cdef void hand_over(Node* node) noexcept nogil:
    cdef FunctionJob* job = <FunctionJob*>node
    if job.pending.lost != NULL:
        fail(job, share_failure(job.pending.lost))
    elif pool.is_exiting:
        abandon(job)
    if job.failure != NULL:
        retire(job)
        end(job)
        return
    observe(job.pending, DISPATCHED, job, NULL)
    job.pending.active += 1
    if not pool.idle.empty():
        pool.idle.back().job = job
        pool.idle.back().wakeup.notify_one()
        pool.idle.pop_back()
    elif job.is_nested:
        pool.ready.push_front(job)
    else:
        pool.ready.push_back(job)


cdef void abandon(FunctionJob* job) noexcept nogil:
    cdef Failure* failure = new_failure(CLOSED, b"run: the interpreter is exiting")
    failure.seen = True
    fail(job, failure)


cdef void finish(FunctionJob* job) noexcept nogil:
    pending = job.pending
    retire(job)
    end(job)
    advance()
    leave_active(pending)
    advance()


# Threads

cdef void dismiss(Sleeper* sleeper) noexcept nogil:
    """Tell a thread to end, if it is idle and no job may yet need it."""
    place = find(pool.idle.begin(), pool.idle.end(), sleeper)
    if place != pool.idle.end() and (pool.waiting == 0 or pool.is_exiting):
        pool.idle.erase(place)
        pool.threads -= 1
        sleeper.is_dismissed = True
        sleeper.wakeup.notify_one()


cdef FunctionJob* take(Sleeper* sleeper) noexcept nogil:
    """The next job for this thread, or NULL if it is to end."""
    cdef FunctionJob* job
    cdef double deadline = now() + IDLE_SECONDS
    if pool.ready.empty():
        pool.idle.push_back(sleeper)
        while sleeper.job == NULL and not sleeper.is_dismissed:
            if pool.is_exiting or now() >= deadline:
                dismiss(sleeper)
                deadline = now() + IDLE_SECONDS
            else:
                sleep(&sleeper.wakeup, max(deadline - now(), 0.0))
        job = sleeper.job
        sleeper.job = NULL
    else:
        job = pool.ready.front()
        pool.ready.pop_front()
    if job != NULL:
        stop_waiting(job)
        pool.busy += 1
        job.running = job.cursor.step = 1
        observe(job.pending, BEGAN, job, NULL)
    return job


cdef void end_start() noexcept nogil:
    pool.starting -= 1
    pool.started.notify_all()


cdef class Worker:
    cdef Sleeper sleeper
    cdef object thread

    def work(self):
        cdef FunctionJob* job = NULL
        cdef Failure* failure = NULL
        cdef int born = generation()
        workers[threading.get_ident()] = self
        while generation() == born:  # a function may have forked
            # The GIL is free by the time that a waiter is woken, and this thread is spare again.
            with nogil:
                lock()
                if job != NULL:
                    pool.busy -= 1
                    fail(job, failure)
                    finish(job)
                else:
                    end_start()
                job = take(&self.sleeper)
                unlock()
            if job == NULL:
                break
            keep_a_spare_thread()
            failure = (<Body>job.borrowed).execute(job)
        workers.pop(threading.get_ident(), None)


cdef int keep_a_spare_thread() except -1:
    lock()
    cdef bint is_needed = (
        pool.waiting and pool.threads == pool.busy and pool.threads < MOST_THREADS + pool.nested
    )
    pool.threads += is_needed
    pool.starting += is_needed
    unlock()
    if not is_needed:
        return 0
    cdef Worker worker = Worker()
    worker.thread = threading.Thread(target=worker.work, name="at-run", daemon=True)
    try:
        Context().run(worker.thread.start)  # a free-threaded one would keep this caller's context variables
    except (RuntimeError, MemoryError):  # the system has no thread to give, so the jobs share those there are
        lock()
        end_start()
        pool.threads -= 1
        is_needed = pool.threads == 0
        unlock()
        if is_needed:
            raise
    return 0


def dismiss_idle_threads():
    """End the threads that have nothing to do, and wait the moment that this takes."""
    cdef Worker worker
    cdef double deadline = now() + START_PATIENCE
    with nogil:  # a spare one that is only just starting is not idle yet
        lock()
        while pool.starting and now() < deadline:
            sleep(&pool.started, max(deadline - now(), 0.0))
        unlock()
    for worker in list(workers.values()):
        lock()
        dismiss(&worker.sleeper)
        unlock()
        if worker.sleeper.is_dismissed and worker.thread is not threading.current_thread():
            worker.thread.join()


@atexit.register
def _stop_threads():
    # Functions are left only if Ctrl-C cut exiting.py short. One that is running is given time to return,
    # since a thread that is inside a library when the interpreter goes may abort the process.
    cdef double deadline = now() + EXIT_PATIENCE
    cdef FunctionJob* job
    cdef Worker worker
    lock()
    pool.is_exiting = True
    while not pool.ready.empty():
        job = pool.ready.front()
        pool.ready.pop_front()
        abandon(job)
        finish(job)
    for sleeper in pool.idle:
        sleeper.wakeup.notify_one()
    unlock()
    for worker in list(workers.values()):
        worker.thread.join(max(deadline - now(), 0))


def _start_afresh():
    # The parent's sleepers are never destroyed here: a condition that had waiters at the fork would hang.
    global pool, workers
    Py_INCREF(workers)
    pool, workers = new Pool(), {}


os.register_at_fork(after_in_child=_start_afresh)
