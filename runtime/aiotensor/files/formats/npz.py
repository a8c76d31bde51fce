"""The members of a .npz archive: zipfile's parser, and the checks that it leaves out."""

import contextlib
import dataclasses
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, cast

from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry
from aiotensor.files.formats import npy
from aiotensor.stores.advice import SAMPLE_BYTES, TORCH_ARCHIVE, wrong_format
from aiotensor.stores.sources import ByteSource, SeekError, SourceStream

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_MOST_INFLATION = 1032  # deflate spends at least two bits on 258 bytes
_ENCRYPTED = 1  # a flag
_STORED, _DEFLATED = 0, 8  # compression methods


class Archive:
    """The contents of a .npz file. A member is looked at only when its entry is asked for."""

    metadata = None

    def __init__(self, source: ByteSource) -> None:
        import zipfile

        start = source.read(0, SAMPLE_BYTES)
        if not start.startswith(b"PK"):
            raise wrong_format(source.path, "a .npz file", start, "it does not start as a zip archive does")
        self._source = source
        with _reporting(source.path):
            self._archive = zipfile.ZipFile(SourceStream(source))
        self.names: dict[str, ZipInfo] = {}
        for member in self._archive.infolist():
            if member.filename.endswith("/"):
                continue
            if member.filename.endswith("data.pkl"):
                raise FormatError(f"{source.path} is not a .npz file: {TORCH_ARCHIVE.advice}")
            if self.names.setdefault(member.filename.removesuffix(".npy"), member) is not member:
                raise FormatError(f"{source.path} is inconsistent: it has {member.filename!r} twice")

    def entries(self, names: Sequence[str]) -> list[Entry]:
        entries = []
        for name in names:
            try:
                entries.append(_read_member(self._source, self._archive, name, self.names[name]))
            except FormatError as error:
                if len(self.names) == 1:
                    raise
                others = [other for other in self.names if other != name]
                raise FormatError(f"{error}. Pass names= to load the others: {others[:5]!r:.200}") from None
        return entries


@contextlib.contextmanager
def _reporting(where: str) -> Iterator[None]:
    from zipfile import BadZipFile
    from zlib import error as ZlibError

    try:
        yield
    except FormatError:
        raise
    except (
        BadZipFile,
        ZlibError,
        struct.error,
        EOFError,
        NotImplementedError,
        ValueError,
        SeekError,
    ) as error:
        cause = error.__context__
        if isinstance(cause, OSError) and not isinstance(cause, SeekError):
            raise cause from None  # zipfile calls a file that it could not read damaged
        raise FormatError(f"{where} is damaged or truncated: {str(error) or 'it ends early'}") from None


def _read_member(source: ByteSource, archive: "ZipFile", name: str, member: "ZipInfo") -> Entry:
    where = f"{source.path}, member {member.filename!r}"
    _check_member(where, member, source.size)
    with _reporting(where):
        with archive.open(member) as file:
            header = npy.read_header(cast(BinaryIO, file), where, member.file_size)
        # The directory's copy of these lengths may differ from the member's own.
        lengths = _LOCAL_HEADER.unpack(source.read(member.header_offset, _LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if start + member.compress_size > source.size:
        raise FormatError(f"{where} is truncated: its {member.compress_size} bytes end beyond the archive")
    return dataclasses.replace(
        npy.as_entry(source, header, where, name, start),
        blocks=functools.partial(_read_blocks, archive, member, where, header),
        compressed=member.compress_type == _DEFLATED,
    )


def _check_member(where: str, member: "ZipInfo", archive_size: int) -> None:
    if member.flag_bits & _ENCRYPTED:
        raise FormatError(f"{where} is encrypted")
    if member.compress_type == _STORED:
        plausible = member.file_size == member.compress_size
    elif member.compress_type == _DEFLATED:
        plausible = member.file_size <= member.compress_size * _MOST_INFLATION
    else:
        raise FormatError(f"{where} has compression method {member.compress_type}, not stored or deflated")
    if not plausible:
        raise FormatError(
            f"{where} is inconsistent: {member.compress_size} bytes cannot unpack to {member.file_size}"
        )
    if not 0 <= member.header_offset < archive_size:
        raise FormatError(f"{where} is damaged: it starts outside the archive")


def _read_blocks(
    archive: "ZipFile", member: "ZipInfo", where: str, header: npy.NpyHeader, block_bytes: int
) -> Iterator[bytes]:
    with _reporting(where), archive.open(member) as file:
        file.read(header.data_offset)
        for done in range(0, header.nbytes, block_bytes):
            wanted = min(block_bytes, header.nbytes - done)
            block = file.read(wanted)
            if len(block) < wanted:
                raise EOFError
            yield block
