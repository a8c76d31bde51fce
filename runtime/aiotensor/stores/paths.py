"""Paths, URLs and patterns: as users give them, and as a column keeps them."""

import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from aiotensor.stores.local import LocalPath
from aiotensor.stores.remote import SCHEMES, StoreSession, Url, without_secrets
from aiotensor.stores.requests import UNKNOWN_VERSION, ObjectVersion

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_MOST_PATH_BYTES = 4096  # Linux's PATH_MAX
_MOST_EXPANDED = 10_000_000  # names from the braces of one pattern
_CHECK_EVERY = 100_000  # of the URLs that braces stand for, so that a mistyped range soon ends
_SCHEME = re.compile(r"([a-z][a-z0-9+]{1,15})://", re.IGNORECASE)
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_IN_MEMORY = {"save": " (at.dumps gives bytes)", "load": " (at.loads reads bytes in memory)"}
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
    session = StoreSession(operation, storage_options)
    hint = "" if isinstance(given, str | os.PathLike) else _IN_MEMORY.get(operation, "")
    path = _as_text(operation, os.fsdecode(given) if isinstance(given, bytes) else given, hint)
    return Url(session, path) if is_url(path) else LocalPath(path)


def _check_is_local(operation: str, path: str) -> None:
    if path.startswith("pipe:"):  # as WebDataset takes it
        raise ValueError(
            f"{operation}: {without_secrets(path):.200} is a command; give the path or URL itself"
        )
    if is_url(path):
        raise ValueError(
            f"{operation}: {without_secrets(path):.200} is not a local path; download it, or mount it"
        )


def as_absolute(operation: str, given: Any) -> str:
    """It is opened later, perhaps from another working directory."""
    _check_is_local(operation, path := _as_text(operation, given))
    return os.path.join(os.getcwd(), path)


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


def _fits(patterns: list[str], names: list[str]) -> bool:
    """Whether the parts of a key match those of a glob. As in a shell, no wildcard finds a hidden name."""
    if not patterns or not names:
        return not patterns and not names
    is_visible = not names[0].startswith(".") or patterns[0].startswith(".")
    if patterns[0] == "**":
        return _fits(patterns[1:] or ["*"], names) or (is_visible and _fits(patterns, names[1:]))
    return is_visible and fnmatch.fnmatchcase(names[0], patterns[0]) and _fits(patterns[1:], names[1:])


def _matching_urls(
    session: StoreSession,
    pattern: str,
    order: Callable[[str], Any],
    versions: dict[str, ObjectVersion],
    with_folders: bool,
) -> Iterator[str]:
    whole = Url(session, pattern)
    if not with_folders and (whole.name.endswith("/") or whole.name.count("/") == 2):
        whole.check_can_be_listed()
        raise _is_a_folder(session.operation, whole.name)
    wildcard = re.compile(r"[^?*]*\*" if whole.is_web else r"[^?*[]*[?*[]")
    for count, part in enumerate(_expand_braces(session.operation, pattern), 1):
        if (plain_start := wildcard.match(part)) is None:
            if count % _CHECK_EVERY == 0:
                Url(session, part).version()
            yield part
            continue
        folder = part[: part.rindex("/", 0, plain_start.end()) + 1]
        rest = part.removeprefix(folder)
        listed = Url(session, folder).listing(is_deep=with_folders or "/" in rest or "**" in rest)
        patterns = rest.rstrip("/").split("/")
        if with_folders:  # a store has none, so they come from the keys
            folders = {name[: slash.end()] for name in listed for slash in re.finditer("/", name)}
            listed |= dict.fromkeys(folders, UNKNOWN_VERSION)
        names = (
            [rest]
            if rest in listed
            else [name for name in listed if _fits(patterns, name.rstrip("/").split("/"))]
        )
        if not names:
            raise FileNotFoundError(f"{session.operation}: no file matches {Url(session, part).name!r}")
        for name in sorted(names, key=order):
            versions[folder + name] = listed[name]
            yield folder + name


def _is_a_folder(operation: str, name: str) -> IsADirectoryError:
    example = os.path.join(name, _EXAMPLES.get(operation, "*"))
    return IsADirectoryError(
        f"{operation}: {name} is a folder; give a glob for its files, such as {example!r}"
    )


def _matching_paths(
    operation: str, pattern: str, order: Callable[[str], Any], with_folders: bool
) -> Iterator[str]:
    import glob

    if not with_folders and os.path.isdir(pattern):
        raise _is_a_folder(operation, pattern)
    if os.path.exists(pattern):  # whatever characters its name has
        yield pattern
        return
    for part in _expand_braces(operation, pattern):
        paths = [path for path in glob.glob(part, recursive=True) if with_folders or not os.path.isdir(path)]
        if not paths:
            raise FileNotFoundError(f"{operation}: no file matches {part!r} (from the folder {os.getcwd()})")
        yield from sorted(paths, key=order)


def as_paths(
    operation: str,
    given: Paths,
    *,
    all_patterns: bool = False,
    with_folders: bool = False,
    order: Callable[[str], Any] = shard_order,
    session: StoreSession | None = None,
    versions: dict[str, ObjectVersion] | None = None,
) -> list[str]:
    """Absolute paths: of one pattern's matches, sorted by `order`; or of a list, in its own order.

    A list may be too long to look each path up, so its entries are patterns only with `all_patterns`.
    A pattern matches only files, unless `with_folders`.
    With a `session` they may be URLs instead, all of them; `versions` then gets what listings have shown.
    """
    if isinstance(given, str | os.PathLike):
        given, all_patterns = [given], True
    elif isinstance(given, bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{operation}: paths must be a pattern or a list of paths, got {given!r:.100}")
    paths = [_as_text(operation, path) for path in given]
    if isinstance(given, set | frozenset):  # whose order differs from process to process
        paths.sort(key=order)
    if not paths:
        raise ValueError(f"{operation}: the list of paths is empty; did a glob match nothing?")
    if session is not None and any(map(is_url, paths)):
        if local := next((path for path in paths if not is_url(path)), None):
            raise ValueError(f"{operation}: {local} is a path among URLs; give only the one or the other")
        if not all_patterns:
            return paths
        listed = {} if versions is None else versions
        return [
            url for pattern in paths for url in _matching_urls(session, pattern, order, listed, with_folders)
        ]
    for path in paths:
        _check_is_local(operation, path)
    if all_patterns:
        paths = [
            path for pattern in paths for path in _matching_paths(operation, pattern, order, with_folders)
        ]
    here = os.path.join(os.getcwd(), "")
    return [path if path.startswith("/") else here + path for path in paths]
