"""The requests that wait in a `Batcher`, and which of them go together."""

import asyncio
import bisect
import heapq
import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import Any

# In a batch by length, at least this share of rows x longest is items, and the rest is padding.
LEAST_REAL_SHARE = 0.8

_size: Callable[["Request"], float] = attrgetter("size")


class Request:
    """One call of a batcher. `size` is in the units of `max_size`, and times are `perf_counter`'s."""

    # A call with a timeout sets these three.
    deadline = math.inf
    found_idle = False
    timer: asyncio.TimerHandle | None = None

    def __init__(self, reply: asyncio.Future[Any], item: Any, size: float, came: float) -> None:
        self.reply = reply  # done once its caller has been answered, or has given up
        self.item = item
        self.size = size
        self.came = came


class RequestQueue:
    """First come, first served. A batch's size is the sum of its requests'."""

    def __init__(self) -> None:
        self.requests: OrderedDict[Request, None] = OrderedDict()  # oldest first
        self.total: float = 0

    def add(self, request: Request) -> None:
        self.requests[request] = None
        self.total += request.size

    def remove(self, batch: list[Request]) -> None:
        for request in batch:
            del self.requests[request]
            self.total -= request.size
        if not self.requests:
            self.total = 0  # sheds rounding errors

    def size_of(self, batch: list[Request]) -> float:
        return sum(map(_size, batch))

    def fills(self, room: float) -> bool:
        return self.total >= room

    def next_batch(self, room: float) -> list[Request]:
        """The oldest request and those that fit in `room` with it. They stay queued."""
        batch: list[Request] = []
        size: float = 0
        for request in self.requests:
            if not request.reply.done():  # a cancelled caller withdraws only when its task next runs
                if size + request.size > room and batch:
                    break
                batch.append(request)
                size += request.size
        return batch


class LengthQueue(RequestQueue):
    """The oldest request goes with those nearest to it in length. A batch's size is rows x longest."""

    def __init__(self) -> None:
        super().__init__()
        self._by_length: list[Request] = []  # those of one length are oldest first

    def _index(self, request: Request) -> int:
        return self._by_length.index(request, bisect.bisect_left(self._by_length, request.size, key=_size))

    def add(self, request: Request) -> None:
        super().add(request)
        bisect.insort(self._by_length, request, key=_size)

    def remove(self, batch: list[Request]) -> None:
        super().remove(batch)
        for request in batch:
            del self._by_length[self._index(request)]

    def size_of(self, batch: list[Request]) -> float:
        return len(batch) * max(map(_size, batch), default=0)

    def fills(self, room: float) -> bool:
        return len(self._by_length) * self._by_length[-1].size >= room

    def next_batch(self, room: float) -> list[Request]:
        oldest = next((request for request in self.requests if not request.reply.done()), None)
        if oldest is None:
            return []
        place, ordered = self._index(oldest), self._by_length
        downward = groupby(map(ordered.__getitem__, range(place - 1, -1, -1)), _size)
        shorter = (request for _, alike in downward for request in reversed(list(alike)))  # oldest first
        longer = map(ordered.__getitem__, range(place + 1, len(ordered)))
        batch, rows = [oldest], 1
        real = longest = oldest.size
        for request in heapq.merge(shorter, longer, key=lambda other: abs(other.size - oldest.size)):
            if request.reply.done():
                continue
            batch.append(request)
            real, longest = real + request.size, max(longest, request.size)
            if (padded := len(batch) * longest) > room:
                break
            if real >= LEAST_REAL_SHARE * padded:  # if not, more of this length may yet make up for it
                rows = len(batch)
        return sorted(batch[:rows], key=attrgetter("came"))
