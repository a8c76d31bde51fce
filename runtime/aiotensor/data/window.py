"""The batches being made ahead of the consumer. They take only memory that is free, and give it back."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from aiotensor._native.engine import Engine
from aiotensor._native.view import View
from aiotensor.errors import OutOfMemoryError
from aiotensor.events import WaitEvent


class Draft(ABC):
    """All that is needed to make one batch, as often as it takes."""

    __slots__ = ("number", "views")

    skipped: Sequence[Exception] = ()  # of samples that are left out, for `on_error`
    is_empty = False  # no sample is left, so there is no batch

    def __init__(self, number: int) -> None:
        self.number = number
        self.views: list[View] | None = None  # once it has been submitted

    @abstractmethod
    def submit(self, only_if_free: bool) -> list[View] | None: ...

    @abstractmethod
    def assemble(self, views: list[View]) -> Any:
        """The user's batch, once the views are ready."""


class Window:
    """Drafts may be added, and memory asked back, from any thread."""

    def __init__(self, engine: Engine, depth: int, first: int) -> None:
        self.engine = engine
        self._depth = depth
        self._next = first  # the number that the consumer will take next
        self._unsent = first  # the first number after those that are submitted
        self._drafts: dict[int, Draft] = {}
        self._lock = threading.RLock()  # a finaliser may close the window under a call to it
        self._demanded = first  # the number that the consumer has last asked for
        self._news = threading.Condition(self._lock)
        self._frees: list[WaitEvent[None]] = []
        self.taken: Draft | None = None  # until the consumer has it
        # The last one delivered, for the next `add` to drop. Freeing PyTorch's samples in the consumer would
        # pass the GIL to and fro for each one.
        self._spent: Draft | None = None
        self.closed = False
        engine.prefetchers.add(weakref.ref(self, engine.prefetchers.discard))

    def is_closed(self) -> bool:
        return self.closed

    def put(self, draft: Draft) -> None:
        """`add`, for the consumer itself, whose next `take` will submit it."""
        self._drafts[draft.number] = draft

    def add(self, draft: Draft) -> None:
        self._spent = None
        with self._lock:
            if not self.closed:
                self._drafts[draft.number] = draft
                self._top_up()

    def demand(self) -> None:
        """Hear that the consumer now waits for its next batch."""
        with self._lock:
            self._demanded = self._next
            self._news.notify_all()

    def wait_for_room(self, number: int, nbytes: int) -> None:
        """Block until batch `number` may take `nbytes` by itself: they are free, or its turn has come."""
        with self._lock:
            self._news.wait_for(lambda: number <= self._demanded or self.closed or self._is_free(nbytes))

    def _is_free(self, nbytes: int) -> bool:
        host, device, *_ = self.engine.stats()
        pools = [host] if self.engine.unified else [host, device]
        return all(not pool["waiting"] and pool["in_use"] + nbytes <= pool["limit"] for pool in pools)

    def take(self, number: int) -> Draft | None:
        """The next draft, submitted, or None once closed. Only this one may wait for memory."""
        with self._lock:
            if self.closed:
                return None
            self.taken = draft = self._drafts.pop(number)
            if draft.views is not None:
                self._next = number + 1
                self._top_up()
                return draft
        # Outside the lock: if memory is short, this asks every window to give way. Until `_next` moves on,
        # nothing later is submitted, which would take the memory first.
        views = draft.submit(False)
        with self._lock:
            draft.views = views
            if self.closed:
                self._abandon(draft)
                return None
            self._next = number + 1
            self._top_up()
        return draft

    def hand_over(self) -> bool:
        """Make the taken draft the consumer's, unless closing has freed it."""
        with self._lock:
            if self.taken is None:
                return False
            self.taken.views = None
            self._spent, self.taken = self.taken, None
            return True

    def _top_up(self) -> None:
        number = self._unsent if self._unsent > self._next else self._next
        while number < self._next + self._depth and (draft := self._drafts.get(number)) is not None:
            try:
                draft.views = draft.submit(True)
            except OutOfMemoryError:  # it can never fit, which the consumer hears when its turn comes
                break
            if draft.views is None:
                break
            number += 1
        self._unsent = number

    def give_way(self) -> None:
        """Free what was made ahead, since somebody waits for memory, and look less far ahead from now on."""
        with self._lock:
            self._spent = None
            sent = [draft for draft in list(self._drafts.values()) if draft.views is not None]
            if sent:
                self._depth = len(sent) - 1
                self._unsent = self._next
            for draft in sent:
                self._discard(draft)

    def _discard(self, draft: Draft) -> None:
        views, draft.views = draft.views or [], None
        self._frees = self.unfinished() + [view.free(None) for view in views if not view.freed]

    def _abandon(self, taken: Draft) -> None:
        # It may be waiting for memory that the consumer holds, and then closing must not wait for it.
        frees = self._frees
        self._discard(taken)
        if not self._is_free(0):
            self._frees = frees

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.give_way()
            self._drafts.clear()
            if self.taken is not None:
                self._abandon(self.taken)
                self.taken = None
            self._news.notify_all()

    def unfinished(self) -> list[WaitEvent[None]]:
        """The frees of discarded batches that workers are still writing."""
        return [event for event in self._frees if not event.done()]
