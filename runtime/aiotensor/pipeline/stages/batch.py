"""The `batch` stage: by count, by weight and by deadline."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Any

from aiotensor.pipeline.checks import as_weight
from aiotensor.pipeline.stages.base import STRIDE, Stage, deliverable
from aiotensor.pipeline.task_group import TaskGroup

# The most seconds that one step spends calling the user's `weight`, which runs on the loop.
_WEIGHING_SECONDS = 0.0002


class Batch(Stage):
    """Fills one open batch, and moves it to `ready` when it is full, or overdue and wanted."""

    def __init__(
        self,
        name: str,
        group: TaskGroup,
        upstream: Stage,
        *,
        size: int,
        max_wait: float | None,
        weight: Callable[[Any], float] | None,
    ) -> None:
        super().__init__(name, group, upstream, 1)
        self._upstream = upstream
        self._size = size
        self._max_wait = max_wait
        self._weight = weight
        self._open: list[Any] = []
        self._open_weight: float = 0
        self._inputs = 0
        self._timer: asyncio.TimerHandle | None = None
        # How many items the open batch had when its deadline passed; 0 until then.
        self._overdue_at = 0

    def step(self) -> bool:
        upstream = self._upstream
        moved = False
        if len(self.ready) < self.capacity:
            upstream.flush_overdue()
            moved = bool(upstream.ready)
        if moved:
            if self._weight is None:
                self._fill_by_count()
            else:
                self._fill_by_weight(self._weight)
        if upstream.spent:
            self._finish(upstream.error)
            return True
        if self._open and self._max_wait is not None and self._timer is None:
            self._timer = self._group.loop.call_later(self._max_wait, self._expire)
        return moved

    def _fill_by_count(self) -> None:
        waiting = self._upstream.ready
        count = min(len(waiting), self._size - len(self._open), STRIDE)
        take = waiting.popleft
        self._open += [take() for _ in range(count)]
        if len(self._open) == self._size:
            self._emit()

    def _fill_by_weight(self, weigh: Callable[[Any], float]) -> None:
        waiting, emitted = self._upstream.ready, self._items
        began = perf_counter()
        while waiting and self._items == emitted and perf_counter() - began < _WEIGHING_SECONDS:
            item = waiting.popleft()
            try:
                weight = as_weight("Pipeline.batch", weigh(item))
            except BaseException as error:
                self._failed += 1
                self._finish(deliverable(error, f"weight of {self.name}"))
                break
            if self._open and self._open_weight + weight > self._size:
                self._emit()
            self._open.append(item)
            self._open_weight += weight
            if self._open_weight >= self._size:
                self._emit()
        self._busy_seconds += perf_counter() - began

    def _expire(self) -> None:
        # The batch is not cut here. While the next stage is busy, waiting costs it nothing and it may grow.
        self._overdue_at = len(self._open)
        self._group.wake()

    def flush_overdue(self) -> None:
        if not self._overdue_at or self.ready:
            return
        # Items that are already waiting go along, but an endless supply must not defeat the deadline.
        backlog = self._upstream.ready or self._upstream.held_back
        if not backlog or len(self._open) >= self._overdue_at + STRIDE:
            self._emit()

    def _emit(self) -> None:
        self.ready.append(self._open)
        self._items += 1
        self._inputs += len(self._open)
        self._tally(self._inputs)
        self._reset()

    def _finish(self, error: BaseException | None) -> None:
        if self._open:
            self._emit()
        self.end(error)

    def _reset(self) -> None:
        self._open = []
        self._open_weight = 0
        self._overdue_at = 0
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _halt(self) -> None:
        self._reset()
