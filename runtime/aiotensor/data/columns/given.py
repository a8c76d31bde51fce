"""Turns what a user gives as a column into one: an array, a .npy file's path or URL, or a list of those."""

import math
import operator
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.view import View
from aiotensor._native.io.mapped_file import MappedFile
from aiotensor.arguments import Shape
from aiotensor.batches.listed import is_numeric, without_mask
from aiotensor.data.columns.arrays import LISTED, TEXT, ArrayColumn
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.remote import RemoteArrays, StoredArray, open_start
from aiotensor.dtypes import Array, DType
from aiotensor.errors import FormatError
from aiotensor.files.formats.npy import read_header
from aiotensor.interop import imports
from aiotensor.stores.advice import NPY, advice_for_name
from aiotensor.stores.cache import Cache
from aiotensor.stores.paths import as_paths, is_url
from aiotensor.stores.remote import StoreSession, Url
from aiotensor.stores.rows import at_once

# Rows this small, such as labels, are not worth a request each, so their files are downloaded.
_MOST_DOWNLOADED_ROW_BYTES = 64


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def map_npy(given: Any) -> Array:
    """The array of a .npy file, on a `MappedFile`."""
    path = os.path.abspath(given)  # it is looked at again later, perhaps from another directory
    with open(path, "rb") as file:
        mapped: Any = None
        size = os.fstat(file.fileno()).st_size
        if size:  # mapped before the header is read, so that no change can slip in between
            mapped = MappedFile.of_descriptor(file.fileno(), os.fsencode(path))
        header = read_header(file, path, size)
    if header.dtype.kind in TEXT and header.fortran_order and len(header.shape) > 1:
        raise FormatError(f"{path}: text in Fortran order is not supported; save it in C order")
    mapped.note_header(header.data_offset)
    order: Any = "F" if header.fortran_order else "C"
    return np.ndarray(header.shape, header.dtype, mapped, header.data_offset, order=order)


def _check_name(name: str) -> None:
    if advice := advice_for_name(name, NPY):
        raise FormatError(f"DataLoader: only .npy files can be mapped, not {name}: {advice}")


def _as_shard(engine: Engine, field: Hashable, given: Any) -> Array:
    operation = f"DataLoader: column {field!r}"
    given = without_mask(given)
    if is_path(given):
        _check_name(os.fspath(given))
        try:
            shard = map_npy(given)
        except OSError as error:
            error.add_note(f"{operation} is read as .npy paths; a column of text must be a NumPy array")
            if isinstance(error, IsADirectoryError):
                error.add_note("For a folder of images, pass at.ImageFolder(path)")
            raise
    elif isinstance(given, np.ndarray) and given.dtype.kind in LISTED:
        shard = given
    elif isinstance(given, list | tuple) and _holds_samples(given):
        shard = np.fromiter(given, object, len(given))
    elif isinstance(shard := imports.as_source(operation, engine, given), View):  # type: ignore[assignment]
        raise TypeError(f"{operation} must be in host memory; pass `await tensor.numpy()`")
    if not shard.ndim:
        raise ValueError(f"{operation} is 0-d, and so has no rows")
    return shard


def _holds_samples(given: Sequence[Any]) -> bool:
    """Whether a list has what no array of numbers can: encoded images, say, or lists of several lengths."""
    kinds = dict(zip(map(type, given), given, strict=True))
    if not all(isinstance(item, list | tuple | range | None) or is_numeric(item) for item in kinds.values()):
        return True
    return len(set(map(operator.length_hint, given))) > 1


def as_array_column(engine: Engine, field: Hashable, given: Any) -> Column:
    if _has_urls(given):
        return _remote_column(field, given, StoreSession("DataLoader", None), Cache("DataLoader", None))
    if isinstance(given, list | tuple) and not given:
        raise ValueError(f"DataLoader: column {field!r} is an empty list; did a glob match nothing?")
    if not (isinstance(given, list | tuple) and any(map(is_path, given))):
        return ArrayColumn([_as_shard(engine, field, given)])
    shards = [_as_shard(engine, field, part) for part in given]
    _check_agreement(field, given, [(shard.shape[1:], shard.dtype) for shard in shards])
    return ArrayColumn(shards)


def _check_agreement(field: Hashable, names: Sequence[Any], kinds: list[tuple[Shape, DType]]) -> None:
    kinds = [(shape, dtype.newbyteorder("=")) for shape, dtype in kinds]
    for name, (shape, dtype) in zip(names, kinds, strict=True):
        if shape != kinds[0][0] or (dtype != kinds[0][1] and not dtype.kind == kinds[0][1].kind in TEXT):
            raise ValueError(
                f"DataLoader: in column {field!r}, {name} has samples of shape {shape} and dtype {dtype}, "
                f"but {names[0]} has {kinds[0][0]} and {kinds[0][1]}"
            )


# URLs


def _has_urls(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    return isinstance(first, str) and is_url(first)


def _remote_column(field: Hashable, given: Any, session: StoreSession, cache: Cache) -> Column:
    urls = [Url(session, url) for url in as_paths("DataLoader", given, session=session)]
    for url in urls:
        _check_name(url.name)
    opened = at_once(open_start, urls)
    headers = [
        read_header(file, url.name, version.size) for url, (version, file) in zip(urls, opened, strict=True)
    ]
    if not all(header.shape for header in headers):
        raise ValueError(f"DataLoader: column {field!r} is 0-d, and so has no rows")
    _check_agreement(field, [url.name for url in urls], [(h.shape[1:], h.dtype) for h in headers])
    shape, dtype = headers[0].shape[1:], headers[0].dtype
    row_bytes = math.prod(shape) * dtype.itemsize
    if row_bytes <= _MOST_DOWNLOADED_ROW_BYTES or dtype.kind in TEXT or any(h.fortran_order for h in headers):
        shards = []
        for url, (version, _) in zip(urls, opened, strict=True):
            with cache.download(url, version) as copy:
                shards.append(map_npy(copy.name))
        return ArrayColumn(shards)
    stored = [
        StoredArray(url, version, header.data_offset, header.shape[0], row_bytes, header.dtype)
        for url, (version, _), header in zip(urls, opened, headers, strict=True)
    ]
    return RemoteArrays(stored, shape, cache)


def with_urls_opened(source: Any, session: StoreSession, cache: Cache, are_options_given: bool) -> Any:
    """A loader's source, with a column in place of each URL of a .npy file, or list of those."""
    if isinstance(source, str) and is_url(source):
        return _remote_column(None, source, session, cache)
    remote = (
        {name: given for name, given in source.items() if _has_urls(given)} if type(source) is dict else {}
    )
    if not remote:
        if are_options_given:
            raise ValueError(
                "DataLoader: storage_options, cache_dir and cache_limit are for the URLs of .npy columns, "
                "and the source has none. Give them to Files, ImageFolder, TarShards, Tokens or Table itself"
            )
        return source
    opened: dict[str, Column] = {}  # two fields of one file must be known as that
    for name, given in remote.items():
        if repr(given) not in opened:
            opened[repr(given)] = _remote_column(name, given, session, cache)
    return source | {name: opened[repr(given)] for name, given in remote.items()}
