"""One field's rows from several sources, numbered end to end. Each is converted in its own form."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from aiotensor._native.loader.interleaving import InterleavedGather
from aiotensor.batches.fetched import Values
from aiotensor.batches.rows import Binder, Errors, Field, Offers, Part, Rows, Samples
from aiotensor.batches.stored import Dense
from aiotensor.dtypes import Array

Places = dict[int, list[int]]  # for each source that a batch has, the places of its samples there


def join(field: Field, sources: Mapping[int, Rows], starts: list[int]) -> Rows:
    """`starts` has the first row of each source. `sources` has those that are not empty, by their numbers."""
    dense = [rows for rows in sources.values() if type(rows) is Dense]
    if len(dense) == len(sources) and len({(rows.shape, rows.dtype) for rows in dense}) == 1:
        return Dense(field, [array for rows in dense for array in rows.arrays])  # which one gather reads
    if not all(type(rows) is Values and not rows._is_text for rows in sources.values()):
        return Joined(field, sources, starts)
    listed: Mapping[int, Any] = sources

    def read_values(rows: Array) -> list[Any]:  # Python's values get their dtype from the whole batch
        places = _split(starts, rows.tolist())
        return _merged(places, [listed[s].fetch(rows[own] - starts[s]).values for s, own in places.items()])

    return Values(field, read_values)


def _split(starts: list[int], rows: list[int]) -> Places:
    places: Places = {}
    for place, row in enumerate(rows):
        places.setdefault(bisect_right(starts, row) - 1, []).append(place)
    return places


def _merged(places: Places, lists: list[Any]) -> list[Any]:
    """One list in the batch's order, of a list for each source."""
    merged: list[Any] = [None] * sum(map(len, places.values()))
    for own, values in zip(places.values(), lists, strict=True):
        for place, value in zip(own, values, strict=True):
            merged[place] = value
    return merged


def _errors(places: Places, found: list[Errors]) -> Errors:
    return {own[i]: errors[i] for own, errors in zip(places.values(), found, strict=True) for i in errors}


def _offered(places: Places, parts: list[Part], name: Hashable) -> list[Any]:
    return _merged(places, [part.offered[name]() for part in parts])


def _follow(places: Places, parts: list[Part], offers: Offers) -> Errors:
    """Each source's part is offered what belongs to its own samples."""

    def share(own: list[int], offer: Callable[[], list[Any]]) -> list[Any]:
        return list(map(offer().__getitem__, own))

    shares = [{name: partial(share, own, offer) for name, offer in offers.items()} for own in places.values()]
    return _errors(places, [p.follow(s) if p.follow else {} for p, s in zip(parts, shares, strict=True)])


def _kind(part: Part) -> str:
    if part.content is None or isinstance(part.content, list):
        return "Python lists"
    shape = part.content.sample_shape
    item = shape[part.padded_axis + 1 :]
    what = f"samples of shape {shape}" if part.widen is None else f"lists of items of shape {item}"
    return f"{what} and dtype {part.content.dtype}"


class Joined(Rows):
    def __init__(self, field: Field, sources: Mapping[int, Rows], starts: list[int]) -> None:
        self._field, self._sources, self._starts = field, sources, starts
        self._kinds: dict[int, str] = {}  # of the sources that have been read, which must agree
        self.blocks = any(rows.blocks for rows in sources.values())

    def begin_epoch(self, is_shuffled: bool) -> None:
        for rows in self._sources.values():
            rows.begin_epoch(is_shuffled)

    def converted(self, field: Field, conversion: Binder) -> Rows:
        converted = {source: rows.converted(field, conversion) for source, rows in self._sources.items()}
        return Joined(field, converted, self._starts)

    def read(self, samples: Samples) -> Part:
        rows, positions = samples.rows().tolist(), samples.positions()
        places, parts = _split(self._starts, rows), []
        for source, own in places.items():
            start = self._starts[source]
            order = samples.order.of_rows([rows[i] - start for i in own], [positions[i] for i in own])
            parts.append(self._sources[source].read(Samples(order, 0, len(own))))
        return self._interleaved(places, parts)

    def _check(self, source: int, part: Part) -> None:
        known = self._kinds
        if known.get(source) == (kind := _kind(part)):
            return
        for other, expected in known.copy().items():
            if other != source and expected != kind:
                where = "" if self._field.name is None else f"in field {self._field.name!r}, "
                raise ValueError(
                    f"Mix: {where}source {source} gives {kind}, but source {other} gives {expected}. Store "
                    "them alike, or have the loader's convert= make them so: at.Convert for a dtype, and "
                    "at.Pad(dtype=) for lists"
                )
        known[source] = kind

    def _interleaved(self, places: Places, parts: list[Part]) -> Part:
        if errors := _errors(places, [part.errors for part in parts]):
            return Part(None, errors=errors)
        for source, part in zip(places, parts, strict=True):
            self._check(source, part)
        if len(parts) == 1:
            return parts[0]
        contents: list[Any] = [part.content for part in parts]
        if isinstance(contents[0], list):
            return Part(_merged(places, contents))
        if parts[0].widen is not None:
            width = max(content.sample_shape[parts[0].padded_axis] for content in contents)
            parts = [part.widen(width) if part.widen else part for part in parts]

        def gather(writer_of: Callable[[Part], Any]) -> InterleavedGather:
            return InterleavedGather([*map(writer_of, parts)], [p.step for p in parts], [*places.values()])

        whole = Part(gather(lambda part: part.content))
        whole.companions = {name: gather(lambda p: p.companions[name]) for name in parts[0].companions}  # noqa: B023
        if any(part.prepare for part in parts):
            whole.prepare = lambda: _errors(places, [p.prepare() if p.prepare else {} for p in parts])
        whole.offered = {name: partial(_offered, places, parts, name) for name in parts[0].offered}
        if parts[0].follow is not None:
            whole.follow = partial(_follow, places, parts)
        if any(part.redo for part in parts):
            whole.redo = lambda: self._interleaved(places, [p.redo() if p.redo else p for p in parts])
        return whole
