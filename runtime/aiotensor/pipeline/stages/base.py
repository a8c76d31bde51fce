"""What all stages share: a queue of results, a bound on it, a way to end, and figures."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from time import perf_counter
from typing import Any

from aiotensor.pipeline.stats import StageStats
from aiotensor.pipeline.task_group import TaskGroup

# The most items that a stage handles in one step, and the widest that a window grows.
STRIDE = 256

# A stage's window is the most items that it may hold. It grows to hold what is taken from it in this many
# seconds. Small, quick items then share their wake-ups, while large ones, which cannot be made that quickly,
# never pile up.
_WINDOW_SECONDS = 0.004

# Whoever awaits an item would take these for the end of the stream, or for their own cancellation.
MISLEADING_ERRORS = (StopIteration, StopAsyncIteration, asyncio.CancelledError)


def as_failure(error: BaseException, origin: str) -> RuntimeError:
    """A RuntimeError caused by `error`, for an error from user code that cannot be passed on as it is."""
    wrapped = RuntimeError(f"{origin} raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


def deliverable(error: BaseException, origin: str) -> BaseException:
    """`error`, or a RuntimeError in its place if it would mislead the consumer."""
    return as_failure(error, f"Pipeline: {origin}") if isinstance(error, MISLEADING_ERRORS) else error


class Stage(ABC):
    """A state machine that the pump steps on the loop. The next stage takes its results from `ready`.

    The pump is `Run._pump`, which calls every stage's `step` until nothing moves. Only the user's code runs
    in tasks and threads. So an item is always in some queue, and cancelling an await cannot lose it.
    """

    concurrency = 1
    keeps_order = True

    def __init__(self, name: str, group: TaskGroup, upstream: "Stage | None", window: int) -> None:
        self.name = name
        self.ready: deque[Any] = deque()
        # Once ended, nothing more joins `ready`; `error`, if any, belongs after its last item.
        self.ended = False
        self.error: BaseException | None = None
        self.cleanup_error: BaseException | None = None
        # Free room in the prefetch after this stage. This stage may hold that many more items.
        self.lent = 0
        # More results could be made at once, so a batch that is past its deadline should wait for them.
        self.held_back = False
        # Windows never grow behind an async source. That is often a bounded queue of requests, and its owner
        # counts on a slow stage to fill it.
        self.may_widen: bool = upstream is None or upstream.may_widen

        # Wherever results and inputs are not one to one: how many results there were, and of how many inputs.
        self._tallies: deque[tuple[int, int]] = deque()
        self._surplus = 0
        self._group = group
        self._before = upstream
        self._window = self._least_window = window
        self._items = self._failed = 0
        self._busy_seconds = self._starved_seconds = self._blocked_seconds = self._queued_seconds = 0.0
        self._starved = self._blocked = 0.0
        self._queued = self._lap_taken = 0
        self._sampled = self._lap_began = perf_counter()

    @abstractmethod
    def step(self) -> bool:
        """Do what can be done without waiting, and say whether anything moved."""

    def flush_overdue(self) -> None:  # noqa: B027
        """Called when the next stage is idle: a batch that is past its deadline should leave now."""

    def _halt(self) -> None:  # noqa: B027
        """Tell the stage's tasks and threads to stop."""

    def release(self) -> None:  # noqa: B027
        """Drop unfinished work, once no task or thread is left."""

    def end(self, error: BaseException | None = None) -> None:
        """Make no more results, and stop the stages before this one."""
        if not self.ended:
            self.error = error
            self.ended = True
            self._halt()
            if self._before is not None:
                self._before.discard()

    def _tally(self, inputs: int) -> None:
        """Note that the results so far account for so many inputs."""
        if self._group.receipts is not None:
            self._tallies.append((self._items, inputs))

    def inputs_of(self, results: int) -> int:
        """How many inputs the first `results` account for. It is asked for ever more."""
        while self._tallies and self._tallies[0][0] <= results:
            counted, inputs = self._tallies.popleft()
            self._surplus = inputs - counted
        return results + self._surplus

    def discard(self) -> None:
        """End, dropping the results that have not been taken."""
        self.end()
        self.ready.clear()
        self.error = None

    @property
    def spent(self) -> bool:
        return self.ended and not self.ready

    @property
    def capacity(self) -> int:
        return self._window + self.lent

    def _fit_window(self) -> None:
        """Resize the window, by at most a factor of two, to the rate at which results were last taken."""
        if not self.may_widen:
            return
        now = perf_counter()
        taken = self._items - len(self.ready) - self._lap_taken
        seconds = now - self._lap_began
        if taken >= self._window or (taken > 0 and seconds > _WINDOW_SECONDS):
            wanted = int(taken * _WINDOW_SECONDS / max(seconds, 1e-9))
            self._window = max(min(wanted, 2 * self._window, STRIDE), self._window // 2, self._least_window)
            self._lap_taken += taken
            self._lap_began = now

    def _waiting(self) -> tuple[float, float]:
        """The shares of the stage that are now starved and blocked."""
        if len(self.ready) >= self.capacity:
            return 0.0, 1.0
        return float(self._before is not None), 0.0

    def _unfinished_seconds(self, now: float) -> float:
        """Time in calls that have not been counted yet, so that a stuck stage shows as busy."""
        return 0.0

    def sample(self, now: float) -> None:
        """Count the time since the last sample as spent in the state that was seen then."""
        seconds = now - self._sampled
        self._sampled = now
        self._starved_seconds += self._starved * seconds
        self._blocked_seconds += self._blocked * seconds
        self._queued_seconds += self._queued * seconds
        self._queued = len(self.ready)
        self._starved, self._blocked = (0.0, 0.0) if self.ended else self._waiting()

    def stats(self, now: float, elapsed: float) -> StageStats:
        unsampled = max(now - self._sampled, 0.0)
        busy = (self._busy_seconds + self._unfinished_seconds(now)) / self.concurrency
        return StageStats(
            name=self.name,
            concurrency=self.concurrency,
            items=self._items,
            failed=self._failed,
            throughput=self._items / elapsed,
            busy=min(busy / elapsed, 1.0),
            starved=min((self._starved_seconds + self._starved * unsampled) / elapsed, 1.0),
            blocked=min((self._blocked_seconds + self._blocked * unsampled) / elapsed, 1.0),
            queued=len(self.ready),
            mean_queued=(self._queued_seconds + self._queued * unsampled) / elapsed,
            capacity=self.capacity,
        )
