"""Paths, URLs and patterns: as users give them, and as a column keeps them."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from aiotensor.stores.local import LocalPath
from aiotensor.stores.remote import SCHEMES, Url, without_secrets

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_MOST_PATH_BYTES = 4096  # Linux's PATH_MAX
_MOST_EXPANDED = 10_000_000  # names from the braces of one pattern
_SCHEME = re.compile(r"([a-z][a-z0-9+]{1,15})://", re.IGNORECASE)
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_EXAMPLES = {"Files": "*.jpg", "TarShards": "*.tar", "Table": "*.parquet", "Tokens": "*.bin"}


class PackedNames:
    """Many names in one buffer, each followed by a zero: no object for each, and readable without the GIL."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.starts = np.concatenate([[0], np.flatnonzero(np.frombuffer(data, np.uint8) == 0) + 1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.data[self.starts[index] : self.starts[index + 1] - 1])


def pack(names: list[str]) -> bytes:
    return os.fsencode("\0".join([*names, ""]))


def shard_order(name: str) -> tuple[list[str | int], str]:
    """The key that sorts numbers in names as numbers, so that part.2 comes before part.10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


# One path


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def _as_text(operation: str, given: Any, hint: str = "") -> str:
    """A URL as it is, or a path with its ~ expanded."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{operation}: a path must be a str or PathLike, got {given!r:.100}{hint}")
    path = os.fsdecode(given)
    if is_url(path):
        if path.partition(":")[0].lower() not in SCHEMES:
            raise ValueError(
                f"{operation}: a URL's scheme must be one of {', '.join(SCHEMES)}, "
                f"got {without_secrets(path):.200}"
            )
    elif len(path) > _MOST_PATH_BYTES:
        raise ValueError(f"{operation}: {path[:20]!r}... is {len(path)} long, too long for a path{hint}")
    if "\0" in path:
        raise ValueError(f"{operation}: {without_secrets(path)!r:.100} has a null character in it{hint}")
    return os.path.expanduser(path) if path.startswith("~") else path


def as_location(operation: str, given: PathLike | bytes, storage_options: StorageOptions) -> LocalPath | Url:
    """Checks the arguments, and touches neither the disk nor the network."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"{operation}: storage_options must be a dict, got {type(storage_options).__name__}")
    in_memory = "at.dumps gives bytes" if operation == "save" else "at.loads reads bytes in memory"
    hint = "" if isinstance(given, str | os.PathLike) else f" ({in_memory})"
    path = _as_text(operation, os.fsdecode(given) if isinstance(given, bytes) else given, hint)
    return Url(operation, path, storage_options or {}) if is_url(path) else LocalPath(path)


def _as_local(operation: str, given: Any) -> str:
    path = _as_text(operation, given)
    if is_url(path) or path.startswith("pipe:"):
        raise ValueError(
            f"{operation}: {without_secrets(path):.200} is not a local path; download it, or mount it"
        )
    return path


def as_absolute(operation: str, given: Any) -> str:
    """It is opened later, perhaps from another working directory."""
    return os.path.join(os.getcwd(), _as_local(operation, given))


# Patterns and lists


def _expand_braces(operation: str, pattern: str) -> Iterator[str]:
    """As a shell does for {000..099} and {a,b}, but one name at a time."""
    pieces = _BRACES.split(pattern)
    choices = [_choices(piece) for piece in pieces[1::2]]
    if (count := math.prod(len(values) for values, _ in choices)) > _MOST_EXPANDED:
        raise ValueError(
            f"{operation}: {without_secrets(pattern):.200} stands for {count:,} names, over the limit of "
            f"{_MOST_EXPANDED:,}; is a range mistyped?"
        )
    for number in range(count):
        for place, (values, width) in reversed(list(enumerate(choices))):
            number, chosen = divmod(number, len(values))
            pieces[2 * place + 1] = str(values[chosen]).zfill(width)
        yield "".join(pieces)


def _choices(braced: str) -> tuple[Sequence[object], int]:
    """What may stand for a pair of braces, and the width that zeros pad it to."""
    if "," in braced:
        return braced.split(","), 0
    first, last = braced.split("..")
    step = 1 if int(first) <= int(last) else -1
    return range(int(first), int(last) + step, step), min(len(first), len(last))


def _matches(operation: str, pattern: str, order: Callable[[str], Any]) -> Iterator[str]:
    import glob

    if os.path.isdir(pattern):
        example = os.path.join(pattern, _EXAMPLES.get(operation, "*"))
        raise IsADirectoryError(
            f"{operation}: {pattern} is a folder; give a glob for its files, such as {example!r}"
        )
    if os.path.exists(pattern):  # whatever characters its name has
        yield pattern
        return
    for part in _expand_braces(operation, pattern):
        paths = [path for path in glob.glob(part, recursive=True) if not os.path.isdir(path)]
        if not paths:
            raise FileNotFoundError(f"{operation}: no file matches {part!r} (from the folder {os.getcwd()})")
        yield from sorted(paths, key=order)


def as_paths(
    operation: str, given: Paths, *, all_patterns: bool = False, order: Callable[[str], Any] = shard_order
) -> list[str]:
    """Absolute paths: of one pattern's matches, sorted by `order`; or of a list, in its own order.

    A list may be too long to look each path up, so its entries are patterns only with `all_patterns`.
    """
    if isinstance(given, str | os.PathLike):
        given, all_patterns = [given], True
    elif isinstance(given, bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{operation}: paths must be a pattern or a list of paths, got {given!r:.100}")
    paths = [_as_local(operation, path) for path in given]
    if isinstance(given, set | frozenset):  # whose order differs from process to process
        paths.sort(key=order)
    if not paths:
        raise ValueError(f"{operation}: the list of paths is empty; did a glob match nothing?")
    if all_patterns:
        paths = list(itertools.chain.from_iterable(_matches(operation, path, order) for path in paths))
    here = os.path.join(os.getcwd(), "")
    return [path if path.startswith("/") else here + path for path in paths]
