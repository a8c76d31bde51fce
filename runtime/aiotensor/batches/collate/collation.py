"""Walks a batch's samples, or what a `collate` made of them, and reads each field as a part of the batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from aiotensor import trees
from aiotensor._native.bindings.view import View, wrap_array
from aiotensor._native.loader.order import SampleOrder
from aiotensor.batches.collate.detaching import PendingArray
from aiotensor.batches.listed import Listed, as_source, is_array, is_numeric, on_host
from aiotensor.batches.maker import BatchSettings, Draft, check_companions
from aiotensor.batches.rows import Field, Part, Rows, Samples
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import Array
from aiotensor.events import WaitEvent
from aiotensor.tensor import Tensor

Path: TypeAlias = tuple[Hashable, ...]
# Makes one part of the batch from all its tensors. It keeps no sample, which may hold a tensor's memory.
Builder: TypeAlias = Callable[[list[Any]], Any]

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_IN_TURN = SampleOrder(2**63)


def constant(value: Any) -> Builder:
    return lambda tensors: value


def _sequence(model: Any, parts: list[Builder]) -> Builder:
    make = partial(trees.rebuilt, trees.rebuilt(model, [None] * len(parts)))
    return lambda tensors: make([build(tensors) for build in parts])


class Collation:
    """The samples have these `keys`, and stand at `steps` of `order`. `wait` blocks for a tensor's values."""

    operation = "DataLoader"

    def __init__(
        self,
        settings: BatchSettings,
        order: SampleOrder,
        keys: Sequence[Any],
        steps: Sequence[int],
        wait: Callable[[WaitEvent[Array]], Array] = WaitEvent.wait,
        has_pending: bool = False,
    ) -> None:
        self._settings = settings
        self._order, self._keys, self._steps = order, keys, steps
        self._wait = wait
        self._has_pending = has_pending
        self._draft = Draft()
        self._tensors = 0
        self._origins: dict[Hashable, int] = {}
        self._companions: dict[Hashable, Builder] = {}  # that the field just walked adds to its mapping
        self.pooled_bytes = 0  # of the tensors that the user's code made

    def draft(self, build: Builder) -> Draft:
        """The batch that `stack` or `adopt` returned `build` for."""
        self._settings.conversions.check(self._origins)
        self._draft.build = build
        return self._draft

    def _field(self, path: Path) -> Field:
        """`convert` and messages call it by its key or position, or by a tuple of those if it is nested."""
        name = None if not path else path[0] if len(path) == 1 else path
        return Field(name, self.operation, self._settings.engine, self._to_host)

    def _to_host(self, view: View) -> Array:
        # A pending batch must hold no pooled memory until it is submitted, or it could not give way.
        self.pooled_bytes += view.nbytes
        return self._wait(Tensor(view).numpy())

    def _listed(self, field: Field, values: Sequence[Any]) -> Listed:
        if self._has_pending:
            values = [self._wait(value.event) if type(value) is PendingArray else value for value in values]
        return Listed(field, values, self._keys)

    def _samples(self, count: int) -> Samples:
        # A `collate` may make more rows than it had samples. Those take positions from the far end.
        positions = [self._order.positions(step, 1)[0] for step in self._steps[:count]]
        positions += [2**64 - 1 - (positions[0] << 16) % 2**63 - i for i in range(len(positions), count)]
        return Samples(self._order.of_rows(range(count), positions), 0, count)

    def _read(self, field: Field, rows: Rows, count: int, siblings: Mapping[Any, Any] | None) -> Builder:
        is_converted = field.name in self._settings.conversions.chains
        samples = self._samples(count) if is_converted and count else Samples(_IN_TURN, 0, count)
        part = self._settings.bind(field, rows).read(samples)
        check_companions(field, part, siblings)
        first, *others = self._add(part, count)
        self._companions = dict(zip(part.companions, others, strict=True))
        return first

    def _add(self, part: Part, count: int) -> list[Builder]:
        """A builder for the part's tensor, and one for each companion's."""
        self._draft.parts.append(part)
        self._draft.counts.append(count)
        first, self._tensors = self._tensors, self._tensors + 1 + len(part.companions)
        return list(map(itemgetter, range(first, self._tensors)))

    def take_companions(self) -> dict[Hashable, Builder]:
        """The fields that the one just walked adds to its mapping."""
        companions, self._companions = self._companions, {}
        return companions

    def _mapping(self, model: Mapping[Any, Any], walk: Callable[[Hashable], Builder]) -> Builder:
        parts = {}
        for key in model:
            parts[key] = walk(key)
            parts |= self.take_companions()
        # Another library's mapping, such as a tokenizer's, has methods that expect that library's arrays.
        blank = {} if self._settings.framework is None else trees.rebuilt(model, dict.fromkeys(parts))
        return lambda tensors: trees.rebuilt(blank, {key: build(tensors) for key, build in parts.items()})

    # Samples

    def _stack_numbers(self, listed: Listed) -> Builder:
        return self._read(listed.field, listed.dense(), len(listed.values), None)

    def stack(
        self, values: Sequence[Any], path: Path = (), siblings: Mapping[Any, Any] | None = None
    ) -> Builder:
        field, first = self._field(path), values[0]
        listed = self._listed(field, values)
        if field.name in self._settings.conversions.chains:
            self._origins[field.name] = id(first)
            return self._read(field, listed, len(values), siblings)
        if isinstance(first, Mapping):
            # The quick look makes no object for each sample, since those would set off the collector.
            if set(map(type, values)) != {dict} or set(map(len, values)) != {len(set().union(*values))}:
                listed.require(lambda value: isinstance(value, Mapping) and value.keys() == first.keys())
            return self._mapping(first, lambda key: self.stack([v[key] for v in values], (*path, key), first))
        if is_numeric(first):
            self._origins[field.name] = id(first)
            return self._stack_numbers(listed)
        if isinstance(first, tuple) or (isinstance(first, list) and (not path or any(map(is_array, first)))):
            if len(set(map(type, values))) > 1 or len(set(map(len, values))) > 1:
                listed.require(lambda value: isinstance(value, tuple | list) and len(value) == len(first))
            parts = zip(*values, strict=True)
            return _sequence(first, [self.stack(part, (*path, i)) for i, part in enumerate(parts)])
        # Or a field would be a tensor or a list depending on which sample came first.
        if set(map(type, values)) != {str}:
            listed.require(lambda value: not is_numeric(value))
        if not self._has_pending:
            return constant(list(values))
        return constant(trees.map_leaves(list(values), PendingArray, self._as_output))

    def stacked(self, whole: Any, path: Path = ()) -> Builder:
        """For `SampleStack.whole`."""
        if isinstance(whole, dict):
            return self._mapping(whole, lambda key: self.stacked(whole[key], (key,)))
        if isinstance(whole, tuple):
            return _sequence(whole, [self.stacked(column, (i,)) for i, column in enumerate(whole)])
        if isinstance(whole, list):
            return self.stack(whole, path)
        field = self._field(path)
        return self._read(field, Dense(field, [whole]), len(whole), None)

    def _as_output(self, pending: PendingArray) -> Any:
        return self._settings.output(wrap_array(self._settings.engine, self._wait(pending.event)))

    # What a `collate` made

    def _adopt_array(self, field: Field, value: Any, siblings: Mapping[Any, Any] | None) -> Builder:
        try:
            source = as_source(field, value)
        except (BufferError, TypeError, RuntimeError):  # no tensor can hold it: it is sparse or masked, say
            if field.name in self._settings.conversions.chains:
                raise
            return constant(value)
        self._origins[field.name] = id(value)
        rows = np.atleast_1d(on_host(field, source))
        build = self._read(field, Dense(field, [rows]), len(rows), siblings)
        return build if source.shape else lambda tensors: build(tensors).reshape(())

    def adopt(self, value: Any, path: Path = (), siblings: Mapping[Any, Any] | None = None) -> Builder:
        """The arrays in a finished batch become tensors; all else stays as it is."""
        field, is_whole = self._field(path), is_array(value) and not isinstance(value, np.generic)
        if is_whole:
            return self._adopt_array(field, value, siblings)
        if field.name in self._settings.conversions.chains:
            self._origins[field.name] = id(value)
            return self._read(field, Listed(field, list(value), range(len(value))), len(value), siblings)
        before, rebuild = self._tensors, None
        if isinstance(value, Mapping):
            rebuild = self._mapping(value, lambda key: self.adopt(value[key], (*path, key), value))
        elif isinstance(value, tuple | list) and not _PLAIN.issuperset(map(type, value)):
            rebuild = _sequence(value, [self.adopt(item, (*path, i)) for i, item in enumerate(value)])
        return rebuild if rebuild and self._tensors > before else constant(value)
