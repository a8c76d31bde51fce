"""The batches being made ahead of a loader's consumer. They take only free memory, and give it back.

It is compiled because a batch of narrow rows takes about as long to gather as this would in the interpreter.
"""

import threading
import weakref
from collections import deque
from time import perf_counter

cimport cython

from aiotensor._native.bindings.engine cimport Engine
from aiotensor._native.bindings.view cimport View
from aiotensor._native.core.deferred_release cimport drain_releases
from aiotensor._native.core.graph cimport advance_and_unlock
from aiotensor._native.core.threads cimport lock
from aiotensor._native.executor.lanes cimport run_one_inline
from aiotensor._native.loader.gather cimport check_guards, submit_batch
from aiotensor._native.scheduler.submit_sync cimport is_settled
from aiotensor._native.storage.storage cimport is_freed

from aiotensor._native.trace.recorder import note_loader_wait
from aiotensor.errors import ClosedError, OutOfMemoryError

NO_BATCH = object()  # not None, which a `collate` may give

cdef enum:
    # Batches that must pass with no shortage of memory before the queue looks one further ahead again.
    # The number doubles with each shortage, so that a lasting one wastes few batches.
    LEAST_PATIENCE = 4
    MOST_PATIENCE = 64


@cython.final
cdef class PendingBatch:
    """All that is needed to make one batch, as often as it takes. A source yields these."""

    cdef readonly Py_ssize_t number
    cdef readonly object assemble  # makes the user's batch of the views; None if no sample is left
    cdef public object skipped  # the errors of the samples that are left out
    cdef public object redo  # None, or what to call if a gather fails. It blocks, and gives a new batch
    cdef public object mark  # what its source needs in order to go on after it
    cdef list gathers
    cdef object steps
    cdef object counts
    cdef list views  # while it is submitted

    def __cinit__(self, Py_ssize_t number):
        self.number = number
        self.skipped = ()

    cpdef PendingBatch fill(self, list gathers, steps, counts, assemble):
        """Say what the batch holds. The first three arguments are `submit_batch`'s."""
        self.gathers = gathers
        self.steps = steps
        self.counts = counts
        self.assemble = assemble
        return self

    cdef list submit(self, PrefetchQueue queue, bint only_if_free):
        if not self.gathers:
            return []
        return submit_batch(
            queue.engine, self.gathers, self.steps, self.counts, queue.on_device, only_if_free
        )


