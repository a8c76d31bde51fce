"""Reads a user's sampler or stream a batch at a time, in such a way that a later run can go on exactly.

Each batch comes with a *mark*, a dict that holds what is needed to go on after it:

    own, iterator   the `state_dict()` of the iterable and of its iterator, if they have one
    generators      the random generators that it uses, as they stood when the epoch began
    checksum        of what it has given, by which a resume learns that it gave the same again
    rank            whose it is, if each rank has its own

An iterable with a state of its own is restored from that. Any other is read through to its place.
"""

import copy
import itertools
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from aiotensor.data.generators import GLOBAL, Generators, Snapshot, decode, encode

Mark: TypeAlias = dict[str, Any]
# A batch's number, its items, and its mark, which is None if the batch was delivered before the resume.
Chunk: TypeAlias = tuple[int, list[Any], Mark | None]

_CHECKED_ITEMS = 64  # of an array or a list
_CHECKED_BYTES = 4096


def _is_hugging_face_stream(value: object) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(value).__mro__)


def _has_shuffle_buffer(stage: Any) -> bool:
    inner = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
    return stage is not None and (
        "BufferShuffled" in type(stage).__name__ or any(map(_has_shuffle_buffer, inner))
    )


def has_own_state(value: Any) -> bool:
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    # Its state leaves out the rows that wait in the buffer, and a resume from it would lose those.
    return not (_is_hugging_face_stream(value) and _has_shuffle_buffer(getattr(value, "_ex_iterable", None)))


def own_state(value: Any, key: str = "own") -> Mark:
    return {key: copy.deepcopy(value.state_dict())} if has_own_state(value) else {}


def restore_own_state(value: Any, mark: Mapping[str, Any], key: str = "own") -> None:
    if key in mark:
        if not has_own_state(value):
            raise ValueError(
                f"DataLoader: the state is of another loader: this {type(value).__name__} has no "
                "load_state_dict"
            )
        value.load_state_dict(copy.deepcopy(mark[key]))


