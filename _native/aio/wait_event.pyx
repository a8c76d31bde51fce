"""WaitEvent: an operation's node in the dependency graph, seen as an asyncio future."""

from asyncio import CancelledError, InvalidStateError, _get_running_loop
from contextvars import copy_context
from types import GenericAlias

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from aiotensor._native.aio.deadlock cimport check_wait
from aiotensor._native.aio.waker cimport waker_of
from aiotensor._native.aio.watchdog cimport note_origin, watch_loop
from aiotensor._native.core.deferred_release cimport drain_releases, drop_failure, releases_are_due
from aiotensor._native.core.exceptions cimport dependency_error, first_error, user_failure
from aiotensor._native.core.failure cimport CLOSED, new_failure
from aiotensor._native.core.graph cimport advance_and_unlock, release, resolve
from aiotensor._native.core.threads cimport generation, lock, now, python_waiters, sleep, stopping, unlock
from aiotensor._native.scheduler.explain cimport explain

from aiotensor.errors import ClosedError

cdef double SIGNAL_SECONDS = 0.05  # how long Ctrl-C may go unnoticed in `wait`


cdef class WaitEvent(Waiter):
    """The end of an operation. Await it, call `wait()`, or pass it to another operation as `after=`.

    The work was queued by the call that returned the event, and runs whether or not anyone waits. The event
    is an asyncio future of the loop that first waits on it, so `gather`, `wait`, `shield` and
    `run_until_complete` take it. Cancelling it ends only the wait: the work goes on, and so does whatever
    was queued `after=` it.

    Example:
        upload = t.to_device()          # returns at once
        await upload                    # in a coroutine
        values = t.numpy().wait()       # in plain code
    """

    def __init__(self):
        raise TypeError("operations return WaitEvents; for one of your own, call rt.event()")

    def __dealloc__(self):
        if self.node != NULL:
            lock()
            release(self.node)
            unlock()

    @classmethod
    def __class_getitem__(cls, item, /):
        return GenericAlias(cls, item)

    def __bool__(self):
        if self.value_is_due:  # or `if a.equals(b)` would always hold
            raise TypeError("this is an event, and not yet its answer; await it, or call its wait()")
        return True

    cdef bint has_ended(self) noexcept:
        return self.node == NULL or self.node.ended.load()

    cdef object find_error(self):
        if self.node == NULL or self.node.failure == NULL:
            return None
        with cython.critical_section(self):
            if self.error is not None:
                return self.error
        if self.node.inherited:
            error = dependency_error(self.node.name, self.node.failure)
        else:
            error = first_error(self.node.failure)
        traceback = error.__traceback__
        with cython.critical_section(self):
            if self.error is None:  # another waiter may have come first
                self.error, self.error_traceback = error, traceback
            return self.error

    cdef object outcome(self):
        if self.find_error() is not None:
            raise self.error.with_traceback(self.error_traceback)
        return self.value() if self.value_is_due else self.value

    cdef int check_process(self) except -1:
        if self.generation != generation():
            raise RuntimeError("this event was pending at a fork, and ends only in the parent")
        return 0

    def wait(self, timeout=None):
        """Block this thread until the work has ended, and return its result. It needs no loop.

        Args:
            timeout: Seconds to wait at most, or None for no limit.

        Raises:
            TimeoutError: The time ran out. The work goes on.
            DeadlockError: The work waits for a lease that this thread holds.
            Exception: Whatever the operation failed with.
        """
        cdef double deadline = float("inf") if timeout is None else now() + timeout
        if not self.has_ended():
            check_can_end(self, True)
        while not has_ended_by_now(self):
            if not now() < deadline:
                raise TimeoutError(f"{self.node.name.decode()}: still pending after {timeout} s")
            with nogil:
                lock()
                if not (self.node.ended.load() or releases_are_due()):
                    self.node.sleepers += 1
                    sleep(python_waiters(), min(max(deadline - now(), 0.0), SIGNAL_SECONDS))
                    self.node.sleepers -= 1
                unlock()
            PyErr_CheckSignals()
        drain_releases()
        return self.outcome()

    def __await__(self):
        if not self.is_cancelled and not self.has_ended():
            check_can_end(self, False)
            # The task would do this once it is suspended, but an error there leaves it asleep for good.
            loop = _get_running_loop()
            if loop is not None and join_loop(self, loop) is loop:
                listen(self)
            self.is_blocking = True
            yield self
        if self.is_cancelled:
            raise self._make_cancelled_error()
        drain_releases()  # work that ended before it was awaited has woken no loop
        return self.outcome() if self.has_ended() else self.result()

    def done(self):
        """Whether the work has ended, or the wait was cancelled."""
        return self.is_cancelled or has_ended_by_now(self)

    def cancelled(self):
        """Whether the wait was cancelled. This says nothing about the work."""
        return self.is_cancelled

    def exception(self):
        """The error that the work failed with, or None. Raises InvalidStateError while it is pending."""
        if self.is_cancelled:
            raise self._make_cancelled_error()
        if not self.has_ended():
            raise InvalidStateError(f"{self.node.name.decode()}: still pending; await it first")
        return self.find_error()

    def result(self):
        """Return the work's result, or raise its error. Raises InvalidStateError while it is pending."""
        self.exception()
        return self.outcome()

    def cancel(self, msg=None):
        """End the wait, not the work. Returns False if the event was done already."""
        with cython.critical_section(self):
            if self.is_cancelled or self.has_ended():
                return False
            self._cancel_message = msg
            self.is_cancelled = True
            if self.waker is not None:
                self.waker.waiters.pop(self.ticket, None)
        for fn, context in take_callbacks(self):
            self.loop.call_soon(fn, self, context=context)
        return True

    def get_loop(self):
        """The loop that this event belongs to. If it has none yet, it joins the running one."""
        if self.loop is None and join_loop(self, _get_running_loop()) is None:
            raise RuntimeError("WaitEvent: no running event loop; outside one, call wait()")
        return self.loop

    def add_done_callback(self, fn, /, *, context=None):
        """Have the loop call `fn(event)` when the event is done."""
        loop = self.get_loop()
        if context is None:
            context = copy_context()
        if add_callback(self, fn, context):
            drain_releases()  # they may have come due before this loop could be woken for them
        else:
            loop.call_soon(fn, self, context=context)

    @cython.critical_section
    def remove_done_callback(self, fn, /):
        """Take back every `add_done_callback(fn)`, and return how many there were."""
        if self.waker is None:
            return 0
        cdef Py_ssize_t count = len(self.callbacks)
        self.callbacks = [callback for callback in self.callbacks if callback[0] != fn]
        count -= len(self.callbacks)
        if not self.callbacks:  # or the loop would keep this event, and its tensor, until the work ends
            self.waker.waiters.pop(self.ticket, None)
            self.waker = None
        return count

    cdef int wake(self) except -1:
        # The loop itself is the caller, so going through call_soon would only cost each waiter another turn.
        for fn, context in take_callbacks(self):
            try:
                context.run(fn, self)
            except (SystemExit, KeyboardInterrupt) as exit:
                self.loop.call_soon(_throw, exit)  # once the other waiters of this wake-up have had theirs
            except BaseException as error:
                self.loop.call_exception_handler(
                    {"message": f"Exception in callback {fn!r}", "exception": error, "future": self}
                )
        return 0

    @property
    def _asyncio_future_blocking(self):
        # None tells asyncio that this is an awaitable but no future. Outside a loop, an event could not say
        # which loop it belongs to, as `run_until_complete` asks of a future; an awaitable gets a task.
        return None if self.loop is None and _get_running_loop() is None else self.is_blocking

    @_asyncio_future_blocking.setter
    def _asyncio_future_blocking(self, bint blocking):
        self.is_blocking = blocking

    # asyncio's gather and shield read these private names of a future.

    def _make_cancelled_error(self):
        return CancelledError() if self._cancel_message is None else CancelledError(self._cancel_message)

    @property
    def _loop(self):
        return self.loop

    @property
    def _source_traceback(self):
        return None

    def __repr__(self):
        if self.node == NULL:
            return "<WaitEvent finished>"
        if self.is_cancelled:
            state = "cancelled"
        elif not self.has_ended():
            state = "pending" + (explain(self.node) if self.generation == generation() else " at a fork")
        else:
            state = "finished" if self.node.failure == NULL else "failed"
        return f"<WaitEvent {self.node.name.decode()} {state}>"


