"""A tree as the bytes of one shared block.

8 bytes      the length of the description
description  JSON: [the tree's structure, an entry for each of its arrays]. An entry is [dtype, shape],
             or the position of an earlier entry for the same array
arrays       in the order of their entries, C-contiguous, each at the next multiple of 64 bytes
"""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aiotensor import trees
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.host_kernels import is_memmap
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View
from aiotensor.arguments import Shape, as_shape
from aiotensor.array_sources import Source, can_change
from aiotensor.dtypes import Array, DType, as_dtype
from aiotensor.errors import FormatError, add_note
from aiotensor.events import WaitEvent
from aiotensor.interop import imports
from aiotensor.ipc.shared_memory import aligned

MOST_DESCRIPTION = 16 << 20  # it is parsed on the loop, into objects many times its size
_MOST_CACHED = 1024
_MOST_ON_LOOP = 128 << 10  # bytes that take less time to copy than to hand to a worker
_LENGTH = 8
_DTYPE_NAME = re.compile(r"bool|(u?int|b?float|complex)\d\w*")  # np.dtype() would parse much more
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


@functools.cache
def _name_of(dtype: DType) -> str:
    return dtype.name  # which NumPy takes microseconds to spell


class Outgoing:
    """A tree that has been checked and measured. It refers to the arrays, and has not copied them."""

    def __init__(self, engine: Engine, tree: Any) -> None:
        self._engine = engine
        self._sources: list[tuple[Source, DType, bool]] = []  # and whether its owner can change it
        structure, leaves = trees.flatten("send", tree)
        self.nbytes = 0
        entries: list[object] = []
        positions: dict[int, int] = {}
        for position, leaf in enumerate(leaves):
            first = positions.setdefault(id(leaf.array), position)
            entries.append(self._add(leaf) if first == position else first)
        description = _to_json([structure, entries]).encode("utf-8", "surrogatepass")
        if len(description) > MOST_DESCRIPTION:
            raise ValueError(
                f"send: apart from its arrays the message takes {len(description)} bytes, and the most is "
                f"{MOST_DESCRIPTION}; send long lists and texts as arrays"
            )
        self._head = len(description).to_bytes(_LENGTH, "little") + description
        self.nbytes += aligned(len(self._head))

    def _add(self, leaf: trees.Leaf) -> tuple[str, Shape]:
        try:
            source = imports.as_source("send", self._engine, leaf.array)
            if isinstance(source, View):
                source.check_usable(b"send")
        except Exception as error:
            add_note(error, f"while sending {trees.spell_path(leaf.path)}")
            raise
        dtype = as_dtype("send", source.dtype)
        self._sources.append((source, dtype, can_change(leaf.array, source)))
        self.nbytes += aligned(source.nbytes)
        return _name_of(dtype), source.shape

    def write(self, block: Array, copies: list[WaitEvent[None]]) -> None:
        """Queue the copies into `block`, and wait for those from arrays that their owners can change.

        Each is added to `copies`, even if a later one is refused.
        """
        block.data[: len(self._head)] = self._head
        offset = aligned(len(self._head))
        ops: dict[tuple[Engine, bool], OpBuilder] = {}
        for source, dtype, may_change in self._sources:
            target = np.ndarray(source.shape, dtype, block, offset)
            offset += aligned(source.nbytes)
            if self.nbytes <= _MOST_ON_LOOP and type(source) is np.ndarray and not is_memmap(source):
                target[...] = source
                continue
            engine = source.engine if isinstance(source, View) else self._engine
            if (engine, may_change) not in ops:
                ops[engine, may_change] = OpBuilder(engine, b"send")
            ops[engine, may_change].copy(target, source)
        for (_, may_change), op in ops.items():
            copies.append(op.submit(None))
            if may_change:
                copies[-1].wait()


def read(block: Array, convert: Callable[[Array], Any]) -> Any:
    """The tree in `block`, with `convert(array)` for each array on it.

    Raises:
        FormatError: The block holds no message. The sender may have written anything, and may still be.
    """
    try:
        data = block.data
        stop = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
        if stop > min(len(block), _LENGTH + MOST_DESCRIPTION):
            raise ValueError(f"its description of {stop - _LENGTH} bytes is too long, in {len(block)} in all")
        parse = _parse_cached if stop <= _MOST_CACHED else _parse
        structure, placements, end = parse(bytes(data[_LENGTH:stop]))
        if end > len(block):
            raise ValueError(f"its arrays end at byte {end}, past its {len(block)} bytes")
    except (TypeError, ValueError, RecursionError) as error:
        raise _damaged(error) from None
    arrays: list[Any] = []
    for place in placements:
        if isinstance(place, int):
            arrays.append(arrays[place])
        else:
            arrays.append(convert(np.ndarray(place.shape, place.dtype, block, place.offset)))
    try:
        return trees.unflatten(structure, arrays)
    except ValueError as error:
        raise _damaged(error) from None


def _damaged(cause: Exception) -> FormatError:
    return FormatError(f"receive: the peer sent a damaged message, which was dropped: {cause!s:.300}")


class _Placement(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int


def _parse(description: bytes) -> tuple[Any, list[_Placement | int], int]:
    """The structure, where each array lies or which earlier one it is, and where the last one ends."""
    match json.loads(description.decode("utf-8", "surrogatepass")):
        case [structure, list(entries)]:
            pass
        case _:
            raise ValueError("its description is not a structure and a list of arrays")
    placements: list[_Placement | int] = []
    end = _LENGTH + len(description)
    for entry in entries:
        match entry:
            case int() if type(entry) is int and 0 <= entry < len(placements):
                placements.append(entry)
            case [str(name), list(sizes)] if _DTYPE_NAME.fullmatch(name) and set(map(type, sizes)) <= {int}:
                dtype = as_dtype("an array", name)
                shape = as_shape("an array", sizes, dtype.itemsize)
                placements.append(_Placement(shape, dtype, aligned(end)))
                end = aligned(end) + math.prod(shape) * dtype.itemsize
            case _:
                raise ValueError("an array is not described by a dtype and a shape")
    return structure, placements, end


_parse_cached = functools.lru_cache(256)(_parse)  # a stream of batches repeats a few descriptions