def checksum(value: Any, before: int = 0, depth: int = 0) -> int:
    """Of a little of each number, text and host array in a sample."""
    if isinstance(value, Mapping | list | tuple) and depth < 5:
        for item in itertools.islice(value.values() if isinstance(value, Mapping) else value, _CHECKED_ITEMS):
            before = checksum(item, before, depth + 1)
        return before
    if isinstance(value, int | float | str):
        return zlib.crc32(str(value)[-_CHECKED_BYTES:].encode(errors="replace"), before)
    if isinstance(value, bytes):
        return zlib.crc32(value[-_CHECKED_BYTES:], before)
    if isinstance(value, np.number) or getattr(value, "is_cpu", type(value) is np.ndarray):
        with suppress(BufferError, RuntimeError, TypeError):  # NumPy lacks its dtype, or it needs a gradient
            array = np.from_dlpack(value) if hasattr(value, "is_cpu") else np.asarray(value)
            if array.dtype.kind in "biuf":
                return zlib.crc32(array.flat[:: 1 + array.size // _CHECKED_ITEMS].tobytes(), before)
    return before


def cannot_resume(name: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"DataLoader: cannot resume in mid-epoch: the {name} gave other items than before the state was "
        "saved, so samples would be repeated and missed. Let it draw only from at.sample_rng() or from "
        "generators that are its attributes, or give it state_dict() and load_state_dict(). To start the "
        f"epoch again, {how}"
    )


class Resumable:
    """A sampler or a stream, over all of a loader's epochs.

    `owners` are the objects whose attributes may be its generators; None leaves generators to the caller.
    `how` says how the user can start an epoch again.
    """

    def __init__(
        self, name: str, iterable: Any, owners: Mapping[str, Any] | None, how: str = 'set state["batch"] = 0'
    ) -> None:
        self.refusal = partial(cannot_resume, name, how)
        self.name = name
        self.iterable = iterable
        self._owners = owners
        self._is_at_rest = True  # it has not been left in the middle
        self._as_left: dict[str, str] | None = None  # its generators, when the last reading stopped

    @staticmethod
    def is_restored_by(mark: Mark) -> bool:
        """Whether it goes on from `mark` without being read through."""
        return "own" in mark or "iterator" in mark

    def generators(self) -> Generators | None:
        return None if self._owners is None else Generators(self._owners, epochs=False)

    def _own_generators(self) -> dict[str, str]:
        return {} if (generators := self.generators()) is None else encode(generators.own_snapshot())

    def mark(self) -> Mark:
        """For the start of the next epoch."""
        generators = self._own_generators()
        return ({"generators": generators} if generators else {}) | (
            own_state(self.iterable) if self._is_at_rest else {}
        )

    def check(self, mark: Mapping[str, Any], rank: int | None) -> Mark:
        """A stored mark, as far as it holds for `rank`. Raises ValueError if it is another's."""
        generators, stored = self.generators(), decode(mark.get("generators", {}))
        assert generators is not None
        if missing := generators.missing_from(stored):
            raise ValueError(f"its {self.name} had the generator {missing[0]}, and this one has not")
        with generators.preserved():
            generators.restore(stored)
        if mark.get("rank", rank) == rank:
            return copy.deepcopy(dict(mark))
        if stored:
            raise ValueError(
                f"it has the generators of rank {mark['rank']}'s {self.name}; save one for each rank"
            )
        return {}

    def restore(self, mark: Mapping[str, Any]) -> None:
        """Put its own generators where `mark` has them."""
        if (generators := self.generators()) is not None:
            stored = mark.get("generators", {})
            generators.restore(decode({name: text for name, text in stored.items() if name not in GLOBAL}))
        self._as_left = self._own_generators()

    def rewind(self, mark: Mapping[str, Any]) -> None:
        """`restore`, unless the user has seeded them since they were last used."""
        if self._as_left in (None, self._own_generators()):
            self.restore(mark)

    def read(
        self,
        take: Callable[[Iterator[Any], int], list[Any]],
        saved: Mark,
        first: int,
        rank: int | None = None,
    ) -> Generator[Chunk, None, None]:
        """Each list that `take(iterator, number)` gives, until one is empty, from number `first` on."""
        chunks = self._read(take, _Reading(self, saved, first, rank))
        next(chunks)  # so that `iter()` is called now, as PyTorch's loader calls it
        return chunks

    def _read(
        self, take: Callable[[Iterator[Any], int], list[Any]], reading: "_Reading"
    ) -> Generator[Chunk, None, None]:
        iterator = None
        try:
            iterator = reading.opened(iter(self.iterable))
            yield 0, [], None
            while True:
                while items := take(iterator, reading.number):
                    yield reading.note(items)
                if not reading.begins_again():
                    break
                iterator = reading.opened(iter(self.iterable))
        finally:
            reading.close()
            if isinstance(iterator, Generator):
                iterator.close()

    async def read_async(
        self,
        take: Callable[[AsyncIterator[Any], int], Awaitable[list[Any]]],
        saved: Mark,
        first: int,
        rank: int | None,
    ) -> AsyncGenerator[Chunk, None]:
        reading, iterator = _Reading(self, saved, first, rank), None
        try:
            while True:
                iterator = reading.opened(aiter(self.iterable))
                while items := await take(iterator, reading.number):
                    yield reading.note(items)
                if not reading.begins_again():
                    break
        finally:
            reading.close()
            # An iterator that is the user's own object, such as a connection, is theirs to close.
            is_ours = iterator is not self.iterable or isinstance(iterator, AsyncGenerator)
            if is_ours and (aclose := getattr(iterator, "aclose", None)) is not None:
                await aclose()


class _Reading:
    """One epoch of a `Resumable`."""

    def __init__(self, source: Resumable, saved: Mark, first: int, rank: int | None) -> None:
        self._source, self._saved, self._first = source, saved, first
        is_restored = source.is_restored_by(saved)
        self.number = self._began_at = first if is_restored else 0
        # Restored to the end of the last epoch, an iterable may give the empty rest of that one first.
        self._may_be_empty = is_restored and not first
        self._checksum = saved.get("checksum", 0) if is_restored else 0
        self._constant: Mark = {} if rank is None else {"rank": rank}
        self._iterator: Any = None
        self._generators = source.generators()
        self._at_start: dict[str, str] = {}
        self._displaced: Snapshot = {}  # the global generators, while the saved ones stand in for them
        source._is_at_rest, source._as_left = False, None
        if self._generators is not None:
            stored = {name: text for name, text in saved.get("generators", {}).items() if name in GLOBAL}
            self._displaced = {n: state for n, state in self._generators.snapshot().items() if n in stored}
            self._generators.restore(decode(stored))
            self._at_start = encode(self._generators.snapshot())
        restore_own_state(source.iterable, saved)

    def opened(self, iterator: Any) -> Any:
        if getattr(iterator, "gi_frame", True) is None or getattr(iterator, "ag_frame", True) is None:
            raise spent(self._source.name, self._source.iterable)
        if iterator is not self._source.iterable:
            if self._iterator is None:
                restore_own_state(iterator, self._saved, "iterator")
            self._iterator = iterator
        return iterator

    def note(self, items: list[Any]) -> Chunk:
        number, self.number = self.number, self.number + 1
        if number == self._began_at:
            self._note_generators()
        self._checksum = checksum(items[:: max(len(items) - 1, 1)], self._checksum)  # its first and its last
        if number < self._first:
            if self.number == self._first:
                self._arrive()
            return number, items, None
        states = own_state(self._source.iterable) | own_state(self._iterator, "iterator")
        return number, items, self._constant | states | {"checksum": self._checksum}

    def _note_generators(self) -> None:
        """Keep its own generators, and those global ones that the first batch has drawn from."""
        self._forget_state()
        if self._generators is None:
            return
        now = encode(self._generators.snapshot())
        used = {n: text for n, text in self._at_start.items() if n not in GLOBAL or now[n] != text}
        if self._began_at == self._first:
            self._put_back()
        elif "checksum" not in self._saved and used.keys() - self._saved.get("generators", {}):
            raise self._source.refusal()
        self._constant |= {"generators": used} if used else {}

    def _forget_state(self) -> None:
        if "own" in self._saved and _is_hugging_face_stream(self._source.iterable):
            self._source.iterable.load_state_dict({})  # or every later pass would start from there too

    def _arrive(self) -> None:
        self._put_back()
        if self._saved.get("checksum", self._checksum) != self._checksum:
            raise self._source.refusal()

    def _put_back(self) -> None:
        if self._generators is not None:
            self._generators.restore(self._displaced)
        self._displaced = {}

    def begins_again(self) -> bool:
        """Hear that the iterator has ended. Returns whether that was only the end of the last epoch."""
        self._forget_state()
        if self.number < self._first and "checksum" in self._saved:
            raise self._source.refusal()
        self._source._is_at_rest = True
        again, self._may_be_empty = self._may_be_empty and not self.number, False
        return again

    def close(self) -> None:
        self._put_back()
        self._source._as_left = self._source._own_generators()


def spent(name: str, iterable: object) -> RuntimeError:
    return RuntimeError(
        f"DataLoader: the {name} ({type(iterable).__name__}) is spent, since an iterator gives one epoch "
        "only. Pass an object whose __iter__ or __aiter__ starts afresh"
    )