@cython.critical_section
cdef object join_loop(WaitEvent event, loop):
    """The event's loop, which is `loop` if it had none."""
    if event.loop is None:
        event.loop = loop
    return event.loop


@cython.critical_section
cdef int listen(WaitEvent event) except -1:
    """Have the event's loop woken when the work ends. `event.waker` stays None if the event is done."""
    if event.waker is None and not event.is_cancelled and not event.has_ended():
        event.check_process()
        waker = waker_of(event.loop)
        watch_loop(event.loop)
        event.ticket = waker.listen(event.node, event)
        if event.ticket:
            event.waker = waker
            event.callbacks = []
    return 0


@cython.critical_section
cdef bint add_callback(WaitEvent event, fn, context) except -1:
    """False if the event is done."""
    listen(event)
    if event.waker is not None:
        event.callbacks.append((fn, context))
    return event.waker is not None


cdef bint has_ended_by_now(WaitEvent event) except -1:
    if not event.has_ended():
        drain_releases()  # the work may be waiting for memory that a deferred release gives back
    return event.has_ended()


@cython.critical_section
cdef list take_callbacks(WaitEvent event):
    callbacks, event.callbacks, event.waker = event.callbacks, None, None
    return callbacks or []


def _throw(error):
    raise error


cdef int check_can_end(WaitEvent event, bint blocks_thread) except -1:
    event.check_process()
    if stopping():
        raise ClosedError(f"{event.node.name.decode()}: the interpreter is exiting, so it will never end")
    return check_wait(event.node, blocks_thread)


