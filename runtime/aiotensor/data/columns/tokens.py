"""Tokens: windows over flat files of token ids."""

import os
import struct
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.parse import unquote

import numpy as np

from aiotensor.arguments import as_integer
from aiotensor.batches.rows import Field, Rows
from aiotensor.data.columns.arrays import ArrayColumn
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.remote import RemoteArrays, StoredArray, open_start
from aiotensor.dtypes import Array, DType, DTypeLike, as_dtype
from aiotensor.errors import FormatError
from aiotensor.files.formats import npy
from aiotensor.stores.advice import NPY, SAMPLE_BYTES, advice_for_name, advice_for_start
from aiotensor.stores.cache import DEFAULT_LIMIT, Cache
from aiotensor.stores.local import LocalPath, map_file, open_regular
from aiotensor.stores.paths import PathLike, Paths, StorageOptions, as_paths, is_url
from aiotensor.stores.remote import StoreSession, Url
from aiotensor.stores.rows import at_once
from aiotensor.stores.sources import Location, SourceStream

# llm.c's header is 256 int32: a magic number, a version and the count of tokens, then zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGIC_NUMBERS = range(20240101, 20250101)  # each of its formats has the date that it was made

# Megatron's .idx begins with a signature, a version, a code for the dtype, and the counts of sequences and of
# documents. Then come an int32 length and an int64 offset for each sequence, and an int64 for each document.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_START_BYTES = 8192  # of a file, from which its kind is told


class _Contents(NamedTuple):
    dtype: DType
    offset: int
    tokens: int


