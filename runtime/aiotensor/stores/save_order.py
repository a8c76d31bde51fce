"""A process's saves and loads of one place take effect in the order of their calls, however long each takes.

A load waits for the saves before it, and a save for the loads before it. Saves do not wait for each other:
one that a later save has overtaken stores nothing. A folder and a file in it count as one place for loads.
"""

import itertools
import logging
import os
import posixpath
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from aiotensor import exiting, running
from aiotensor._native.aio.wait_event import has_unseen_failure
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.lease import keep_gates
from aiotensor.events import WaitEvent
from aiotensor.private_runtimes import private_engine
from aiotensor.stores.sources import Identity, Location

_logger = logging.getLogger("aiotensor")
_numbers = itertools.count(1)


class Replacement(Protocol):
    """The last steps of a save. They block."""

    def commit(self) -> None:
        """Store the new contents, and put them in place."""

    def discard(self) -> None:
        """Let go of all that is not in place."""


class _Place:
    """What the calls for one path share."""

    def __init__(self) -> None:
        self.calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self.calls_inside: weakref.WeakSet[_Call] = weakref.WeakSet()  # for the files in this folder
        self.committing = threading.Lock()
        self.committed = 0  # the number of the save that is in place
        self.last_save: Callable[[], OrderedSave | None] = lambda: None


class _Process:
    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()  # a signal's handler may save
        self.places: weakref.WeakValueDictionary[Identity, _Place] = weakref.WeakValueDictionary()
        self.unconfirmed: set[OrderedSave] = set()  # neither stored, nor known by their callers to be lost
        self.pending_at_exit: set[OrderedSave] = set()


_process = _Process()


class _Call:
    def _join(self, identities: Iterable[Identity]) -> set["_Call"]:
        """Take a place in the order. Returns the earlier calls that touch the same files."""
        earlier: set[_Call] = set()
        self._places: list[_Place] = []
        with _process.lock:
            self.number = next(_numbers)
            for identity in identities:
                above = identity._replace(path=posixpath.dirname(identity.path))
                place, folder = (_process.places.setdefault(key, _Place()) for key in (identity, above))
                earlier.update(place.calls, place.calls_inside, folder.calls)
                place.calls.add(self)
                folder.calls_inside.add(self)
                self._places += place, folder
        return earlier - {self}


class OrderedLoad(_Call):
    """Wait for `earlier_saves`, and `release` once a later save can no longer change what is read."""

    def __init__(self, location: Location) -> None:
        self.released: Future[None] = Future()
        earlier = self._join({location.identity, location.resolved().identity})
        saves = [call for call in earlier if isinstance(call, OrderedSave)]
        events = [save.ended for save in saves if save.ended and save.number > save.place.committed]
        self.earlier_saves = keep_gates(b"load", [event for event in events if not event.done()])

    def release(self) -> None:
        if not self.released.done():
            self.earlier_saves = []
            self.released.set_result(None)


class _Storing:
    """Stores one tree, once, for whichever of the saves that share it comes first."""

    def __init__(self, number: int, replacement: Replacement) -> None:
        self.number = number
        self.replacement: Replacement | None = replacement  # None once it has begun
        self._error: BaseException | None = None

    def run(self, place: _Place) -> None:
        with place.committing:
            with _process.lock:
                replacement, self.replacement = self.replacement, None
            if replacement is not None:
                try:
                    if self.number > place.committed:
                        replacement.commit()
                        place.committed = self.number
                except BaseException as error:
                    self._error = error
                finally:
                    replacement.discard()
        if self._error is not None:
            raise self._error


