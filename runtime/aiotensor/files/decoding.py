"""Tensors that cannot be read in place, because they are deflated or in Fortran order.

They pass through a buffer of one block, so neither side ever holds a second copy of the whole.
The generators block, and yield the bytes that they have delivered since the last time.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, wrap_array
from aiotensor.arguments import Shape
from aiotensor.dtypes import Array
from aiotensor.files.entries import Entry
from aiotensor.files.reads import Read, is_dense, part_of
from aiotensor.stores.local import FileSource
from aiotensor.stores.sources import ByteSource

_BLOCK_BYTES = 1 << 20  # zipfile joins and slices them with the GIL held
_REMOTE_BLOCK_BYTES = 8 << 20  # each is a request
_TILE_BYTES = 8 << 20
_LEAST_READ = 4096


def needs_decoding(read: Read) -> bool:
    return _comes_in_blocks(read.entry) or (read.entry.fortran_order and not read.region.is_in_c_order)


def _comes_in_blocks(entry: Entry) -> bool:
    # Checking a remote member's checksum apart from reading it would download it twice.
    return entry.compressed or (entry.blocks is not None and entry.source.is_remote)


def verify(reads: Iterable[Read]) -> Iterator[int]:
    """Check the checksums of the archive members that are about to be read in place."""
    unreported = 0
    for entry in (read.entry for read in reads):
        if entry.blocks is not None and not _comes_in_blocks(entry):
            for block in entry.blocks(_BLOCK_BYTES):
                if (unreported := unreported + len(block)) >= _TILE_BYTES:
                    unreported = 0
                    yield 0


def decode(engine: Engine, read: Read) -> Iterator[int]:
    entry, region, target = read[:3]
    source = entry.source
    if not (_comes_in_blocks(entry) or source.is_remote):
        return _read_tiles(engine, source, read)
    block_bytes = _REMOTE_BLOCK_BYTES if source.is_remote else _BLOCK_BYTES
    if entry.blocks is not None:
        blocks = entry.blocks(block_bytes)
    else:
        end = entry.region.end
        blocks = (source.read(at, min(block_bytes, end - at)) for at in range(entry.offset, end, block_bytes))
    if is_dense(target) and region == entry.region and region.is_in_c_order:
        return _deliver(blocks, read, target)
    return _spool_and_read_tiles(engine, blocks, read)


def _deliver(blocks: Iterable[bytes], read: Read, view: View) -> Iterator[int]:
    start = 0
    for block in blocks:
        values = np.frombuffer(block, read.region.dtype)
        read.check(values)
        op = OpBuilder(view.engine, b"load")
        if read.writes:
            op.copy(view, values, start)
        op.submit(None).wait()
        start += values.size
        yield len(block)


def _spool_and_read_tiles(engine: Engine, blocks: Iterable[bytes], read: Read) -> Iterator[int]:
    # Tiles need reads in any order, which a stream cannot give.
    import tempfile

    entry, region = read.entry, read.region
    assert entry.source.location is not None
    with tempfile.NamedTemporaryFile(prefix="aiotensor-") as spool:
        for block in blocks:
            spool.write(block)
            yield 0
        spool.flush()
        source = FileSource(spool.name, entry.source.location)
    yield from _read_tiles(
        engine, source, read._replace(region=region._replace(offset=region.offset - entry.offset))
    )


def _read_tiles(engine: Engine, source: ByteSource, read: Read) -> Iterator[int]:
    region, shape, dtype = read.region, read.region.shape, read.buffer_dtype
    steps = _tile_shape(shape, max(dtype.itemsize, region.dtype.itemsize))
    for corner in itertools.product(*map(range, itertools.repeat(0), shape, steps)):
        box = tuple(slice(at, min(at + step, n)) for at, step, n in zip(corner, steps, shape, strict=True))
        part = region.part(box)
        in_file_order = part if region.is_in_c_order else part.transposed()
        tile = np.empty(in_file_order.shape, dtype)
        op = OpBuilder(engine, b"load")
        source.add_read(op, wrap_array(engine, tile), in_file_order)
        op.submit(None).wait()
        store(
            engine,
            [(read._replace(target=part_of(read.target, box)), tile if region.is_in_c_order else tile.T)],
        )
        yield part.nbytes


def store(engine: Engine, pairs: Iterable[tuple[Read, Array]]) -> None:
    """Check buffered values, and copy them to targets of any layout. It blocks."""
    op = OpBuilder(engine, b"load")
    for read, values in pairs:
        read.check(values)
        if not read.writes:
            continue
        if isinstance(read.target, View):
            op.copy(read.target, values)
        else:
            np.copyto(read.target, values, "unsafe")
    op.submit(None).wait()


def _tile_shape(shape: Shape, itemsize: int) -> list[int]:
    """A box that is long in the first axes, which the file keeps together, and in the last, as tensors do."""
    tile = [1] * len(shape)
    forwards = range(len(shape))
    for nbytes, axes in ((_LEAST_READ, forwards), (_TILE_BYTES, forwards[::-1]), (_TILE_BYTES, forwards)):
        for axis in axes:
            others = math.prod(tile) // tile[axis] * itemsize
            tile[axis] = min(shape[axis], max(tile[axis], nbytes // others))
    return tile
