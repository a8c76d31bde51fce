"""The batches being made ahead of the consumer. They take only memory that is free, and give it back."""

import threading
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
        self._depth = depth
        self._next = first  # the number that the consumer will take next
        self._unsent = first  # the first number after those that are submitted
        self._drafts: dict[int, Draft] = {}
        self._lock = threading.RLock()  # a finaliser may close the window under a call to it
        self._frees: list[WaitEvent[None]] = []
        self.taken: Draft | None = None  # until the consumer has it
        self.closed = False
        engine.prefetchers.add(self)

    def put(self, draft: Draft) -> None:
        """`add`, for the consumer itself, whose next `take` will submit it."""
        self._drafts[draft.number] = draft

    def add(self, draft: Draft) -> None:
        with self._lock:
            if not self.closed:
                self._drafts[draft.number] = draft
                self._top_up()

    def take(self, number: int) -> Draft:
        """Hand a draft over, submitted. Only this one may wait for memory."""
        with self._lock:
            self.taken = draft = self._drafts.pop(number)
            self._next = number + 1
            if draft.views is not None:
                self._top_up()
                return draft
        # Outside the lock: if memory is short, this asks every window to give way.
        draft.views = draft.submit(False)
        with self._lock:
            self._top_up()
        return draft

    def _top_up(self) -> None:
        number = max(self._unsent, self._next)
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
            sent = [draft for draft in list(self._drafts.values()) if draft.views is not None]
            if sent:
                self._depth = len(sent) - 1
                self._unsent = self._next
            for draft in sent:
                self._discard(draft)

    def _discard(self, draft: Draft) -> None:
        views, draft.views = draft.views or [], None
        self._frees = self.unfinished() + [view.free(None) for view in views if not view.freed]

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.give_way()
            self._drafts.clear()
            if self.taken is not None:
                self._discard(self.taken)
                self.taken = None

    def unfinished(self) -> list[WaitEvent[None]]:
        """The frees of discarded batches that workers are still writing."""
        return [event for event in self._frees if not event.done()]