def uniform_batches(list gathers, assemble, Py_ssize_t first, Py_ssize_t batch_size, Py_ssize_t samples):
    """The batches from number `first` on of an epoch of `samples`, which the same gathers all serve."""
    cdef Py_ssize_t step = first * batch_size
    while step < samples:
        yield PendingBatch(step // batch_size).fill(gathers, step, min(batch_size, samples - step), assemble)
        step += min(batch_size, samples - step)


@cython.final
cdef class PrefetchQueue:
    """Batches may be offered, and memory asked back, from any thread."""

    cdef readonly Engine engine
    cdef readonly PendingBatch taken  # until the consumer has it
    cdef readonly bint closed
    cdef bint on_device
    cdef Py_ssize_t full_depth
    cdef Py_ssize_t depth  # how many batches may be submitted ahead at present
    cdef Py_ssize_t calm  # batches since the depth last changed
    cdef Py_ssize_t patience
    cdef Py_ssize_t next  # the number that the consumer will take next
    cdef Py_ssize_t unsent  # the first number after those that are submitted
    cdef Py_ssize_t demanded  # the number that the consumer has last asked for
    cdef dict offered
    cdef object guard
    cdef object news
    cdef list frees
    # The last one delivered, for the next `offer` to drop. Freeing PyTorch's samples in the consumer would
    # pass the GIL to and fro for each one.
    cdef PendingBatch spent
    cdef object __weakref__

    def __cinit__(self, Engine engine not None, Py_ssize_t depth, Py_ssize_t first, bint on_device):
        self.engine = engine
        self.on_device = on_device
        self.depth = self.full_depth = depth
        self.patience = LEAST_PATIENCE
        self.next = self.unsent = self.demanded = first
        self.offered = {}
        self.guard = threading.RLock()  # a finaliser may close the queue under a call to it
        self.news = threading.Condition(self.guard)
        self.frees = []
        engine.prefetchers.add(weakref.ref(self, engine.prefetchers.discard))

    def is_closed(self):
        return self.closed

    # For sources

    def offer(self, PendingBatch batch not None):
        """Let `batch`, which a thread has read ahead of the consumer, be submitted if there is room."""
        with self.guard:
            _spent, self.spent = self.spent, None
        _spent = None
        with self.guard:
            if not self.closed:
                self.offered[batch.number] = batch
                self.top_up()
        return batch

    def read_ahead(self, batches):
        """Yield `batches`, which never block, with the later ones offered. An error keeps its place."""
        cdef PendingBatch batch
        ahead = deque()
        try:
            for batch in batches:
                self.offered[batch.number] = batch  # the consumer's next `take` submits it
                ahead.append(batch)
                if len(ahead) > self.full_depth:
                    yield ahead.popleft()
        except Exception:
            yield from ahead
            raise
        while ahead:
            yield ahead.popleft()

    def wait_for_room(self, Py_ssize_t number, nbytes):
        """Block until batch `number` may take `nbytes` by itself: they are free, or its turn has come."""
        with self.guard:
            while not (number <= self.demanded or self.closed or self.is_free(nbytes)):
                self.news.wait()

    cdef bint is_free(self, nbytes) except -1:
        for pool in self.engine.stats()[:1 if self.engine.unified else 2]:
            if pool["waiting"] or pool["in_use"] + nbytes > pool["limit"]:
                return False
        return True

    cdef int top_up(self) except -1:
        cdef Py_ssize_t number = max(self.unsent, self.next)
        cdef PendingBatch batch
        while number - self.next < self.depth:
            batch = self.offered.get(number)
            if batch is None:
                break
            try:
                batch.views = batch.submit(self, True)
            except (OutOfMemoryError, BufferError):  # the consumer hears of it when the batch's turn comes
                break
            if batch.views is None:
                break
            number += 1
        self.unsent = number
        return 0

    # For the consumer

    def demand(self):
        """Hear that the consumer now waits for its next batch."""
        with self.guard:
            self.demanded = self.next
            self.news.notify_all()

    def take(self, PendingBatch batch not None):
        """Make `batch` the taken one, and submit it. Only this one may wait for memory. False once closed."""
        with self.guard:
            if self.closed:
                return False
            if self.taken is not None:  # `batch` replaces it
                self.discard(self.taken)
                self.next = batch.number
                self.depth, depth = 0, self.depth  # so that no later batch takes the memory that it had
            else:
                depth = None
            self.taken = batch
            self.offered.pop(batch.number, None)
            if batch.views is not None:
                self.move_past(batch)
                return True
        # Outside the lock: if memory is short, this asks every queue to give way. Until `next` moves on,
        # nothing later is submitted, which would take the memory first.
        views = batch.submit(self, False)
        with self.guard:
            batch.views = views
            if self.closed:
                self.abandon(batch)
                return False
            if depth is not None:
                self.depth = depth
            self.move_past(batch)
        return True

    cdef int move_past(self, PendingBatch batch) except -1:
        self.next = batch.number + 1
        if self.depth < self.full_depth:
            self.calm += 1
            if self.calm >= self.patience:
                self.calm = 0
                self.depth += 1
                self.patience = max(self.patience // 2, LEAST_PATIENCE)
        return self.top_up()

    cdef View first_unready(self):
        """Of the taken batch's views. It first does what work it can, which is quicker than sleeping."""
        cdef View view
        cdef bint ready
        drain_releases()
        with cython.critical_section(self):  # the consumer looks at `taken` without the guard
            views = None if self.taken is None else self.taken.views
        for view in views or ():
            lock()
            ready = is_ready(view)
            while not ready and run_one_inline(&self.engine.scheduler.lanes):
                ready = is_ready(view)
            advance_and_unlock()
            if not (ready or view.is_ready()):
                return view
        return None

    def is_ready(self):
        """If not, ask `outstanding`."""
        try:
            return self.first_unready() is None
        except ClosedError:
            return False

    def outstanding(self):
        """An event that the taken batch has yet to wait for, or None."""
        cdef View view
        try:
            if (view := self.first_unready()) is not None:
                return view.wait_event(None)
        except ClosedError:
            if not self.closed:  # or else another thread has just closed the queue, which frees the views
                raise
        return None

    def hand_over(self, double asked):
        """The taken batch, which is ready, as the user gets it; NO_BATCH if it is empty, or has been closed.

        `asked` is when the consumer asked for it, by `perf_counter`.
        """
        cdef PendingBatch batch
        with self.guard:
            batch = self.taken
            if batch is None:
                return NO_BATCH
            for gather in batch.gathers or ():  # the memory may have moved while workers read it
                check_guards(gather)
            views, batch.views = batch.views, None
            self.spent, self.taken = batch, None
        if batch.assemble is None:
            return NO_BATCH
        note_loader_wait(self.engine, perf_counter() - asked, batch.number)
        return batch.assemble(views)

    # Giving memory back

    def give_way(self):
        """Free what was made ahead, since somebody waits for memory, and look less far ahead for a while."""
        cdef PendingBatch batch
        with self.guard:
            self.spent = None
            self.calm = 0
            sent = [batch for batch in list(self.offered.values()) if batch.views is not None]
            if sent:
                self.depth = len(sent) - 1
                self.patience = min(4 * self.patience, MOST_PATIENCE)
                self.unsent = self.next
            for batch in sent:
                self.discard(batch)

    cdef int discard(self, PendingBatch batch) except -1:
        views, batch.views = batch.views or [], None
        self.frees = self.unfinished() + [view.free(None) for view in views if not view.freed]
        return 0

    cdef int abandon(self, PendingBatch taken) except -1:
        # It may be waiting for memory that the consumer holds, and then closing must not wait for it.
        frees = self.frees
        self.discard(taken)
        if not self.is_free(0):
            self.frees = frees
        return 0

    def close(self):
        with self.guard:
            self.closed = True
            self.give_way()
            self.offered.clear()
            with cython.critical_section(self):
                taken, self.taken = self.taken, None
            if taken is not None:
                self.abandon(taken)
            self.news.notify_all()

    def unfinished(self):
        """The frees of discarded batches that workers are still writing."""
        with self.guard:
            frees = self.frees
        return [event for event in frees if not event.done()]


cdef inline bint is_ready(View view) noexcept:
    return not is_freed(view.storage) and is_settled(view.storage, view.range)
