"""Chooses the range of the arena that a layer goes to, and so the layers that give way to it."""

import itertools
from collections.abc import Container, Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

from aiotensor.torch.offload.arena import Copy
from aiotensor.torch.offload.layers import Layer

_FOREVER = float("inf")


class Place(NamedTuple):
    start: int
    victims: list[Copy]


class Places:
    """Each place for `nbytes` that starts where a copy ends and spares the layers of `kept`."""

    def __init__(self, copies: Iterable[Copy], nbytes: int, capacity: int, kept: Container[Layer]) -> None:
        self._copies = ordered = sorted(copies, key=attrgetter("start"))
        self._options: list[tuple[int, int, int]] = []  # the start, and the range of copies in the way
        last, last_kept, count = 0, -1, len(ordered)
        for first, start in enumerate([0, *map(attrgetter("stop"), ordered)]):
            if (stop := start + nbytes) > capacity:
                break
            while last < count and ordered[last].start < stop:
                if ordered[last].layer in kept:
                    last_kept = last
                last += 1
            if last_kept < first:
                self._options.append((start, first, last))

    def __bool__(self) -> bool:
        return bool(self._options)

    def _place(self, start: int, first: int, last: int) -> Place:
        return Place(start, self._copies[first:last])

    def lowest(self) -> Place:
        return self._place(*self._options[0])

    def cheapest(self, turns: Mapping[Layer, int], room: int) -> Place:
        """The place whose victims will be missed least.

        A model uses its layers in a cycle, where the least recently used is the very next one needed. So of
        the layers that are expected, those needed last give way. But any others go first, the oldest before
        the rest: they are other models', or a branch that was not taken.

        Args:
            turns: The layers that are expected, numbered in the order of their use.
            room: The bytes that layers may take in all.
        """
        worths = [copy.layer.nbytes / turns.get(copy.layer, _FOREVER) for copy in self._copies]
        totals = [0.0, *itertools.accumulate(worths)]
        costs = [totals[last] - totals[first] for _, first, last in self._options]
        if not (least := min(costs)):
            harmless = (
                self._place(*option) for option, cost in zip(self._options, costs, strict=True) if not cost
            )
            return min(harmless, key=lambda place: max([-1, *map(attrgetter("last_used"), place.victims)]))
        if sum(map(attrgetter("nbytes"), turns)) <= room:
            # All would fit but for the gaps between them. Closing the lowest gap each time ends the uploads.
            for start, first, last in self._options:
                if self._copies[first].start > start or not worths[first]:
                    return self._place(start, first, last)
        return self._place(*self._options[costs.index(least)])
