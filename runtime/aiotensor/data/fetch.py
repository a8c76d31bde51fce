"""Fetches the samples of a dataset. A batch is cut into parts, so that several samples can be under way."""

import inspect
import threading
from collections.abc import Callable
from typing import Any


class Assembly:
    """The samples of one batch, as its parts come in."""

    def __init__(self, number: int, keys: list[Any], parts: int) -> None:
        self.number = number
        self.keys = keys
        self.samples: list[Any] = [None] * len(keys)
        self.errors: dict[int, Exception] = {}
        self.parts = parts
        self._missing = parts
        self._lock = threading.Lock()

    def positions(self, part: int) -> range:
        return range(len(self.keys) * part // self.parts, len(self.keys) * (part + 1) // self.parts)

    def complete(self) -> bool:
        """Count a part as done, and say whether it was the last."""
        with self._lock:
            self._missing -= 1
            return not self._missing


Part = tuple[Assembly, int]


def is_async_dataset(dataset: Any) -> bool:
    return inspect.iscoroutinefunction(getattr(dataset, "__getitems__", None) or dataset.__getitem__)


class Fetcher:
    def __init__(self, dataset: Any, skips: bool, stopped: Callable[[], bool]) -> None:
        self._dataset = dataset
        self._fetch_many = getattr(dataset, "__getitems__", None)
        self._skips = skips
        self._stopped = stopped

    def _failed(self, assembly: Assembly, position: int, error: Exception) -> None:
        error.add_note(f"while loading sample {assembly.keys[position]!r}")
        if not self._skips:
            raise error
        assembly.errors[position] = error

    def _accept(self, assembly: Assembly, samples: Any) -> None:
        if len(samples) != len(assembly.keys):
            raise ValueError(
                f"DataLoader: __getitems__ gave {len(samples)} samples for {len(assembly.keys)} indices"
            )
        assembly.samples = list(samples)

    def _fetch_one(self, key: Any) -> Any:
        return self._dataset[key] if self._fetch_many is None else self._fetch_many([key])

    def _store(self, assembly: Assembly, position: int, fetched: Any) -> None:
        assembly.samples[position] = fetched if self._fetch_many is None else fetched[0]

    def _unexplained(self, assembly: Assembly, error: Exception | None) -> None:
        """A failed `__getitems__` is asked again for each sample. If none fails alone, they all have."""
        if error is not None and not assembly.errors and not self._stopped():
            error.add_note(f"while loading the samples {assembly.keys!r:.200}")
            if not self._skips:
                raise error
            assembly.errors = dict.fromkeys(range(len(assembly.keys)), error)

    def fetch(self, part: Part) -> Part:
        assembly, batch_error = part[0], None
        if self._fetch_many is not None:
            try:
                samples = self._fetch_many(assembly.keys)
            except Exception as error:
                batch_error = error
            else:
                self._accept(assembly, samples)
                return part
        for position in assembly.positions(part[1]):
            if self._stopped():
                break
            try:
                self._store(assembly, position, self._fetch_one(assembly.keys[position]))
            except Exception as error:
                self._failed(assembly, position, error)
        self._unexplained(assembly, batch_error)
        return part

    async def fetch_async(self, part: Part) -> Part:
        assembly, batch_error = part[0], None
        if self._fetch_many is not None:
            try:
                samples = await self._fetch_many(assembly.keys)
            except Exception as error:
                batch_error = error
            else:
                self._accept(assembly, samples)
                return part
        for position in assembly.positions(part[1]):
            try:
                self._store(assembly, position, await self._fetch_one(assembly.keys[position]))
            except Exception as error:
                self._failed(assembly, position, error)
        self._unexplained(assembly, batch_error)
        return part
