"""Turns what a user gives as a column into one: an array, the path of a .npy file, or a list of paths."""

import operator
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.view import View
from aiotensor._native.io.mapped_file import MappedFile
from aiotensor.batches.listed import is_numeric, without_mask
from aiotensor.data.columns.arrays import LISTED, TEXT, ArrayColumn
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.files.formats.npy import read_header
from aiotensor.interop import imports
from aiotensor.stores.advice import NPY, advice_for_name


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


def _as_shard(engine: Engine, field: Hashable, given: Any) -> Array:
    operation = f"DataLoader: column {field!r}"
    given = without_mask(given)
    if is_path(given):
        if advice := advice_for_name(os.fspath(given), NPY):
            raise FormatError(f"DataLoader: only .npy files can be mapped, not {given}: {advice}")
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


def as_array_column(engine: Engine, field: Hashable, given: Any) -> ArrayColumn:
    if isinstance(given, list | tuple) and not given:
        raise ValueError(f"DataLoader: column {field!r} is an empty list; did a glob match nothing?")
    if not (isinstance(given, list | tuple) and any(map(is_path, given))):
        return ArrayColumn([_as_shard(engine, field, given)])
    shards = [_as_shard(engine, field, part) for part in given]
    kinds = [(shard.shape[1:], shard.dtype.newbyteorder("=")) for shard in shards]
    for part, (shape, dtype) in zip(given, kinds, strict=True):
        if shape != kinds[0][0] or (dtype != kinds[0][1] and not dtype.kind == kinds[0][1].kind in TEXT):
            raise ValueError(
                f"DataLoader: in column {field!r}, {part} has samples of shape {shape} and dtype {dtype}, "
                f"but {given[0]} has {kinds[0][0]} and {kinds[0][1]}"
            )
    return ArrayColumn(shards)
