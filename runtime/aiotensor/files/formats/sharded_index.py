"""Sharded checkpoints: an index file says which safetensors file beside it holds each tensor."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry
from aiotensor.files.formats import safetensors
from aiotensor.files.formats.json_header import parse_object
from aiotensor.files.formats.pieces import PieceIndex
from aiotensor.stores.advice import SAMPLE_BYTES, wrong_format
from aiotensor.stores.remote import MOST_REQUESTS
from aiotensor.stores.sources import MAX_TABLE_BYTES, ByteSource, Location, check_table_size
from aiotensor.threads import map_on_threads

# What `from_pretrained` looks for, in its order: that of transformers, then that of diffusers.
SINGLE_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
STANDARD_NAMES = (
    SINGLE_NAME,
    INDEX_NAME,
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)

# A model's folder often has the same weights in other formats too.
_BY_PREFERENCE = (".safetensors.index.json", ".safetensors", ".index.json")
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", re.IGNORECASE)
_VARIANT = re.compile(  # such as fp16
    r".+\.safetensors\.(index\.\w+|\w+\.index)\.json|(diffusion_pytorch_)?model\.\w+\.safetensors",
    re.IGNORECASE,
)


def find_checkpoint(folder: str, listed: Iterable[str]) -> str:
    """Which of the files in a folder to load."""
    files = sorted(name for name in listed if not name.startswith("."))
    for name in STANDARD_NAMES:
        if name in files:
            return name
    groups = ([name for name in files if name.lower().endswith(suffix)] for suffix in _BY_PREFERENCE)
    found = next(filter(None, groups), [])
    if len(found) == 1 and not _ONE_OF_SEVERAL.search(found[0]):
        return found[0]
    variants = list(filter(_VARIANT.fullmatch, files))
    if len(variants) == 1:
        return variants[0]
    if found := variants or found:
        if len(found) == 1:
            raise FormatError(f"{folder} has {found[0]}, but not the other shards; is the download complete?")
        raise FormatError(
            f"{folder} has {len(found)} files that could be meant ({', '.join(found[:4])}) "
            "and no one index for them; pass the path of the one to load"
        )
    raise FormatError(f"{folder} is a folder with no .index.json or .safetensors file in it")


@dataclass(frozen=True, slots=True)
class Index:
    location: Location
    shard_of: dict[str, str]  # a tensor's name to its file's
    metadata: dict[str, Any]

    @property
    def files(self) -> Collection[str]:
        return self.shard_of.values()

    @property
    def names(self) -> Collection[str]:
        return self.shard_of

    def entries(self, names: Sequence[str]) -> list[Entry]:
        """Opens only the shards that hold these tensors."""
        wanted: dict[str, list[str]] = {}
        for name in names:
            wanted.setdefault(self.shard_of[name], []).append(name)
        threads = MOST_REQUESTS if self.location.is_remote else 1
        shards = map_on_threads(lambda shard: self._read_shard(shard, wanted[shard]), list(wanted), threads)
        found = {entry.name: entry for entries in shards for entry in entries}
        return [found[name] for name in names]

    def _read_shard(self, shard: str, names: list[str]) -> list[Entry]:
        header = safetensors.read_shard_header(self.location, shard)
        for name in names:
            if name not in header.tensors:
                raise FormatError(
                    f"{self.location.name} is inconsistent: it puts {name!r} in {header.source.path}, "
                    "which has no such tensor"
                )
        return header.entries(names)


def read_index(source: ByteSource) -> Index | PieceIndex:
    assert source.location is not None
    return parse_index(source.location, index_text(source))


def index_text(source: ByteSource) -> bytes:
    check_table_size(source.path, "index", source.size)
    return source.read(0, source.size)


def parse_index(location: Location, text: bytes) -> Index | PieceIndex:
    path = location.name
    try:
        table = parse_object(text)
    except ValueError as error:
        raise wrong_format(path, "a checkpoint index", text[:SAMPLE_BYTES], str(error)) from None
    metadata = table["metadata"] if isinstance(table.get("metadata"), dict) else {}
    index: Index | PieceIndex
    match table:
        case {"weight_map": dict(weight_map)} if all(isinstance(shard, str) for shard in weight_map.values()):
            index = Index(location, weight_map, metadata)
        case {"files": list(files)} if all(isinstance(shard, str) for shard in files):
            shapes = table.get("shapes")
            index = PieceIndex(location, files, shapes if isinstance(shapes, dict) else None, metadata)
        case _:
            raise FormatError(
                f"{path} is not a checkpoint index: it needs a weight_map of tensor names to files"
            )
    for shard in dict.fromkeys(index.files):
        _check_shard_name(path, shard)
    return index


def split(sizes: Mapping[str, int], most_bytes: int | None) -> list[list[str]]:
    """Names in their order, in groups that stay within `most_bytes` unless one array alone is larger."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, nbytes in sizes.items():
        if groups[-1] and most_bytes is not None and filled + nbytes > most_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += nbytes
    return groups


def encode_index(metadata: Mapping[str, Any], **tables: Any) -> bytes:
    text = json.dumps({"metadata": metadata, **tables}, indent=2).encode() + b"\n"
    if len(text) > MAX_TABLE_BYTES:
        raise ValueError(
            f"save: the index would take {len(text)} bytes, over the limit of {MAX_TABLE_BYTES}; "
            "keep long texts and lists as arrays"
        )
    return text


def _check_shard_name(index: str, shard: str) -> None:
    # By its name, not by where links lead: in Hugging Face's cache every shard is a link out of the folder.
    parsed = PureWindowsPath(shard)  # knows both separators, and drives
    if parsed.anchor or ".." in parsed.parts:
        raise FormatError(f"{index}: the shard name {shard!r:.200} leaves the index's folder")
    if not parsed.parts or not shard.isprintable():
        raise FormatError(f"{index}: the shard name {shard!r:.200} is not a file name")