class Tokens(Column):
    """A column of windows of `length` tokens, over flat files of token ids.

    Local files are mapped. No window crosses from one into the next: the tokens after a file's last whole
    window are left out. Batches have the files' dtype; `Convert("int64")` widens them on the way.

    Args:
        paths: A path or a URL, a glob or a list. A file is raw ids, a one-dimensional `.npy` array, has
            llm.c's header, or is Megatron's `.bin` with its `.idx` beside it.
        length: The tokens in a window.
        dtype: The integer type of raw files; by default `uint16`. The other kinds record their own.
        stride: The tokens from the start of one window to the start of the next; by default `length`.
        storage_options, cache_dir, cache_limit: For URLs: the keyword arguments of `obstore.store.from_url`,
            the folder of the cache, and the most bytes of fetched rows that it keeps.

    Raises:
        FormatError: A file is empty, has the wrong size for its dtype or header, or is not a token file; or
            no `dtype` is given, and its ids are plainly wider than `uint16`.
        ValueError: No file is long enough for a window, or the files differ in dtype.

    Example:
        windows = at.Tokens("train_*.bin", 1025, stride=1024)
        for batch in at.DataLoader(rt, windows, 32, shuffle=True, convert=at.Convert("int64")):
            inputs, targets = batch[:, :-1], batch[:, 1:]
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        dtype: DTypeLike | None = None,
        *,
        stride: int | None = None,
        storage_options: StorageOptions = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str = DEFAULT_LIMIT,
    ) -> None:
        self._length = as_integer("Tokens", "length", length, 1)
        self._stride = self._length if stride is None else as_integer("Tokens", "stride", stride, 1)
        self._dtype = None if dtype is None else as_dtype("Tokens", dtype)
        if self._dtype is not None and self._dtype.kind not in "iu":
            raise TypeError(f"Tokens: dtype is the integer type of the ids in the files, got {self._dtype}")
        if isinstance(dtype, str | np.dtype):
            self._dtype = np.dtype(dtype)  # with the byte order that was asked for
        session, cache = StoreSession("Tokens", storage_options), Cache("Tokens", cache_dir, cache_limit)
        self._paths = as_paths("Tokens", paths, session=session)
        self._options: dict[str, Any] = {"stride": self._stride}
        self._is_remote = is_url(self._paths[0])
        if self._is_remote:
            self._options |= {
                "storage_options": session.options,
                "cache_dir": cache.cache_dir,
                "cache_limit": cache.limit,
            }
            urls = [Url(session, url) for url in self._paths]
            stored = at_once(self._open, urls)
            self._check([url.name for url in urls], [contents for contents, _ in stored])
            self._column: Column = RemoteArrays([array for _, array in stored], (self._length,), cache)
        else:
            mapped = [self._map(path) for path in self._paths]
            self._check(self._paths, [contents for contents, _ in mapped])
            self._column = ArrayColumn([windows for _, windows in mapped if len(windows)])

    def _check(self, names: list[str], files: list[_Contents]) -> None:
        for name, (dtype, _, _) in zip(names, files, strict=True):
            # uint16 is the default's type, which scripts also spell out, so it too gives way to a header.
            if self._dtype is not None and self._dtype.name not in ("uint16", dtype.name):
                raise ValueError(
                    f"Tokens: dtype={self._dtype.name!r} says what the files hold, but by its header or "
                    f"index {name} holds {dtype.name}. For batches of another dtype, give the loader "
                    "an at.Convert"
                )
            if dtype.name != files[0].dtype.name:
                raise ValueError(
                    f"Tokens: {name} holds {dtype.name}, but {names[0]} holds "
                    f"{files[0].dtype.name}; the files of a column must agree"
                )
        longest, name = max(zip((file.tokens for file in files), names, strict=True))
        if longest < self._length:
            raise ValueError(
                f"Tokens: no file is long enough for a window of {self._length} tokens; the longest, {name}, "
                f"has {longest}"
            )

    def _windows(self, contents: _Contents) -> tuple[int, int]:
        """How many there are, and the bytes from one to the next."""
        count = max((contents.tokens - self._length) // self._stride + 1, 0)
        return count, min(self._stride, contents.tokens) * contents.dtype.itemsize

    def _map(self, path: str) -> tuple[_Contents, Array]:
        with open_regular("Tokens", path) as file:
            if not os.fstat(file.fileno()).st_size:
                raise FormatError(f"Tokens: {path} is empty; write it again, or leave it out")
            mapped = map_file(file, path)  # before the header is read, so that no change can slip in between
            dtype, offset, _ = contents = _describe(
                file, LocalPath(path), len(memoryview(mapped)), self._dtype
            )
        mapped.note_header(offset)
        count, stride = self._windows(contents)
        if not count:
            return contents, np.empty(0)
        return contents, np.ndarray(
            (count, self._length), dtype, cast(Any, mapped), offset, (stride, dtype.itemsize)
        )

    def _open(self, url: Url) -> tuple[_Contents, StoredArray]:
        version, file = open_start(url)
        contents = _describe(file, url, version.size, self._dtype)
        return contents, StoredArray(url, version, contents.offset, *self._windows(contents), contents.dtype)

    def __len__(self) -> int:
        return len(self._column)

    def _rows(self, field: Field) -> Rows:
        return self._column._rows(field)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Tokens, **self._options), (self._paths, self._length, self._dtype)

    def __repr__(self) -> str:
        return f"<Tokens: {len(self)} windows of {self._length}, in {len(self._paths)} files>"


def _describe(file: BinaryIO, location: Location, size: int, given: DType | None) -> _Contents:
    path = location.name
    start = file.read(_START_BYTES)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        file.seek(0)
        return _describe_npy(file, path, size)
    magic, version, count = struct.unpack_from("<3i", start.ljust(12, b"\0"))
    if any(magic == known for known, _ in _LLMC_DTYPES):
        return _describe_llmc(path, size, magic, version, count)
    if magic in _LLMC_MAGIC_NUMBERS and start[256:_LLMC_HEADER_BYTES] == bytes(_LLMC_HEADER_BYTES - 256):
        raise FormatError(
            f"Tokens: {path} is one of llm.c's files, but by its magic number {magic} it holds an "
            "evaluation, a model or a tokenizer, and not tokens; leave it out"
        )
    if path.endswith(".bin") and (dtype := _dtype_by_index(location, size)) is not None:
        given = given if given is not None and given.itemsize == dtype.itemsize else dtype
    # Any bytes are valid tokens, short signatures too. Only text, such as a web page's, or the name tells.
    is_text = start[:SAMPLE_BYTES].isascii() and b"\0" not in start[:SAMPLE_BYTES]
    if advice := (is_text and advice_for_start(start)) or advice_for_name(path, NPY):
        raise FormatError(f"Tokens: {path} is not a flat file of ids, as array.tofile() writes: {advice}")
    if path.lower().endswith(NPY.endings):
        raise FormatError(
            f"Tokens: {path} has no .npy header; for raw tokens, give it or a link to it the ending .bin"
        )
    if given is None and size % 4 == 0 and _looks_wider(start):
        raise FormatError(
            f"Tokens: {path} seems to hold ids that are wider than uint16, so that each would come as "
            "several. Pass the dtype= that it was written with: 'uint32', 'int64', or after all 'uint16'"
        )
    raw_dtype = np.dtype("uint16") if given is None else given
    if size % raw_dtype.itemsize:
        raise FormatError(
            f"Tokens: {path} has {size} bytes, which is not a whole number of {raw_dtype.name} tokens of "
            f"{raw_dtype.itemsize} bytes. Pass the dtype= that it was written with; if that is right, the "
            "file is truncated"
        )
    if raw_dtype.itemsize == 8 and np.median(np.abs(np.frombuffer(start, raw_dtype) / 2**48)) >= 1:
        raise FormatError(
            f"Tokens: as {raw_dtype.name}, the ids of {path} are over 2**48, so it holds narrower ones. "
            f"dtype= says what the files hold; for batches of {raw_dtype.name}, give the loader an at.Convert"
        )
    return _Contents(raw_dtype, 0, size // raw_dtype.itemsize)


def _looks_wider(start: bytes) -> bool:
    """Read as uint16, wider ids alternate with their upper halves, which are under 16 for a million ids."""
    upper, lower = sorted(np.frombuffer(start, "<u2").reshape(-1, 2).T, key=np.max)
    return bool(upper.max() < 16 and np.count_nonzero(lower > upper.max()) >= 8)


def _dtype_by_index(data: Location, data_bytes: int) -> DType | None:
    name = os.path.basename(data.name).removesuffix("bin") + "idx"
    index = data.beside(unquote(name) if isinstance(data, Url) and data.is_web else name)
    if not (data.is_remote or os.path.isfile(index.name)):
        return None
    try:
        source = index.open()
    except (FileNotFoundError, PermissionError):  # S3 may answer 403 for a missing key, as a signed URL does
        if data.is_remote:
            return None
        raise
    with closing(source):
        return _megatron_dtype(cast(BinaryIO, SourceStream(source)), index.name, data_bytes)


def _megatron_dtype(index: BinaryIO, path: str, data_bytes: int) -> DType | None:
    """What an .idx file says of the .bin beside it, or None if it is another program's."""
    header = index.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    signature, _, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if signature != b"MMIDIDX\0\0":
        return None
    if code not in _MEGATRON_DTYPES:
        raise FormatError(f"Tokens: by its dtype code {code}, {path} is not an index of Megatron's token ids")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    # fairseq writes the same signature and codes, but no documents.
    if sequences and index.seek(0, os.SEEK_END) == len(header) + 12 * sequences + 8 * documents:
        index.seek(len(header) + 4 * (sequences - 1))
        last_length = int.from_bytes(index.read(4), "little")
        index.seek(len(header) + 12 * sequences - 8)
        expected = int.from_bytes(index.read(8), "little") + last_length * dtype.itemsize
        if expected != data_bytes:
            raise FormatError(
                f"Tokens: by {path}, the .bin beside it has {expected} bytes, but its size is {data_bytes}. "
                "It is truncated, or the index is another file's; write or download both again"
            )
    return dtype


