"""What is in each tar shard: found by reading its headers, or taken from the cache or from a saved index."""

import io
import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import IO, Any, NamedTuple

import numpy as np

from aiotensor._native.io.tar_index import FOUND, index_tar
from aiotensor.batches.fetched import DISK_THREADS
from aiotensor.dtypes import Array
from aiotensor.errors import FormatError
from aiotensor.stores.advice import SAMPLE_BYTES, TAR, advice_for_start
from aiotensor.stores.cache import Cache, digest
from aiotensor.stores.local import open_regular
from aiotensor.stores.progress import ProgressLine
from aiotensor.stores.remote import Url
from aiotensor.stores.requests import ObjectVersion
from aiotensor.stores.sources import Location
from aiotensor.threads import map_on_threads

_FORMAT = "aiotensor tar index 1"  # a new number whenever the same shard would give another scan
_LEAST_CACHED_BYTES = 64 << 20  # a smaller local shard is about as quick to scan as to look up
_DOWNLOADS = 4  # shards at once, each of which takes its size on the disk while it is scanned
INDEX_AGAIN = "Open the shards without index=, and call save_index again"


class TarScan(NamedTuple):
    """One shard's members, the keys of its samples, and its endings, as `index_tar` gives them."""

    members: Array
    keys: bytes
    endings: list[str]


class TarShard(NamedTuple):
    name: str  # a path, or a URL without its secrets
    size: int
    url: Url | None = None
    version: ObjectVersion | None = None

    @property
    def origin(self) -> list[Any] | None:
        """Where it lies and in which version, if that means the same on every machine."""
        return (
            None
            if self.url is None or self.version is None
            else [digest(self.url.identity), self.version.digest]
        )


def _scan_file(file: IO[bytes], name: str) -> TarScan:
    size = os.fstat(file.fileno()).st_size
    if not size:
        raise FormatError(f"TarShards: {name} is empty. Copy it again, or leave it out")
    try:
        return TarScan(*index_tar(file.fileno(), size, name))
    except FormatError:
        if advice := advice_for_start(os.pread(file.fileno(), SAMPLE_BYTES, 0), TAR):
            raise FormatError(f"TarShards: {name} is not a tar file: {advice}") from None
        raise


def _cached(
    cache: Cache, source: object, version: object, scan: Callable[[], TarScan], nbytes: int
) -> TarScan:
    def read(path: str) -> TarScan | None:
        with open(path, "rb") as file:
            return None if (found := _decode(file.read())) is None else found[0][1]

    return cache.entry(
        ("tar", source), (_FORMAT, version), read, lambda file: file.write(_encode([({}, scan())])), nbytes
    )


def scan_shards(shards: Sequence[TarShard], cache: Cache) -> list[TarScan]:
    import tempfile

    def local(shard: TarShard) -> TarScan:
        with open_regular("TarShards", shard.name) as file:
            progress.advance(shard.size)
            if (status := os.fstat(file.fileno())).st_size >= _LEAST_CACHED_BYTES:
                version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                with suppress(OSError):  # as with a home that is read-only
                    return _cached(cache, shard.name, version, lambda: _scan_file(file, shard.name), 0)
            return _scan_file(file, shard.name)

    def remote(shard: TarShard) -> TarScan:
        url, version, left = shard.url, shard.version, shard.size
        assert url is not None and version is not None

        def download_and_scan() -> TarScan:
            nonlocal left
            with tempfile.TemporaryFile(dir=cache.folder("temporary")) as file:
                url.copy_to(file, version, progress.advance)
                left = 0
                return _scan_file(file, shard.name)

        scan = _cached(cache, url.identity, version, download_and_scan, shard.size)
        progress.advance(left)
        return scan

    with ProgressLine("TarShards: indexing", sum(shard.size for shard in shards)) as progress:
        if shards[0].url is None:
            return map_on_threads(local, shards, DISK_THREADS)
        return map_on_threads(remote, shards, _DOWNLOADS)


# A saved index is an .npz archive. "shards" is JSON, and "members" and "keys" have each shard's in turn.


def _encode(scans: Sequence[tuple[dict[str, Any], TarScan]]) -> bytes:
    table = [
        facts | {"members": len(scan.members), "keys": len(scan.keys), "endings": scan.endings}
        for facts, scan in scans
    ]
    np.savez(
        file := io.BytesIO(),
        shards=np.frombuffer(json.dumps({_FORMAT: table}).encode(), np.uint8),
        members=np.concatenate([scan.members for _, scan in scans]),
        keys=np.frombuffer(b"".join(scan.keys for _, scan in scans), np.uint8),
    )
    return file.getvalue()


def _decode(data: bytes) -> list[tuple[dict[str, Any], TarScan]] | None:
    """None if it is damaged, or is no index of this format."""
    import zipfile

    with suppress(ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile):
        with np.lib.npyio.NpzFile(io.BytesIO(data)) as archive:
            table = json.loads(archive["shards"].tobytes())[_FORMAT]
            members, keys = archive["members"].view(FOUND), archive["keys"]
        scans = []
        for facts in table:
            own, members = np.split(members, [facts["members"]])
            own_keys, keys = np.split(keys, [facts["keys"]])
            scans.append((facts, TarScan(own, own_keys.tobytes(), facts["endings"])))
        return scans
    return None


def encode_index(shards: Sequence[TarShard], scans: Sequence[TarScan], is_exact: bool) -> bytes:
    """A shard is known by its path from the folder that all are in, so the set may be moved or uploaded."""
    paths = [shard.name.split("/") for shard in shards]
    depth = min(map(len, paths)) - 1
    start = next((at for at in range(depth) if len({path[at] for path in paths}) > 1), depth)
    facts = [
        {"name": "/".join(path[start:]), "size": shard.size, "origin": shard.origin if is_exact else None}
        for shard, path in zip(shards, paths, strict=True)
    ]
    return _encode(list(zip(facts, scans, strict=True)))


def read_index(index: Location, shards: Sequence[TarShard]) -> tuple[list[TarScan], bool]:
    """The scans of `shards`, and whether all were made from those very versions, rather than from copies."""
    with closing(index.open()) as source:
        saved = _decode(source.read(0, source.size))
    if saved is None:
        raise FormatError(
            f"TarShards: {index.name} is damaged, or is not what save_index writes. {INDEX_AGAIN}"
        )
    by_name: dict[str, list[tuple[dict[str, Any], TarScan]]] = {}
    for facts, scan in saved:
        by_name.setdefault(facts["name"], []).append((facts, scan))
    scans, are_originals = [], True
    for shard in shards:
        parts = shard.name.split("/")
        found = next(filter(None, (by_name.get("/".join(parts[at:])) for at in range(len(parts)))), [])
        if len(found) > 1:  # URLs that differ only in their queries
            found = [(facts, scan) for facts, scan in found if facts["origin"] == shard.origin]
        if not found:
            raise FormatError(f"TarShards: the index {index.name} does not have {shard.name}. {INDEX_AGAIN}")
        (facts, scan), origin = found[0], shard.origin
        is_replaced = (
            origin and facts["origin"] and facts["origin"][0] == origin[0] and facts["origin"] != origin
        )
        if facts["size"] != shard.size or is_replaced:
            raise FormatError(
                f"TarShards: {shard.name} has changed since {index.name} was saved. {INDEX_AGAIN}"
            )
        scans.append(scan)
        are_originals &= origin is not None and facts["origin"] == origin
    return scans, are_originals
