"""The header of a .npy file: read with the checks that NumPy leaves out, and written."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.lib import format as npy_format

from aiotensor.dtypes import as_dtype
from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry, check_shape
from aiotensor.files.formats.python_literal import parse_literal
from aiotensor.stores.advice import SAMPLE_BYTES, wrong_format
from aiotensor.stores.sources import ByteSource, SourceStream

MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it checks only after reading the header

_LENGTH_BYTES = {(1, 0): 2, (2, 0): 4, (3, 0): 4}


@dataclass(frozen=True, slots=True)
class NpyHeader:
    """What a .npy file holds. `dtype` keeps the file's byte order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    data_offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: BinaryIO, name: str, size: int) -> NpyHeader:
    """Reads the header of a .npy file or archive member of `size` bytes, and leaves `file` at the data.

    `file` must be at its start. Raises `FormatError`, with `name` and the cause, unless the header is
    sound and the data that it describes ends where the file does. Every dtype but objects passes.
    """
    magic = file.read(npy_format.MAGIC_LEN)
    if not magic.startswith(npy_format.MAGIC_PREFIX):
        start = magic + file.read(SAMPLE_BYTES)
        cause = f"it starts with {magic!r}, not with NumPy's magic"
        cause += "; read a file of token ids with at.Tokens" if name.endswith(".bin") else ""
        raise wrong_format(name, "a .npy file", start, cause)
    magic += _read_exactly(file, name, npy_format.MAGIC_LEN - len(magic))
    version = npy_format.read_magic(io.BytesIO(magic))
    if version not in _LENGTH_BYTES:
        raise FormatError(f"{name}: .npy version {version[0]}.{version[1]} is not one of 1.0, 2.0 and 3.0")
    length = int.from_bytes(_read_exactly(file, name, _LENGTH_BYTES[version]), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"{name}: its header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}")
    shape, fortran_order, dtype = _parse(_read_exactly(file, name, length), name, version)
    if dtype.hasobject:
        raise FormatError(
            f"{name} holds pickled Python objects, which are never unpickled; save numeric arrays instead"
        )
    if dtype.subdtype is not None:
        raise FormatError(f"{name}: its header is damaged: the dtype {dtype} has a shape of its own")
    check_shape(name, shape, dtype.itemsize)
    header = NpyHeader(shape, dtype, fortran_order, len(magic) + _LENGTH_BYTES[version] + length)
    _check_size(name, header, size)
    return header


@dataclass(frozen=True, slots=True)
class SingleArray:
    """The contents of a .npy file."""

    entry: Entry
    names = ("",)
    metadata = None

    def entries(self, names: Sequence[str]) -> list[Entry]:
        return [self.entry for _ in names]


def read_array(source: ByteSource) -> SingleArray:
    header = read_header(cast(BinaryIO, SourceStream(source)), source.path, source.size)
    return SingleArray(as_entry(source, header, source.path, "", 0))


def as_entry(source: ByteSource, header: NpyHeader, where: str, name: str, start: int) -> Entry:
    """The tensor of an array whose header is at byte `start`. Raises `FormatError` if none can hold it."""
    try:
        dtype = as_dtype(where, header.dtype)
    except TypeError as error:
        lost = header.dtype.kind == "V" and header.dtype.names is None
        hint = ". NumPy saves bfloat16 and float8 so, without their type; use .safetensors" if lost else ""
        raise FormatError(f"{error}{hint}") from None
    offset, swapped = start + header.data_offset, not header.dtype.isnative
    return Entry(source, name, header.shape, dtype, offset, swapped, header.fortran_order)


def encode_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    if dtype.type.__module__ != "numpy":
        raise TypeError(f"save: a .npy file cannot name the dtype {dtype}; save it to .safetensors instead")
    stream = io.BytesIO()
    npy_format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def _read_exactly(file: BinaryIO, name: str, count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise FormatError(f"{name} is truncated: it ends inside its header")
    return data


def _parse(text: bytes, name: str, version: tuple[int, int]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        match parse_literal(text.decode("utf-8" if version == (3, 0) else "latin-1")):
            case {"descr": descr, "fortran_order": bool(order), "shape": tuple(shape), **rest} if not rest:
                return shape, order, npy_format.descr_to_dtype(descr)
        raise ValueError(
            "it must have just a descr, a fortran_order that is a bool, and a shape that is a tuple"
        )
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        SyntaxError,
    ) as error:  # NumPy's, of a bad descr
        raise FormatError(f"{name}: its header is damaged: {str(error)[:200]}") from None


def _check_size(name: str, header: NpyHeader, size: int) -> None:
    there = size - header.data_offset
    needs = f"shape {header.shape} of {header.dtype} takes {header.nbytes} bytes"
    if there < header.nbytes:
        raise FormatError(f"{name} is truncated: {needs}, but only {there} follow the header")
    if there > header.nbytes:
        raise FormatError(
            f"{name} is inconsistent: {needs}, but {there} follow the header; "
            "if several arrays were saved to it, give each a file of its own"
        )
