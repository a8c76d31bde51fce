"""Predicting how long a batch will take, so that a `Batcher` spends no work on answers that would be late."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median_low

from aiotensor.serving.batch_queue import Request

_REMEMBERED = 16  # batches
_MARGIN = 1.1  # an answer that is a little late is worth nothing, and has cost as much as any other


class BatchTimes:
    """A line through the latest batches: seconds = fixed + slope x size.

    A GPU's time is mostly fixed, and a CPU's mostly grows with the size. The line is fitted by ranks, so that
    one slow batch, such as a warm-up, does not move it. Before the first batch it predicts 0.
    """

    def __init__(self) -> None:
        self._latest: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)
        self._line: tuple[float, float] | None = (0, 0)  # None until it is next needed

    def note(self, size: float, seconds: float) -> None:
        self._latest.append((size, seconds))
        self._line = None

    def _fit(self) -> tuple[float, float]:
        if self._line is None:
            points = sorted(self._latest)
            pairs = zip(points, points[len(points) // 2 :], strict=False)
            slopes = [(t2 - t1) / (size2 - size1) for (size1, t1), (size2, t2) in pairs if size2 > size1]
            # Sizes that hardly differ give any slope. A real one lies between none and proportional.
            proportional = median_low([seconds / size for size, seconds in points if size] or [0])
            slope = min(max(median_low(slopes or [0]), 0), proportional)
            rests = sorted(seconds - slope * size for size, seconds in points)
            fixed = max(rests[(len(rests) - 1) * 9 // 10], 0)  # nine batches in ten were no slower
            self._line = _MARGIN * fixed, _MARGIN * slope
        return self._line

    def seconds(self, size: float) -> float:
        fixed, slope = self._fit()
        return fixed + slope * size

    def until_answered(self, size: float, queued: float, max_size: float, slots: Iterable[float]) -> float:
        """Seconds to answer a request that has `queued` before it. `slots` says when each will be free."""
        free = sorted(slots)
        batches, company = divmod(queued, max_size)
        rounds, slot = divmod(int(batches), len(free))
        return free[slot] + rounds * self.seconds(max_size) + self.seconds(company + size)

    def too_late(self, batch: list[Request], size: float, now: float) -> list[Request]:
        """The requests to drop from a batch of `size` that would leave now.

        A batch is made smaller for a request that has half of its timeout left, but not for one with less.
        Under overload the oldest is always nearly due, and every batch would shrink to that one.
        """
        if len(self._latest) < 2:  # these have waited out what may have been a warm-up
            return []
        late = []
        for request in sorted(batch, key=lambda request: request.deadline):
            half = (request.deadline - request.came) / 2
            needed = max(self.seconds(request.size), min(self.seconds(size), half))
            if now + needed > request.deadline and not request.found_idle:
                late.append(request)
                size -= request.size
        return late

    def room(self, batch: list[Request], now: float) -> float:
        """The largest size at which `batch` is in time for all of it that could be in time alone."""
        fixed, slope = self._fit()
        limits = [((request.deadline - now - fixed) / slope, request.size) for request in batch if slope]
        return min((limit for limit, alone in limits if limit >= alone), default=math.inf)
