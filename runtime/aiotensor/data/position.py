"""Where a loader is. Each loop over it has a place of its own, and the loader knows where the next begins.

A *look* is a loop that is dropped after one batch, as `next(iter(loader))` is. It moves nothing, unless the
loop before it was a look too: a program that only ever looks must not get one batch for ever.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiotensor.data.read_ahead import batches_read_ahead
from aiotensor.pipeline.receipts import BlindRead, Receipts, blind_read


@dataclass(eq=False, slots=True)
class Place:
    epoch: int
    batch: int = 0  # the next one
    mark: Any = None  # what else the loader needs in order to go on from here
    is_exact: bool = True

    def check_exact(self) -> None:
        if not self.is_exact:
            raise RuntimeError(
                "state_dict: a Pipeline with ordered=False has passed on some batches before earlier ones, "
                "and a state cannot say which. Leave ordered=True in its map stages"
            )


class Loop:
    """One pass over a loader."""

    def __init__(self, position: "Position", start: Place, batches: int | None) -> None:
        self.start = start
        self.place = Place(start.epoch, start.batch, start.mark)
        self.batches = batches  # of the whole epoch, if that is certain
        self.taken = 0
        self.is_counted = False  # the user chose its epoch with `set_epoch`, so inner loops use up none
        self.passes_missed = 0  # other loops that have finished since its last batch; at two it is forgotten
        # What undoing it needs: the place of the next loop, and the open loop that had taken the last batch.
        self.successor: Place | None = None
        self.interrupted: Loop | None = None
        self._position = position
        self._receipts: Receipts | None = None
        self._read_ahead: int | None = None  # known from its first batch on
        self._held: deque[Callable[[], object]] = deque()  # the counts of the batches that were read ahead
        self._has_ended = False

    def defer(self, receipts: Receipts | None) -> None:
        """With `receipts`, a pipeline reads it from now on, and a batch counts only once it has left that."""
        if receipts is not None:
            self._receipts = receipts
            receipts.on_close(self._receipts_closed)

    @property
    def is_complete(self) -> bool:
        """A loop that has taken every batch need not ask for one more to finish."""
        return self.taken > 1 and self.place.batch == self.batches

    def deliver(self, count: Callable[..., object], *arguments: Any) -> None:
        """Call `count` for a batch that is handed out, once whatever reads ahead has passed it on."""
        if self._read_ahead is None:
            self._read_ahead, self._position.reader = batches_read_ahead(), blind_read.get()
        if self._receipts is not None:
            self._receipts.add(partial(count, *arguments))
        elif not self._read_ahead:
            count(*arguments)
        else:
            self._held.append(partial(count, *arguments))
            if len(self._held) > self._read_ahead:
                self._held.popleft()()

    def count(self, batch: int, mark: Any) -> None:
        """Hear that the consumer has the batch before number `batch`."""
        place = self.place
        place.batch, place.mark = batch, mark
        self.taken += 1
        if self._receipts is not None:
            place.is_exact = self._receipts.are_in_order
        if self._position.latest is not self or self.passes_missed:
            self._position.turn_to(self)

    def finish(self) -> None:
        """Hear that it has asked for a batch after its last."""
        self._has_ended = True
        while self._held:
            self._held.popleft()()
        self.leave()

    def leave(self, has_failed: bool = False) -> None:
        """Hear that it will take no more batches."""
        self._held.clear()
        if self._receipts is None:
            self._position.end(self, self._has_ended, has_failed)

    def _receipts_closed(self, are_drained: bool) -> None:
        self._position.end(self, self._has_ended and are_drained, False)


class Position:
    """Each loop has an epoch of its own. With `restarts`, one that is left early is started again instead."""

    def __init__(self, restarts: bool = False) -> None:
        self._restarts = restarts
        self._lock = threading.RLock()  # a loop may be stopped by another thread, or by a finaliser
        self.go_to(Place(0))

    def go_to(self, place: Place, next_epoch: int | None = None, is_counted: bool = False) -> None:
        """Have the next loop begin at `place`, and the one after it at `next_epoch`."""
        self.upcoming = self._resting = place  # `_resting` is the place while no loop is under way
        self._unused = place.epoch + 1 if next_epoch is None else next_epoch  # the epoch after `upcoming`
        self._open: list[Loop] = []  # a loop that began before this counts again once it takes a batch
        self.latest: Loop | None = None  # the one that took the last batch
        self.reader: BlindRead | None = None  # the pipeline that read the latest loop through a wrapper
        self._was_look, self._is_counted = False, is_counted

    def _under_way(self) -> list[Loop]:
        """The open loops, less any that may be a look which was kept; or else one that has just begun."""
        loops = [loop for loop in self._open if loop.taken > 1 or loop is self.latest]
        return loops or [loop for loop in self._open[-1:] if not loop.taken]

    @property
    def is_under_way(self) -> bool:
        return any(loop.taken > 1 for loop in self._open)

    @property
    def epoch(self) -> int:
        """That of the outermost loop under way, or else of the next."""
        return next((loop.place for loop in self._under_way()), self.upcoming).epoch

    @property
    def place(self) -> Place:
        """That of the loop under way, or else where the last one stopped."""
        if self.reader is not None and not self.reader.is_drained and self.reader is not blind_read.get():
            raise RuntimeError(
                "state_dict: a Pipeline or another loader reads ahead of its consumer, and has this loader "
                "through a wrapper such as enumerate or a generator, so a resume would skip batches. Give it "
                "the loader itself, or take the state inside that generator"
            )
        loops = self._under_way()
        if len(loops) > 1 or any(loop.passes_missed > 1 for loop in loops):
            raise RuntimeError(
                "state_dict: more than one loop is reading this loader, so its place is not clear. Close the "
                "iterator that you no longer use; or keep the one that matters, `batches = iter(loader)`, "
                "and call batches.state_dict()"
            )
        return loops[0].place if loops else self._resting

    def epoch_after(self, place: Place) -> int:
        """The epoch of the loop that follows one at `place`. Other loops may have used those in between."""
        if place is self.upcoming:
            return self._unused
        owner = next((loop for loop in self._open if loop.place is place), None)
        is_counted = self._restarts or (owner is not None and owner.is_counted)
        return place.epoch + 1 if is_counted else max(self.upcoming.epoch, place.epoch + 1)

    def begin(self, batches: int | None) -> Loop:
        with self._lock:
            loop = Loop(self, self.upcoming, batches)
            loop.is_counted, self._is_counted = self._is_counted, False
            self.upcoming, self._unused = Place(self._unused), self._unused + 1
            loop.successor, loop.interrupted = self.upcoming, self.latest
            self._open.append(loop)
            return loop

    def settle(self) -> None:
        """Before a loop begins: finish those that have taken every batch."""
        for loop in list(self._open):
            if loop.is_complete:
                self.end(loop, True, False)

    def turn_to(self, loop: Loop) -> None:
        with self._lock:
            self.latest, loop.passes_missed = loop, 0
            if loop not in self._open:
                self._open.append(loop)

    def end(self, loop: Loop, is_finished: bool, has_failed: bool) -> None:
        with self._lock:
            if loop not in self._open:
                return
            self._open.remove(loop)
            interrupted, loop.interrupted = loop.interrupted, None  # or each would keep all before it
            if self.latest is loop:
                self.latest = None
            epoch, is_finished = loop.place.epoch, is_finished or loop.is_complete
            is_look = loop.taken == 1 and not (is_finished or has_failed)
            if (is_look and not self._was_look) or not (loop.taken or is_finished):
                self._was_look |= is_look
                self._undo(loop, interrupted)
                return
            self._was_look = is_look
            if self._restarts and not is_finished:
                self._start_at(Place(epoch, 0, None if loop.start.batch else loop.start.mark))
            elif self._restarts or loop.is_counted or self.upcoming.epoch <= epoch:
                self._start_at(Place(epoch + 1))
            self._resting = self.upcoming if is_finished else loop.place
            for other in self._open if is_finished else ():
                other.passes_missed += 1

    def _start_at(self, place: Place) -> None:
        self.upcoming, self._unused = place, place.epoch + 1

    def _undo(self, loop: Loop, interrupted: Loop | None) -> None:
        if self.upcoming is loop.successor:  # or else a later loop has begun, and the count stands
            self.upcoming, self._unused = loop.start, self.upcoming.epoch
            self._is_counted = loop.is_counted
        if loop.taken and self.latest is None:
            self.latest = interrupted
