"""Predicts which layers a model will use next, from the order of its last call."""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar, cast

Item = TypeVar("Item", bound=Hashable)

# One use of a layer: the layer, and how often the call had used it before. A tied embedding has two steps,
# and each has its own successor.
Step: TypeAlias = tuple[Item | None, int]
_BETWEEN_CALLS = (None, 0)
_Path: TypeAlias = tuple[dict[Step[Item], int], list[Item | None]]  # each step's number, and its layer


class _Position(threading.local, Generic[Item]):
    step: Step[Item] = _BETWEEN_CALLS
    uses: Counter[Item] | None = None  # None outside a call, as when the user calls a submodule


class Order(Generic[Item]):
    """What followed each step the last time. Until a step has been seen, that is the next layer declared."""

    def __init__(self, layers: Sequence[Item]) -> None:
        self.layers = layers
        steps: list[Step[Item]] = [_BETWEEN_CALLS, *((layer, 0) for layer in layers)]
        self._successors = dict(zip(steps, [*steps[1:], _BETWEEN_CALLS], strict=True))
        self._cycle: _Path[Item] | None = None  # kept while the order stays the same
        self._position = _Position[Item]()

    @property
    def is_in_call(self) -> bool:
        return self._position.uses is not None

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Marks a call of the model on this thread. One that raises does not teach where calls end."""
        position = self._position
        try:
            position.step, position.uses = _BETWEEN_CALLS, Counter()
            yield
            self._link(position.step, _BETWEEN_CALLS)
        finally:
            position.step, position.uses = _BETWEEN_CALLS, None

    def note(self, layer: Item) -> bool:
        """Record that this thread uses `layer`. False if that is the layer it was using already."""
        position = self._position
        if position.step[0] is layer:
            return False
        step = (layer, 0)
        if position.uses is not None:
            step = (layer, position.uses[layer])
            position.uses[layer] += 1
        self._link(position.step, step)
        position.step = step
        return True

    def forecast(self, from_start: bool = False) -> dict[Item, int]:
        """The layers that are expected, soonest first, numbered from 1."""
        step = _BETWEEN_CALLS if from_start else self._position.step
        if (cycle := self._cycle) is None or step not in cycle[0]:
            cycle = self._walk(step)
        numbers, layers = cycle
        upcoming = dict.fromkeys(layers[numbers[step] + 1 :] + layers[: numbers[step] + 1])
        upcoming.pop(None, None)
        return dict(zip(cast(Iterable[Item], upcoming), itertools.count(1)))

    def _walk(self, first: Step[Item]) -> _Path[Item]:
        numbers: dict[Step[Item], int] = {}
        step = first
        while step not in numbers:
            numbers[step] = len(numbers)
            step = self._successors.get(step) or self._successors[step[0], 0]
        path = numbers, [layer for layer, _ in numbers]
        self._cycle = path if step == first else None
        return path

    def _link(self, step: Step[Item], successor: Step[Item]) -> None:
        if self._successors.get(step) != successor:
            self._successors[step], self._cycle = successor, None
