"""Finds the files that make up a table, and the columns that are in the names of their folders."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiotensor.data.columns.tables import json_lines
from aiotensor.errors import FormatError
from aiotensor.extras import require
from aiotensor.stores.advice import TABLE, advice_for_name
from aiotensor.stores.local import open_regular
from aiotensor.stores.paths import Paths, as_paths, is_url, shard_order
from aiotensor.stores.remote import MOST_REQUESTS, StoreSession, Url, without_secrets
from aiotensor.threads import map_on_threads

# These keep files that are no longer part of the table, which only their logs tell from the others.
_LOGS = {
    r"_delta_log/": "a Delta table",
    r"metadata/[^/]*\.metadata\.json$": "an Iceberg table",
    r"\.hoodie/": "a Hudi table",
    r"_spark_metadata/": "the output of a Spark stream",
}
_HIDDEN = re.compile(r"(^|/)(\.|_[^/=]*(/|$))")  # as for Spark, "_id=1" is a partition
_PARTITION = re.compile(r"([^/=]+)=[^/]*/")
# Hugging Face numbers the shards of a split, or else goes by a word in a file's path.
_NUMBERED_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)(?![a-z])")


class FoundFile(NamedTuple):
    """`partition` is the folders between the one that was given and the file, such as "year=2024/"."""

    path: str  # or a URL
    partition: str = ""


def find_files(given: Paths, session: StoreSession) -> list[FoundFile]:
    paths = as_paths("Table", given, session=session, with_folders=True)
    if isinstance(given, str | os.PathLike) and len(paths) > 1:
        paths = _without_inner_paths(paths)
        for folder in {_PARTITION.sub("", os.path.dirname(path) + "/") for path in paths}:
            with suppress(PermissionError):
                if not folder.startswith("http") and _listing(folder + "_delta_log/", session):
                    _check_has_no_log(without_secrets(folder), ["_delta_log/"])
    threads = MOST_REQUESTS if is_url(paths[0]) else 1
    return list(chain(*map_on_threads(lambda path: _files_at(path, session), paths, threads)))


def _without_inner_paths(paths: list[str]) -> list[str]:
    """A glob with ** may match both a folder and what is in it."""
    matched = set(map(PurePath, paths))
    return [path for path in paths if matched.isdisjoint(PurePath(path).parents)]


def _listing(path: str, session: StoreSession) -> list[str] | None:
    """Every file under a folder, by its path from there. None if `path` is a file."""
    if not is_url(path):
        if not os.path.isdir(path):
            return None
        pa, dataset = require("Table", "pyarrow"), require("Table", "pyarrow.dataset")
        folder = os.path.realpath(path)
        files = dataset.dataset(
            folder, pa.schema([]), ignore_prefixes=[]
        ).files  # with a schema, it opens none
        return [file[len(folder) :].lstrip("/") for file in files]
    url = Url(session, path)
    if url.name.endswith("/") or url.name.count("/") == 2:
        return list(url.listing(is_deep=True))
    with suppress(FileNotFoundError):
        if url.is_web or url.version().size:
            return None
    return list(url.listing(is_deep=True)) or None


def _read(path: str, session: StoreSession, count: int = -1) -> bytes:
    if is_url(path):
        return bytes(Url(session, path).get(None if count < 0 else (0, count))[1] or b"")
    with open_regular("Table", path) as file:
        return file.read(count)


def _files_at(path: str, session: StoreSession) -> list[FoundFile]:
    if (listed := _listing(path, session)) is None:
        return [FoundFile(path)]
    folder, shown = os.path.join(path, ""), without_secrets(path)
    _check_has_no_log(shown, listed)
    names = sorted((name for name in listed if not _HIDDEN.search(name)), key=shard_order)

    # Beside the files that `Dataset.save_to_disk` lists lie those of earlier saves, and the results of `map`.
    for state in [name for name in names if os.path.basename(name) == "state.json"]:
        with suppress(KeyError, TypeError):  # it is another program's
            inside = state.removesuffix("state.json")
            try:
                saved = json.loads(_read(folder + state, session))["_data_files"]
            except ValueError as error:
                raise FormatError(f"Table: {state} in {shown} is damaged: {error}") from None
            names = [name for name in names if not name.startswith(inside)]
            names += [inside + entry["filename"] for entry in saved]

    def is_binary_table(name: str) -> bool:
        if json_lines.has_ending(name, TABLE.endings):  # or as in "a.parquet.gz", whose pages are compressed
            return True
        if advice_for_name(name):
            return False
        return _read(folder + name, session, 6).startswith((b"PAR1", b"ARROW1"))  # Hive's have no ending

    names = (
        list(filter(is_binary_table, names))
        or list(filter(json_lines.has_ending, names))
        or [name for name in names if json_lines.has_ending(name, ".json")]
    )
    if not names:
        raise ValueError(f"Table: the folder {shown} has no Parquet, Arrow or JSON Lines file")
    if len(sets := {_set_of(name): name for name in reversed(names)}) > 1:
        raise ValueError(
            f"Table: {shown} holds several splits or saves, such as {sorted(sets.values())!r:.300}. Pass the "
            "subfolder of one, or a glob such as 'train-*'; a glob or a list can also join them"
        )
    return [FoundFile(folder + name, name[: name.rfind("/") + 1]) for name in names]


def _check_has_no_log(folder: str, names: Iterable[str]) -> None:
    for pattern, kind in _LOGS.items():
        if any(map(re.compile(f"(^|/){pattern}").search, names)):
            raise ValueError(
                f"Table: {folder} holds {kind}, whose files may have rows that were deleted or never "
                "committed. Read it with its own library, and pass the result, as in "
                "at.Table(deltalake.DeltaTable(path).to_pyarrow_table())"
            )


def _set_of(name: str) -> object:
    """What the files of one split have in common."""
    name = _PARTITION.sub("", name)
    if shard := _NUMBERED_SHARD.match(name):
        return shard.groups()
    return frozenset(split[0].lower() for split in _SPLIT.finditer(name))


def partition_values(files: list[FoundFile]) -> dict[str, Any]:
    """For each key of folders such as "year=2024", an array of the files' values: integers, or else text."""
    names = dict.fromkeys(name for file in files for name in _PARTITION.findall(file.partition))
    if not names:
        return {}
    pa, dataset = require("Table", "pyarrow"), require("Table", "pyarrow.dataset")
    hive = dataset.HivePartitioning(pa.schema([(unquote(name), pa.string()) for name in names]))
    keys = [dataset.get_partition_keys(hive.parse(file.partition)) for file in files]
    columns = {
        name: pa.array([of_file.get(name) for of_file in keys], "string") for name in hive.schema.names
    }
    for name, texts in columns.items():
        for integers in ("int64", "int32"):
            with suppress(pa.ArrowInvalid):
                if len((numbers := texts.cast(integers)).unique()) == len(texts.unique()):  # not "7" and "07"
                    columns[name] = numbers
    return columns
