"""Says what a file is, and what to do with it, when it is not what its reader expected."""

import re
from typing import NamedTuple

from aiotensor.errors import FormatError

SAMPLE_BYTES = 512  # of a file's start, which hold every signature


class FileKind(NamedTuple):
    advice: str
    signature: bytes | None  # a pattern for the file's start
    endings: tuple[str, ...] = ()


def _compressed(program: str, signature: bytes, *endings: str) -> FileKind:
    return FileKind(f"it is compressed; unpack it first, with `{program} -d`", signature, endings)


def _for_pandas(what: str, reader: str, *endings: str) -> FileKind:
    remedy = f"read it with pandas.{reader}, and pass the frame, or save it once with to_parquet()"
    return FileKind(f"it is {what}; {remedy}", None, endings)


_NEVER_UNPICKLED = "which is never unpickled; convert it to .safetensors or .npy where you trust it"

TAR = FileKind("it is a tar file; unpack it, or read it with at.TarShards", rb".{257}ustar", (".tar",))
NPY = FileKind(
    "it is a NumPy array; under a name that ends in .npy, at.load reads it, and it is a loader's column",
    rb"\x93NUMPY",
    (".npy",),
)
TABLE = FileKind(
    "it is a table; read it with at.Table",
    rb"PAR1|ARROW1",
    (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc"),
)
TORCH_ARCHIVE = FileKind(
    f"it is a torch.save archive around a pickle, {_NEVER_UNPICKLED}",
    rb"PK\x03\x04.{26}[^\0]*?data\.pkl",
    (".pt", ".pth"),
)

# The first match wins, so a kind comes before any that is more general.
_KINDS = [
    FileKind("it is empty; write or download it again", rb"\Z"),
    FileKind(
        "it is a Git LFS pointer, not the data; fetch the data with `git lfs pull`",
        rb"version https://git-lfs",
    ),
    FileKind(
        "it is a web page, as a failed download leaves; download it again", rb"(?i)\s*<(!doctype|html|\?xml)"
    ),
    TAR,
    NPY,
    TABLE,
    TORCH_ARCHIVE,
    FileKind(
        "it is a zip archive of NumPy arrays; at.load reads it under a name that ends in .npz",
        rb"PK\x03\x04.{26}[^\0]*?\.npy",
        (".npz",),
    ),
    FileKind("it is a zip archive; unpack it first", rb"PK\x03\x04|PK\x05\x06", (".zip",)),
    FileKind(
        "it is a safetensors file; at.load reads it under a name that ends in .safetensors",
        rb".{4}\0{4}\{\s*[\"}]",
        (".safetensors",),
    ),
    FileKind(
        f"it is a torch.save pickle, {_NEVER_UNPICKLED}",
        rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46",
    ),
    FileKind(f"it is a pickle, {_NEVER_UNPICKLED}", rb"\x80[\x02-\x05][^\0]", (".pkl",)),
    _for_pandas("CSV", "read_csv", ".csv", ".csv.gz"),
    _for_pandas("TSV", "read_csv(sep='\\t')", ".tsv", ".tsv.gz"),
    _for_pandas("JSON", "read_json", ".json"),
    FileKind("it is JSON Lines; read it with at.Table", None, (".jsonl", ".ndjson", ".jsonl.gz")),
    _for_pandas("a spreadsheet", "read_excel", ".xls", ".xlsx"),
    _compressed("gzip", rb"\x1f\x8b\x08", ".gz", ".tgz"),
    _compressed("bzip2", rb"BZh[1-9]", ".bz2"),
    _compressed("xz", rb"\xfd7zXZ\0", ".xz"),
    _compressed("zstd", rb"\x28\xb5\x2f\xfd", ".zst"),
    _compressed("lz4", rb"\x04\x22\x4d\x18", ".lz4"),
    FileKind(
        "it is an image; pass at.Files(paths), and convert it with at.Image",
        rb"\xff\xd8\xff|\x89PNG",
        (".jpg", ".jpeg", ".png"),
    ),
    FileKind("it is text; tokenize it, and save the ids with array.tofile() for at.Tokens", None, (".txt",)),
    FileKind("it is an index; pass at.Tokens only the .bin file beside it", None, (".idx",)),
    FileKind("it is a GGUF file, which is not supported", rb"GGUF", (".gguf",)),
    FileKind("it is an HDF5 file, which is not supported", rb"\x89HDF", (".h5", ".hdf5")),
]


def advice_for_start(start: bytes, expected: FileKind | None = None) -> str | None:
    """For a file that begins with these bytes. None if they show no kind, or the `expected` one."""
    kinds = (kind for kind in _KINDS if kind.signature and re.match(kind.signature, start, re.DOTALL))
    return next((None if kind is expected else kind.advice for kind in kinds), None)


def advice_for_name(name: str, expected: FileKind | None = None) -> str | None:
    """For a file of this name. None if its ending shows no kind, or the `expected` one."""
    kinds = (kind for kind in _KINDS if name.lower().endswith(kind.endings))
    return next((None if kind is expected else kind.advice for kind in kinds), None)


def wrong_format(name: str, expected: str, start: bytes, otherwise: str) -> FormatError:
    """The error for a file that is not `expected`. The cause is `otherwise` unless `start` shows it."""
    return FormatError(f"{name} is not {expected}: {advice_for_start(start) or otherwise}")
