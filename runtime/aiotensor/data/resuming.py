"""Reads a user's sampler or stream a batch at a time, in such a way that a later run can go on exactly.

Each batch comes with a *mark*, a dict that holds what is needed to go on after it:

    own, iterator   the `state_dict()` of the iterable and of its iterator, if they have one
    generators      the random generators that it uses, as they stood when the epoch began
    checksum        of what it has given, by which a resume learns that it gave the same again
    has_ended       true after a short batch: the iterable is at rest, and its state is for the next epoch
    rank            whose it is, if each rank has its own

An iterable with a state of its own is restored from that. Any other is read through to its place.
"""

import copy
import inspect
import itertools
import sys
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from aiotensor.data.generators import GLOBAL, Generators, decode, encode
from aiotensor.data.samplers import epoch_of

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


@lru_cache
def _needs_arguments(kind: Any) -> bool:
    """As the `state_dict` of litdata's and Mosaic's streams does, which only their own loaders can call."""
    try:
        inspect.signature(kind.state_dict).bind(None)
    except (AttributeError, TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    return False


def has_own_state(value: Any) -> bool:
    kind: Any = type(value)
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")) or _needs_arguments(kind):
        return False
    # Its state leaves out the rows that wait in the buffer, and a resume from it would lose those.
    return not (_is_hugging_face_stream(value) and _has_shuffle_buffer(getattr(value, "_ex_iterable", None)))


def own_state(value: Any, key: str = "own") -> Mark:
    return {key: copy.deepcopy(value.state_dict())} if has_own_state(value) else {}


def restore_own_state(value: Any, mark: Mapping[str, Any], key: str = "own") -> None:
    if key not in mark:
        return
    if not has_own_state(value):
        raise ValueError(
            f"DataLoader: the state is of another loader: this {type(value).__name__} takes none"
        )
    epoch = epoch_of(value)
    value.load_state_dict(copy.deepcopy(mark[key]))
    if epoch is not None and epoch > (epoch_of(value) or 0):  # it has been told of a later one since
        value.set_epoch(epoch)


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
    is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
    if isinstance(value, np.number) or (value.is_cpu if is_tensor else type(value) is np.ndarray):
        with suppress(BufferError, RuntimeError, TypeError):  # NumPy lacks its dtype, or it needs a gradient
            array = np.from_dlpack(value) if is_tensor else np.asarray(value)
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

    def generators(self) -> Generators:
        return Generators(self._owners, epochs=False)

    def _own_generators(self) -> dict[str, str]:
        return encode(self.generators().own_snapshot())

    def mark(self) -> Mark:
        """For the start of the next epoch."""
        generators, own = self._own_generators(), own_state(self.iterable) if self._is_at_rest else {}
        return own | ({"generators": generators} if generators else {})

    def check(self, mark: Mapping[str, Any], rank: int | None) -> Mark:
        """A stored mark, as far as it holds for `rank`. Raises ValueError if it is another's."""
        generators, stored = self.generators(), decode(mark.get("generators", {}))
        if missing := sorted(stored.keys() - generators.snapshot()):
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
        own = {name: text for name, text in mark.get("generators", {}).items() if name not in GLOBAL}
        self.generators().restore(decode(own))
        self._as_left = self._own_generators()

    def rewind(self, mark: Mapping[str, Any]) -> None:
        """`restore`, unless the user has seeded them since they were last used."""
        if self._as_left in (None, self._own_generators()):
            self.restore(mark)


class Reading:
    """One epoch of a `Resumable`, in chunks of `size` items, from number `first` on.

    `take(iterator, number)` gives a chunk's items. Fewer than `size` mean that the iterator has ended.
    """

    def __init__(self, source: Resumable, size: int, saved: Mark, first: int, rank: int | None) -> None:
        self._source, self._size, self._saved, self._first = source, size, saved, first
        is_restored = source.is_restored_by(saved)
        self._number = self._began_at = first if is_restored else 0
        self._has_ended: bool = saved.get("has_ended", False)  # an iterator may start again if asked again
        # Restored to the end of the last epoch, an iterable may give the empty rest of that one first.
        self._may_be_empty = not first and has_own_state(source.iterable)
        self._checksum = saved.get("checksum", 0) if is_restored else 0
        self._constant: Mark = {} if rank is None else {"rank": rank}
        self._iterator: Any = None
        self._generators = source.generators()
        self._at_start: dict[str, str] = {}
        self._displaced: dict[str, Any] = {}  # the global generators, while the saved ones stand in for them

    def _restore(self) -> None:
        source, generators = self._source, self._generators
        source._is_at_rest, source._as_left = False, None
        stored = {name: text for name, text in self._saved.get("generators", {}).items() if name in GLOBAL}
        self._displaced = {name: state for name, state in generators.snapshot().items() if name in stored}
        generators.restore(decode(stored))
        self._at_start = encode(generators.snapshot())
        restore_own_state(source.iterable, self._saved)

    def chunks(
        self, take: Callable[[Iterator[Any], int], list[Any]], closes: bool = True
    ) -> Generator[Chunk, None, None]:
        """Calls `iter()` now, as PyTorch does. With `closes`, a generator is closed at the end."""

        def read() -> Generator[Chunk, None, None]:
            iterator = None
            try:
                self._restore()
                iterator = self._open(iter)
                yield 0, [], None
                while True:
                    while not self._has_ended and (items := take(iterator, self._number)):
                        yield self._note(items)
                    if not self._begins_again():
                        break
                    iterator = self._open(iter)
            finally:
                self._close()
                if closes and isinstance(iterator, Generator):
                    iterator.close()

        next(chunks := read())
        return chunks

    async def chunks_async(
        self, take: Callable[[AsyncIterator[Any], int], Awaitable[list[Any]]]
    ) -> AsyncGenerator[Chunk, None]:
        iterator = None
        try:
            self._restore()
            while True:
                iterator = self._open(aiter)
                while not self._has_ended and (items := await take(iterator, self._number)):
                    yield self._note(items)
                if not self._begins_again():
                    break
        finally:
            self._close()
            # An iterator that is the user's own object, such as a connection, is theirs to close.
            is_ours = iterator is not self._source.iterable or isinstance(iterator, AsyncGenerator)
            if is_ours and (aclose := getattr(iterator, "aclose", None)) is not None:
                await aclose()

    def _open(self, iterate: Callable[[Any], Any]) -> Any:
        iterator = None if self._has_ended else iterate(self._source.iterable)
        if getattr(iterator, "gi_frame", True) is None or getattr(iterator, "ag_frame", True) is None:
            raise spent(self._source.name, self._source.iterable)
        if iterator is not self._source.iterable:
            restore_own_state(iterator, self._saved, "iterator")
            self._iterator = iterator
        return iterator

    def _note(self, items: list[Any]) -> Chunk:
        source, number = self._source, self._number
        self._number, self._has_ended = number + 1, len(items) < self._size
        if number == self._began_at:
            self._note_generators()
        self._checksum = checksum(items[:: max(len(items) - 1, 1)], self._checksum)  # its first and its last
        if self._number == self._first:
            self._put_back()
            if self._saved.get("checksum", self._checksum) != self._checksum:
                raise source.refusal()
        if number < self._first:
            return number, items, None
        mark = self._constant | own_state(source.iterable) | {"checksum": self._checksum}
        if self._has_ended and "own" in mark:
            return number, items, mark | {"has_ended": True, "generators": source._own_generators()}
        return number, items, mark | own_state(self._iterator, "iterator")

    def _note_generators(self) -> None:
        """Keep its own generators, and those global ones that the first batch has drawn from."""
        self._forget_state()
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

    def _put_back(self) -> None:
        self._generators.restore(self._displaced)
        self._displaced = {}

    def _begins_again(self) -> bool:
        """Hear that the iterator has ended. Returns whether that was only the end of the last epoch."""
        self._forget_state()
        if self._number < self._first and "checksum" in self._saved:
            raise self._source.refusal()
        self._source._is_at_rest = True
        again, self._may_be_empty = self._may_be_empty and not self._number, False
        return again

    def _close(self) -> None:
        self._put_back()
        self._source._as_left = self._source._own_generators()


def spent(name: str, iterable: object) -> RuntimeError:
    return RuntimeError(
        f"DataLoader: the {name} ({type(iterable).__name__}) is spent, since an iterator gives one epoch "
        "only. Pass an object whose __iter__ or __aiter__ starts afresh"
    )