def _describe_npy(file: BinaryIO, path: str, size: int) -> _Contents:
    header = npy.read_header(file, path, size)
    if header.dtype.kind not in "iu":
        raise FormatError(f"Tokens: {path} holds {header.dtype}, but token ids are integers")
    if sum(extent != 1 for extent in header.shape) > 1:
        raise FormatError(
            f"Tokens: {path} has shape {header.shape}, and is not flat. If each row is a sample, give the "
            "loader the path itself as a column"
        )
    return _Contents(header.dtype, header.data_offset, header.nbytes // header.dtype.itemsize)


def _describe_llmc(path: str, size: int, magic: int, version: int, count: int) -> _Contents:
    if (magic, version) not in _LLMC_DTYPES:
        raise FormatError(f"Tokens: {path} has llm.c's header, but of the unknown version {version}")
    dtype = np.dtype(_LLMC_DTYPES[magic, version])
    if count < 0 or size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
        raise FormatError(
            f"Tokens: by its llm.c header {path} has {count} tokens of {dtype.name}, and so "
            f"{_LLMC_HEADER_BYTES + count * dtype.itemsize} bytes, but its size is {size}. It is truncated "
            "or damaged; write or download it again"
        )
    return _Contents(dtype, _LLMC_HEADER_BYTES, count)
