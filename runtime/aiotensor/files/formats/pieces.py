"""Checkpoints whose tensors are cut into pieces, in the layout of PyTorch's `HuggingFaceStorageWriter`.

A safetensors file has at most one piece of a tensor, under the tensor's name, and its metadata says where in
the whole that piece starts. PyTorch writes no index. Ours lists the `files`, and has the `shapes`.
"""

import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from aiotensor.arguments import Shape
from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry, check_shape
from aiotensor.files.formats import safetensors
from aiotensor.files.formats.json_header import parse_object
from aiotensor.stores.remote import MOST_REQUESTS
from aiotensor.stores.sources import Location
from aiotensor.threads import map_on_threads

PYTORCHS_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")

_OFFSETS_KEY = "DCP_SHARDING_INFO"


def file_metadata(offsets: Mapping[str, Shape]) -> dict[str, str]:
    table = {name: {"saved_offsets": start} for name, start in offsets.items()}
    return {"format": "pt", "DCP_VERSION": "1.0", _OFFSETS_KEY: json.dumps(table, separators=(",", ":"))}


def fill_exactly(shape: Shape, boxes: Collection[tuple[Shape, Shape]]) -> bool:
    """Whether boxes of (offsets, lengths), none of them empty, are the cells of a grid over `shape`."""
    if not math.prod(shape) or any(len(lengths) != len(shape) for _, lengths in boxes):
        return not boxes and not math.prod(shape)
    cells = 1
    for axis, extent in enumerate(shape):
        cuts = sorted({(offsets[axis], offsets[axis] + lengths[axis]) for offsets, lengths in boxes})
        if [*(start for start, _ in cuts), extent] != [0, *(stop for _, stop in cuts)]:
            return False
        cells *= len(cuts)
    return len(boxes) == len(set(boxes)) == cells


@dataclasses.dataclass(frozen=True)
class PieceIndex:
    """Without `shapes`, each tensor is taken to end where its last piece does."""

    location: Location
    files: list[str]
    shapes: dict[str, Any] | None
    metadata: dict[str, Any]

    @property
    def names(self) -> Collection[str]:
        if self.shapes is not None:
            return self.shapes
        return dict.fromkeys(name for header, _ in self._headers for name in header.names)

    def entries(self, names: Sequence[str]) -> list[Entry]:
        return [self._entry(name) for name in names]

    @cached_property
    def _headers(self) -> list[tuple[safetensors.Header, dict[str, Any]]]:
        return map_on_threads(self._read_file, self.files, MOST_REQUESTS if self.location.is_remote else 1)

    def _read_file(self, file: str) -> tuple[safetensors.Header, dict[str, Any]]:
        header = safetensors.read_shard_header(self.location, file)
        try:
            return header, parse_object(header.metadata.get(_OFFSETS_KEY, "{}"))
        except ValueError as error:
            raise FormatError(f"{header.source.path}: its {_OFFSETS_KEY} is damaged: {error}") from None

    def _entry(self, name: str) -> Entry:
        where = f"{self.location.beside('').name}: tensor {name!r:.200}"
        found = [_piece(name, header, table) for header, table in self._headers if name in header.tensors]
        pieces = tuple((offsets, entry) for offsets, entry in found if math.prod(entry.shape))
        if self.shapes is not None:
            shape = self.shapes[name]
        else:
            ends = (map(sum, zip(offsets, entry.shape, strict=True)) for offsets, entry in pieces or found)
            shape = [max(along) for along in zip(*ends, strict=False)]
        if not isinstance(shape, list) or len({entry.dtype for _, entry in found}) != 1:
            raise FormatError(f"{where} is inconsistent: it needs a shape, and pieces of one dtype")
        check_shape(where, shape, found[0][1].dtype.itemsize)
        if not fill_exactly(tuple(shape), [(offsets, entry.shape) for offsets, entry in pieces]):
            raise FormatError(
                f"{where} is inconsistent: its {len(pieces)} pieces do not make up the shape {tuple(shape)}. "
                "A rank's file is missing, or is from another save"
            )
        if len(pieces) == 1:
            return pieces[0][1]
        return dataclasses.replace(found[0][1], shape=tuple(shape), pieces=pieces)


def _piece(name: str, header: safetensors.Header, table: dict[str, Any]) -> tuple[Shape, Entry]:
    [entry] = header.entries([name])
    match table.get(name):
        case {"saved_offsets": list(offsets)} if [*map(type, offsets)] == [int] * len(entry.shape):
            return tuple(offsets), entry
    raise FormatError(f"{header.source.path} does not say where its piece of {name!r:.200} starts")
