"""A data set's rows behind URLs: from the cache if they are there, and else by many requests at once.

Each object is read in the version that was first seen. If it has been replaced, that is an error.
"""

import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from aiotensor.dtypes import Array
from aiotensor.errors import ClosedError, FormatError, add_note
from aiotensor.stores.cache import Cache, digest
from aiotensor.stores.paths import PackedNames
from aiotensor.stores.remote import StoreSession, Url, without_signatures
from aiotensor.stores.requests import ObjectVersion
from aiotensor.stores.row_cache import RowCache
from aiotensor.threads import ThreadPool

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_JOINED_BYTES = 1 << 20  # of neighbouring rows in one request
_GAP_SHARE = 16  # rows are neighbours if the gap is at most this much smaller than the later one

_LOOK_SECONDS = 0.1

_requests = ThreadPool(128, "fetch")

# Set by a loader: whether its epoch has ended, so that closing it need not wait for a store that has stalled.
has_epoch_ended: ContextVar[Callable[[], bool]] = ContextVar("has_epoch_ended", default=lambda: False)


def at_once(request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`request` of each item, on threads that all data sets share. After an error, no more are begun."""
    futures = [_requests.submit(request, item) for item in items]
    try:
        return list(map(_result, futures))
    finally:
        for future in futures:
            future.cancel()


def _result(future: Future[Result]) -> Result:
    while not future.done():
        if has_epoch_ended.get()():
            raise ClosedError("DataLoader: the epoch has ended")
        with suppress(TimeoutError):
            future.exception(_LOOK_SECONDS)
    return future.result()


def first_bytes(url: Url, count: int) -> tuple[ObjectVersion, memoryview]:
    """The version of a file whose rows will be fetched by ranges, and its start."""
    try:
        version, start = url.get((0, count))
    except FileNotFoundError as error:
        add_note(
            error, f"{url.session.operation}: if that is a folder, give a glob for its files, or name them"
        )
        raise
    if version.size == 0:
        raise FormatError(f"{url.session.operation}: {url.name} is empty; write it again, or leave it out")
    if start is None or not version.is_strong:
        raise ValueError(
            f"{url.session.operation}: the server of {url.name} takes no ranges or gives no strong ETag, "
            "so rows cannot be fetched from one version of it. Download the files, and give their paths"
        )
    return version, start


class _Cached:
    def __init__(self, cache: Cache, data_set: object) -> None:
        self._cache = cache
        self._name = digest(data_set)

    @cached_property
    def _kept(self) -> RowCache:
        return RowCache(self._cache, self._name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}


class RemoteRanges(_Cached):
    """Rows that are parts of a few objects. `layout` is whatever else decides which bytes a row has."""

    def __init__(self, objects: Sequence[tuple[Url, ObjectVersion]], layout: object, cache: Cache) -> None:
        super().__init__(cache, ([(url.identity, version) for url, version in objects], layout))
        self._objects = objects

    def read(self, rows: Array, objects: Array, begins: Array, ends: Array) -> list[Any]:
        """The bytes of each row, given the number of its object, and where in that it lies."""
        kept = self._kept
        # The versions are in the data set's name, so any number serves for the rows'.
        found: dict[int, Any] = kept.get_all(dict.fromkeys(rows.tolist(), 1))
        places = zip(objects.tolist(), begins.tolist(), ends.tolist(), rows.tolist(), strict=True)
        runs: list[list[tuple[int, int, int, int]]] = []
        for place in sorted({place for place in places if found[place[3]] is None}):
            number, begin, end, _ = place
            if not (
                runs
                and number == runs[-1][0][0]
                and begin - runs[-1][-1][2] <= (end - begin) // _GAP_SHARE
                and end - runs[-1][0][1] <= _MOST_JOINED_BYTES
            ):
                runs.append([])
            runs[-1].append(place)
        fetched = [row for run in at_once(self._fetch, runs) for row in run]
        kept.keep((row, 1, data) for row, data in fetched)
        found.update(fetched)
        return [found[row] for row in rows.tolist()]

    def _fetch(self, run: list[tuple[int, int, int, int]]) -> list[tuple[int, memoryview]]:
        (number, first, _, _), last = run[0], max(end for _, _, end, _ in run)
        url, version = self._objects[number]
        data = url.read(version, first, last) if last > first else memoryview(b"")
        return [(row, data[begin - first : end - first]) for _, begin, end, row in run]


class RemoteFiles(_Cached):
    """Rows that are whole objects. `listed` has the versions that are known already."""

    def __init__(
        self, session: StoreSession, urls: PackedNames, listed: Sequence[ObjectVersion | None], cache: Cache
    ) -> None:
        self._session, self._urls = session, urls
        self._versions = np.array([v.digest if v and v.is_strong else 0 for v in listed], np.int64)
        names = without_signatures(os.fsdecode(urls.data))
        super().__init__(cache, (self.url(0).identity, names, zlib.crc32(self._versions.data)))

    def url(self, row: int) -> Url:
        return Url(self._session, self._urls[row])

    def read(self, rows: Array) -> list[Any]:
        """The bytes of each row, or a FileNotFoundError. Any other failure is the store's, and is raised."""
        kept = self._kept
        found: dict[int, Any] = kept.get_all({row: int(self._versions[row]) for row in rows.tolist()})
        missing = [row for row, data in found.items() if data is None]
        fetched = at_once(self._fetch, missing)
        kept.keep((row, version, data) for row, (version, data) in zip(missing, fetched, strict=True))
        found.update((row, data) for row, (_, data) in zip(missing, fetched, strict=True))
        return [found[row] for row in rows.tolist()]

    def _fetch(self, row: int) -> tuple[int, Any]:
        """The version to keep the row under, or 0; and its bytes."""
        url, pinned = self.url(row), self._versions[row]
        try:
            if not pinned and self._kept.has(row):  # an earlier run kept it, perhaps in another version
                current = url.version().digest
                if (kept := self._kept.get(row, current)) is not None:
                    self._versions[row] = current
                    return 0, kept
            version, data = url.get()
        except FileNotFoundError as error:
            return 0, error.with_traceback(None)
        if version.is_strong and pinned not in (0, version.digest):
            raise url.changed()
        self._versions[row] = version.digest
        return version.digest, data
