"""The formats that can be loaded, and how a file's is found."""

import re
from collections.abc import Callable
from typing import NamedTuple

from aiotensor.files.entries import TableOfContents
from aiotensor.files.formats import npy, npz, safetensors, sharded_index
from aiotensor.stores.advice import SAMPLE_BYTES, wrong_format
from aiotensor.stores.sources import ByteSource


class Format(NamedTuple):
    name: re.Pattern[str]  # found in the file's name, in lower case
    signature: re.Pattern[bytes] | None  # matches the file's start
    read: Callable[[ByteSource], TableOfContents]


NPY = Format(re.compile(r"\.npy\Z"), re.compile(rb"\x93NUMPY"), npy.read_array)
NPZ = Format(re.compile(r"\.npz\Z"), re.compile(rb"PK\x03\x04.{26}[^\0]*?\.npy", re.DOTALL), npz.Archive)
SAFETENSORS = Format(
    re.compile(r"\.safetensors\Z"), re.compile(rb".{4}\0{4}\s*\{", re.DOTALL), safetensors.read_header
)
INDEX = Format(re.compile(r"\.json\Z"), None, sharded_index.read_index)

FORMATS = (NPY, NPZ, SAFETENSORS, INDEX)


def format_named(path: str) -> Format | None:
    return next((format for format in FORMATS if format.name.search(path.lower())), None)


def read_contents(source: ByteSource) -> TableOfContents:
    """The header of a file. Its name picks the format, or else its first bytes do."""
    start = source.read(0, SAMPLE_BYTES)
    if source.location is None:
        # Bytes may come from anyone. An archive could unpack to a thousand times its size.
        format = NPY if start.startswith(b"\x93NUMPY") else SAFETENSORS
        return format.read(source)
    known = (format for format in FORMATS if format.signature and format.signature.match(start))
    if found := format_named(source.path) or next(known, None):
        return found.read(source)
    expected = "a .npy, .npz, .safetensors or .index.json file"
    raise wrong_format(
        source.path, expected, start, "its name ends in none of these, nor does it start as one"
    )