class OrderedSave(_Call):
    """Takes its place in the order when it is made. `submit` queues its last step.

    With `replaces_folder`, the file is its folder's checkpoint, so a save to that folder may overtake it.
    """

    def __init__(self, location: Location, replaces_folder: bool = False) -> None:
        self.name = location.name
        self.ended: WaitEvent[Any] | None = None  # an event of our own, since callers may cancel theirs
        self.is_lost = False
        self._is_abandoned = False
        # Only the queued operation holds the copy, which therefore goes if that never runs.
        self._replaceable: Callable[[], _Storing | None] = lambda: None
        self._gates: weakref.WeakSet[WaitEvent[Any]] = weakref.WeakSet()
        earlier = self._join([location.identity])
        self.place = self._places[1 if replaces_folder else 0]
        loads = (call.released for call in earlier if isinstance(call, OrderedLoad))
        self.earlier_loads = [released for released in loads if not released.done()]

    def submit(
        self,
        engine: Engine,
        replacement: Replacement,
        gates: list[WaitEvent[Any]],
        queued: list[WaitEvent[None]],
        prepare: Callable[[], None] | None = None,
    ) -> WaitEvent[None]:
        """Queue the commit, after the caller's `gates`, the `queued` work on its files, and `prepare`.

        A save with neither of the last two is only a copy in memory. If the one before it is too, and has
        not begun, that one gives up its copy and stores this one's, unless this one waits for more.
        """
        engine.check_open(b"save")
        storing = _Storing(self.number, replacement)
        with _process.lock:
            if not (queued or prepare or self.earlier_loads):
                self._gates.update(gates)
                storing = self._shared_with_previous(storing)
                self._replaceable = weakref.ref(storing)
            self.place.last_save = weakref.ref(self)
            _process.unconfirmed.add(self)
        exiting.before_exit(_note_pending_saves)
        after = [*gates, *queued, *map(_event_for, self.earlier_loads)]
        event = running.run(engine, partial(self._store, storing, prepare), name=b"save", after=after)
        [self.ended] = keep_gates(b"save", event)
        weakref.finalize(event, self.abandon).atexit = False
        return event

    def _shared_with_previous(self, own: _Storing) -> _Storing:
        previous = self.place.last_save()
        waiting = previous._replaceable() if previous and self._gates <= previous._gates else None
        if waiting is None or waiting.replacement is None:
            return own
        waiting.number, waiting.replacement = own.number, own.replacement
        return waiting

    def _store(self, storing: _Storing, prepare: Callable[[], None] | None) -> None:
        try:
            if prepare is not None:
                prepare()
            storing.run(self.place)
        except BaseException as error:
            if self._is_abandoned:
                self.report(error)
            raise
        _process.unconfirmed.discard(self)

    def abandon(self) -> None:
        """Nobody can look at its event any more, so a failure that nobody has seen must be told."""
        self._is_abandoned = True
        if self in _process.unconfirmed and self.ended is not None and self.ended.done():
            if has_unseen_failure(self.ended):
                self.report(self.ended.exception())
            if not self.is_lost:
                _process.unconfirmed.discard(self)

    def report(self, error: BaseException | None) -> None:
        if not self.is_lost:
            self.is_lost = True
            _logger.error("The save to %s was not stored, and nobody awaited it", self.name, exc_info=error)


def _event_for(released: Future[None]) -> WaitEvent[None]:
    event = private_engine("cpu").event()  # closing the save's own runtime would fail it
    released.add_done_callback(lambda _: None if event.done() else event.set_result())
    return event


def _note_pending_saves() -> None:
    # Exit may fail them by closing their runtime, which takes its own failures as seen.
    _process.pending_at_exit = {
        save for save in _process.unconfirmed.copy() if save.ended and not save.ended.done()
    }


@exiting.after_work
def _report_lost_saves() -> None:
    for save in sorted(_process.unconfirmed.copy(), key=lambda save: save.number):
        if save.ended is not None and save in _process.pending_at_exit:
            save.report(save.ended.exception() if save.ended.done() else None)  # Ctrl-C leaves it pending
        save.abandon()
        if save.is_lost and save.place.last_save() is save:
            exiting.fail()