cdef bint is_awaited(Node* node) noexcept nogil:
    for edge in node.dependents:
        if edge.node.unmet:  # a cancelled lease leaves its edge behind
            return True
    return False


cdef class UserEvent(WaitEvent):
    """A WaitEvent that you end yourself, from any thread. `rt.event()` makes one.

    Passed as `after=`, it is a gate: it holds an operation back until your own code is ready. Dropping it
    unset fails whatever waits for it.

    Example:
        gate = rt.event()
        filled = t.fill(1, after=gate)  # queued, but held back
        gate.set_result()
        await filled
    """

    def __dealloc__(self):
        cdef Failure* failure
        if self.node == NULL or self.generation != generation():
            return
        lock()
        if self.node.held:
            failure = new_failure(CLOSED, b"an rt.event() was dropped before it was set")
            failure.seen = not is_awaited(self.node)
            resolve(self.node, failure)
        advance_and_unlock()

    cdef int set(self, value, Failure* failure) except -1:
        cdef bint unset = self.generation == generation()
        lock()
        unset = unset and self.node.held
        if unset:
            self.value = value  # replaces None, so no Python code runs under the lock
            resolve(self.node, failure)
        elif failure != NULL:
            failure.seen = True
            drop_failure(failure)
        advance_and_unlock()
        if not unset:
            self.check_process()
            raise InvalidStateError("this event has ended already: it was set, or its runtime was closed")
        return 0

    def set_result(self, value=None):
        """End the event with `value` as its result, and let the operations that wait for it run."""
        self.set(value, NULL)

    def set_exception(self, error):
        """Fail the event. The operations that wait for it raise DependencyError."""
        if isinstance(error, type):
            error = error()
        if not isinstance(error, BaseException) or isinstance(error, StopIteration):
            raise TypeError(f"set_exception: needs an exception other than StopIteration, got {error!r}")
        self.set(error, user_failure(error))  # the failure holds it only weakly


def answering(WaitEvent event not None):
    """Make `event`, whose value is a function, give what that function returns."""
    event.value_is_due = True
    return event


cdef inline bint is_unseen(Failure* failure) noexcept:
    return failure != NULL and not failure.seen


def has_unseen_failure(WaitEvent event not None):
    """Whether the work has failed, and its error has not been given to anybody."""
    return event.node != NULL and event.has_ended() and is_unseen(event.node.failure)


cdef WaitEvent event_for(Node* node, object value):
    cdef WaitEvent event = WaitEvent.__new__(WaitEvent)
    event.node = node
    event.value = value
    event.generation = generation()
    if node != NULL:
        note_origin(node)
    return event


cdef UserEvent user_event_for(Node* node, object engine):
    cdef UserEvent event = UserEvent.__new__(UserEvent)
    event.node = node
    event.engine = engine
    event.generation = generation()
    note_origin(node)
    return event
