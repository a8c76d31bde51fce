"""The header of a .safetensors file, read with the checks that the format asks for, and written."""

import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aiotensor.arguments import Shape
from aiotensor.dtypes import DType, as_dtype
from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry, check_shape
from aiotensor.files.formats.json_header import parse_object
from aiotensor.stores.advice import SAMPLE_BYTES, wrong_format
from aiotensor.stores.sources import MAX_TABLE_BYTES, ByteSource, Location, check_table_size

_LENGTH_BYTES = 8
_DATA_ALIGNMENT = 64
METADATA = "__metadata__"
_MOST_UNTRUSTED_VALUES = 1_000_000  # parsed, a JSON value of 3 bytes may take 100

_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


@functools.cache  # a dtype works out its name each time
def _code_of(dtype: DType) -> str | None:
    return _CODES.get(dtype.name)


def _dtype_of(code: str) -> DType | None:
    return as_dtype("safetensors", _DTYPE_NAMES[code]) if code in _DTYPE_NAMES else None


@dataclass(frozen=True, slots=True)
class Header:
    """A header whose tensors are known to fill the file exactly."""

    source: ByteSource
    metadata: dict[str, str]
    tensors: dict[str, Any]
    data_offset: int

    @property
    def names(self) -> Collection[str]:
        return self.tensors

    def entries(self, names: Sequence[str]) -> list[Entry]:
        return [self._entry(name) for name in names]

    def _entry(self, name: str) -> Entry:
        fields = self.tensors[name]
        dtype = _dtype_of(fields["dtype"])
        if dtype is None:
            raise FormatError(
                f"{self.source.path}: tensor {name!r:.200} has the dtype {fields['dtype']:.40}, which is not "
                f"supported; these are: {', '.join(_DTYPE_NAMES)}. Pass names= to load the other tensors"
            )
        offset = self.data_offset + fields["data_offsets"][0]
        return Entry(self.source, name, tuple(fields["shape"]), dtype, offset)


def read_header(source: ByteSource) -> Header:
    path = source.path
    start = source.read(0, SAMPLE_BYTES)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    data_offset = _LENGTH_BYTES + length
    if start[_LENGTH_BYTES:].lstrip()[:1] != b"{" or length >= 1 << 32:
        cause = (
            f"its header would take {length} bytes, over the limit of {MAX_TABLE_BYTES}"
            if length > MAX_TABLE_BYTES and len(start) > _LENGTH_BYTES
            else "it is truncated, or no JSON object follows the header's length"
        )
        raise wrong_format(path, "a safetensors file", start, cause)
    check_table_size(path, "header", length)
    if data_offset > source.size:
        raise FormatError(
            f"{path} is truncated: it has {source.size} bytes, and its header needs {data_offset}"
        )
    text = source.read(_LENGTH_BYTES, length)
    if source.location is None and (count := sum(map(text.count, b",[{"))) > _MOST_UNTRUSTED_VALUES:
        raise FormatError(
            f"{path}: its header has some {count} values, over the limit of {_MOST_UNTRUSTED_VALUES} for "
            "bytes in memory. If you trust them, write them to a file and load that"
        )
    try:
        tensors = parse_object(text.decode())
    except ValueError as error:
        raise FormatError(f"{path}: its header is damaged: {error}") from None
    metadata = tensors.pop(METADATA, None)
    if metadata is not None and not is_text_table(metadata):
        raise FormatError(f"{path}: its header is damaged: {METADATA} must map strings to strings")
    spans = [(*_span_of(f"{path}: tensor {name!r:.200}", fields), name) for name, fields in tensors.items()]
    _check_spans(path, spans, source.size - data_offset)
    return Header(source, metadata or {}, tensors, data_offset)


def read_shard_header(index: Location, shard: str) -> Header:
    try:
        source = index.beside(shard).open()
    except OSError as error:
        error.add_note(f"{index.name} names it as one of the checkpoint's shards")
        raise
    try:
        return read_header(source)
    finally:
        source.suspend()  # there may be more shards than descriptors


def is_text_table(table: object) -> bool:
    return isinstance(table, Mapping) and all(
        isinstance(text, str) for pair in table.items() for text in pair
    )


def _span_of(where: str, fields: Any) -> tuple[int, int]:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if (
            type(begin) is type(end) is int and 0 <= begin <= end < 1 << 64
        ):
            pass
        case _:
            raise FormatError(f"{where} needs a dtype, a shape and two rising data_offsets: {fields!r:.200}")
    dtype = _dtype_of(code)
    check_shape(where, shape, 1 if dtype is None else dtype.itemsize)
    if dtype is not None and (nbytes := math.prod(shape) * dtype.itemsize) != end - begin:
        raise FormatError(
            f"{where} is inconsistent: shape {tuple(shape)} of {code} takes {nbytes} bytes, "
            f"but its data_offsets span {end - begin}"
        )
    return begin, end


def _check_spans(path: str, spans: list[tuple[int, int, str]], data_bytes: int) -> None:
    reached = 0
    for begin, end, name in sorted(spans):
        if begin != reached:
            fault = "overlaps the tensor before it" if begin < reached else "leaves a gap before it"
            raise FormatError(
                f"{path} is inconsistent: tensor {name!r:.200} {fault} "
                f"(it starts at {begin}, not at {reached})"
            )
        reached = end
    if reached != data_bytes:
        fault = "truncated" if reached > data_bytes else "inconsistent"
        raise FormatError(
            f"{path} is {fault}: its tensors take {reached} bytes, but {data_bytes} follow the header"
        )


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def nbytes(self) -> int: ...


def lay_out(
    operation: str, tensors: Mapping[str, Shaped], metadata: Mapping[str, str] | None
) -> tuple[bytes, list[str]]:
    """The bytes that start the file, and the names of the tensors in the order in which they must follow."""
    # The format allows no padding between tensors, so only this order aligns them all.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    table: dict[str, Any] = {} if metadata is None else {METADATA: dict(metadata)}
    table |= dict.fromkeys(tensors)
    reached = 0
    for name in order:
        tensor = tensors[name]
        code = _code_of(tensor.dtype)
        if code is None:
            raise TypeError(
                f"{operation}: safetensors has no dtype for {name!r}, which is {tensor.dtype}; convert it"
            )
        span = (reached, reached := reached + tensor.nbytes)
        table[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(table, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT)
    if len(text) > MAX_TABLE_BYTES:
        raise ValueError(
            f"{operation}: the header would take {len(text)} bytes, over the limit of {MAX_TABLE_BYTES}"
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, order
