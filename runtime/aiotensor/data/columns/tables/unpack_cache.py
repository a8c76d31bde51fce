"""The folder of plain Arrow copies of Parquet and compressed Arrow files. Several processes may share it.

An entry is named `<file>-<source>-<version>.arrow`. `source` stands for the path and the chosen columns, and
`version` for the file's contents. An entry appears whole or not at all.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from aiotensor.errors import add_note
from aiotensor.extras import require

_TAIL_BYTES = 1 << 16
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def default_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "aiotensor", "tables")


def _digest(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def entry_for(file: BinaryIO, path: str, names: list[Any], folder: str) -> str:
    status = os.fstat(file.fileno())
    # The footer has the sizes and statistics of the columns, which tell apart files whose times were kept.
    tail = os.pread(file.fileno(), _TAIL_BYTES, max(status.st_size - _TAIL_BYTES, 0))
    source, version = (
        _digest(os.path.realpath(path), names),
        _digest(status.st_size, status.st_mtime_ns, tail),
    )
    label = os.path.basename(os.path.realpath(path))[:40]
    return os.path.join(folder, f"{label}-{source}-{version}.arrow")


def _source_of(entry: str) -> str:
    return entry.rpartition("-")[0]


def is_whole(copy: BinaryIO) -> bool:
    size = os.fstat(copy.fileno()).st_size
    return os.pread(copy.fileno(), len(_END_OF_STREAM), max(size - len(_END_OF_STREAM), 0)) == _END_OF_STREAM


@contextmanager
def exclusively(entry: str) -> Iterator[None]:
    """Wait until no other process is writing this source. The system frees the lock of one that is killed."""
    folder = os.path.dirname(entry)
    try:
        os.makedirs(folder, exist_ok=True)
        with open(f"{_source_of(entry)}.lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:  # a file system without locks: each process then writes a copy of its own
                pass
            else:
                _remove_siblings(entry, ".partial")  # their writers were killed
            yield
    except OSError as error:
        add_note(error, f"Table: unpacks into {folder}; pass cache_dir= for a writable folder with room")
        raise


def write(entry: str, schema: Any, batches: Iterable[Any]) -> None:
    # Arrow's stream format, since its file format allows only one dictionary for a categorical column.
    ipc = require("Table", "pyarrow.ipc")
    partial = f"{entry}.{os.urandom(8).hex()}.partial"
    try:
        with open(partial, "xb") as file:
            with ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, entry)
    except FileNotFoundError:
        # Where locks do not reach other machines, one of them may have cleared our file and written its own.
        if not os.path.exists(entry):
            raise
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)
    _remove_siblings(entry, ".arrow")  # older versions; whoever has one mapped can still read it


def _remove_siblings(entry: str, ending: str) -> None:
    folder, name = os.path.split(entry)
    for other in os.listdir(folder):
        if other != name and other.startswith(f"{_source_of(name)}-") and other.endswith(ending):
            with suppress(OSError):
                os.remove(os.path.join(folder, other))
