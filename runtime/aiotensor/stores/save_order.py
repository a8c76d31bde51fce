"""Saves to one place take effect in the order of their calls, however long each takes."""

import itertools
import os
import posixpath
import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

from aiotensor.events import WaitEvent
from aiotensor.stores.sources import Identity, Location

_numbers = itertools.count(1)


class _Destination:
    """What the saves to one place share."""

    def __init__(self) -> None:
        self.committing = threading.Lock()
        self.committed = 0  # the number of the save that is in place


class _UnderWay:
    """The saves of this process that have not ended, and their destinations."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()  # a signal's handler may save
        self.destinations: WeakValueDictionary[Identity, _Destination] = WeakValueDictionary()
        self.saves: WeakValueDictionary[int, OrderedCommit] = WeakValueDictionary()


_under_way = _UnderWay()


class OrderedCommit:
    """The last step of a save, which takes its place in the order when it is made. Calling it blocks.

    It runs `commit`, unless a later save to `location` is in place by then, and then `discard` in any case.
    Whoever queues it sets `ended` to the save's event.
    """

    def __init__(self, location: Location, commit: Callable[[], None], discard: Callable[[], None]) -> None:
        self._commit = commit
        self._discard = discard
        self.identity = location.identity
        self.ended: WaitEvent[None] | None = None
        with _under_way.lock:
            self._number = next(_numbers)
            self._destination = _under_way.destinations.setdefault(self.identity, _Destination())
            _under_way.saves[self._number] = self

    def __call__(self) -> None:
        with self._destination.committing:
            try:
                if self._number > self._destination.committed:
                    self._commit()
                    self._destination.committed = self._number
            finally:
                self._discard()


def saves_under_way(location: Location) -> list[WaitEvent[None]]:
    """The saves, called so far, that may yet change what a load of `location` gives.

    They go to that place, to the folder that it is in, or to a file in it.
    """
    with _under_way.lock:
        saves = list(_under_way.saves.values())
    wanted = {location.identity, location.resolved().identity} if saves else set()
    around = wanted | set(map(_folder_of, wanted))
    found = (save for save in saves if save.identity in around or _folder_of(save.identity) in wanted)
    return [save.ended for save in found if save.ended is not None and not save.ended.done()]


def _folder_of(identity: Identity) -> Identity:
    return identity._replace(path=posixpath.dirname(identity.path))
