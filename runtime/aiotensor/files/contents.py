"""A tree that is about to be saved: its arrays under their names, and the files that they make."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiotensor import trees
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View
from aiotensor._native.io.atomic_writer import TempFile
from aiotensor._native.io.new_bytes import NewBytes
from aiotensor.dtypes import as_dtype
from aiotensor.events import WaitEvent
from aiotensor.files.formats import npy, safetensors, stored_tree
from aiotensor.private_runtimes import engine_that_reaches, private_engine
from aiotensor.runtime import Runtime
from aiotensor.snapshots import Memory, copy_to_host, identity_of, memory_of
from aiotensor.tensor import Tensor


class Layout(NamedTuple):
    """One file: the bytes that start it, and the names of the arrays that follow."""

    header: bytes
    names: list[str]


class _Stored(NamedTuple):
    memory: Memory
    engine: Engine  # one that can reach it
    is_foreign: bool  # another library's, whose writes the scheduler cannot hold back


class Contents:
    """Checks a tree. Nothing is copied or queued before `add_writes` or `serialise`.

    Attributes:
        engine: That of the runtime which does the writing.
        metadata: The caller's, with the tree's structure. None if there is neither.
        borrowing: The copies, queued so far, that still read other libraries' arrays.
    """

    def __init__(
        self, operation: str, tree: Any, metadata: Mapping[str, str] | None, rt: Runtime | None
    ) -> None:
        self._operation = operation
        _check_metadata(operation, metadata)
        structure, leaves = trees.flatten(operation, tree)
        self.engine = _engine_for(operation, leaves, rt)
        names = stored_tree.name_leaves(leaves, reserved=safetensors.METADATA)
        # A flat dict of Tensors is stored name by name, ties too, so that any reader finds every name.
        is_flat = isinstance(tree, Mapping) and all(
            isinstance(name, str) and isinstance(value, Tensor) for name, value in tree.items()
        )
        if is_flat and safetensors.METADATA in tree:
            raise ValueError(
                f"{operation}: no tensor can be named {safetensors.METADATA!r}; pass metadata= instead"
            )
        self._stored: dict[str, _Stored] = {}
        first_names: dict[Hashable, str] = {}
        ties = {}
        for name, leaf in zip(names, leaves, strict=True):
            is_foreign = not isinstance(leaf.array, Tensor)
            engine = engine_that_reaches(leaf.array, self.engine) if is_foreign else self.engine
            memory = memory_of(operation, engine, leaf)
            first = name if is_flat else first_names.setdefault(identity_of(leaf.array, memory), name)
            if first == name:
                self._stored[name] = _Stored(memory, engine, is_foreign)
            else:
                ties[name] = first
        added = stored_tree.encode(structure, names, ties)
        self.metadata = {**(metadata or {}), **added} if added else metadata
        self.borrowing: list[WaitEvent[None]] = []

    def sizes(self) -> dict[str, int]:
        """The bytes of each array that is stored."""
        return {name: stored.memory.nbytes for name, stored in self._stored.items()}

    def as_npy(self) -> Layout:
        [(name, (memory, _, _))] = self._stored.items()
        return Layout(npy.encode_header(memory.shape, as_dtype(self._operation, memory.dtype)), [name])

    def as_safetensors(self, names: Sequence[str], metadata: Mapping[str, str] | None) -> Layout:
        arrays = {name: self._stored[name].memory for name in names}
        return Layout(*safetensors.lay_out(self._operation, arrays, metadata))

    def add_writes(self, op: OpBuilder, file: TempFile, layout: Layout) -> None:
        """Let `op` write a file's arrays: contiguous Tensors themselves, others from copies queued now."""
        position = 0
        for name in layout.names:
            memory, engine, is_foreign = self._stored[name]
            if is_foreign or not isinstance(memory, View) or not memory.is_contiguous:
                memory, copied = copy_to_host(self._operation, engine, memory)
                if is_foreign:
                    self.borrowing.append(copied)
            op.run(file, None, memory, position, memory.nbytes)
            position += memory.nbytes

    def serialise(self, layout: Layout) -> tuple[bytes, list[WaitEvent[None]]]:
        """A whole file in memory, outside the limits. Its bytes are arbitrary until the events have ended."""
        position = len(layout.header)
        buffer: Any = NewBytes(position + sum(self._stored[name].memory.nbytes for name in layout.names))
        memoryview(buffer)[:position] = layout.header
        # A Tensor may have to wait for earlier work, which must not hold up the other arrays.
        ops: dict[tuple[Engine, bool], OpBuilder] = {}
        for name in layout.names:
            memory, engine, is_foreign = self._stored[name]
            if (engine, is_foreign) not in ops:
                ops[engine, is_foreign] = OpBuilder(engine, self._operation.encode())
            target = np.ndarray(memory.shape, as_dtype(self._operation, memory.dtype), buffer, position)
            ops[engine, is_foreign].copy(target, memory)
            position += memory.nbytes
        events = {key: op.submit(None) for key, op in ops.items()}
        self.borrowing += [event for (_, is_foreign), event in events.items() if is_foreign]
        return buffer.value, list(events.values())


def _check_metadata(operation: str, metadata: Mapping[str, str] | None) -> None:
    if metadata is not None and not safetensors.is_text_table(metadata):
        raise TypeError(f"{operation}: metadata must map strings to strings, got {metadata!r:.200}")
    if stored_tree.METADATA_KEY in (metadata or ()):
        raise ValueError(
            f"{operation}: the metadata key {stored_tree.METADATA_KEY!r} is reserved for the tree"
        )


def _engine_for(operation: str, leaves: list[trees.Leaf], rt: Runtime | None) -> Engine:
    if rt is not None and not isinstance(rt, Runtime):
        raise TypeError(f"{operation}: rt must be a Runtime, got {type(rt).__name__}")
    engines = {leaf.array._view.engine for leaf in leaves if isinstance(leaf.array, Tensor)}
    if rt is not None:
        engines.add(rt._engine)
    if len(engines) > 1:
        raise ValueError(
            f"{operation}: the tensors belong to several runtimes, or not to rt; "
            "copy them to one with `await rt.snapshot(tree)`"
        )
    engine = engines.pop() if engines else private_engine("cpu")
    engine.check_open(operation.encode())
    return engine
