"""A tree that is about to be saved: its arrays under their names, and the files that they make."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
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
from aiotensor.interop.torch_distributed import LocalShard, is_dtensor, local_shard
from aiotensor.private_runtimes import engine_that_reaches, private_engine
from aiotensor.runtime import Runtime
from aiotensor.snapshots import Memory, copy_to_host, identity_of, memory_of
from aiotensor.stores.local import LocalPath
from aiotensor.stores.sources import Location, PendingWrite
from aiotensor.tensor import Tensor


class FileLayout(NamedTuple):
    """One file: the bytes that start it, and the names of the arrays that follow."""

    header: bytes
    names: list[str]


class _Stored(NamedTuple):
    memory: Memory
    engine: Engine  # one that can reach it
    is_foreign: bool  # another library's, whose writes the scheduler cannot hold back


class _FileOfCopies:
    """A local file, some of whose arrays are copies in memory until `flush` writes them."""

    def __init__(self, file: TempFile) -> None:
        self.copies: list[tuple[int, object]] = []  # each buffer with its position after the header
        self._file = file
        self.commit = file.commit

    def flush(self) -> None:
        self.copies.reverse()
        while self.copies:
            self._file.write(*self.copies.pop())
        self._file.flush()

    def discard(self) -> None:
        self.copies.clear()
        self._file.discard()


def file_of_copies(
    location: Location, header: bytes, buffers: list[Any], mode_from: str | None
) -> PendingWrite:
    if not isinstance(location, LocalPath):
        return location.pending_write(b"".join([header, *buffers]))
    file = _FileOfCopies(location.pending_write(header, mode_from))
    positions = itertools.accumulate((memoryview(buffer).nbytes for buffer in buffers), initial=0)
    file.copies += zip(positions, buffers, strict=False)
    return file


class SavedTree:
    """Checks a tree. Nothing is copied or queued before `begin_files` or `serialise`.

    Attributes:
        engine: That of the runtime which does the writing.
        metadata: The caller's, with the tree's structure. None if there is neither.
        structure, names, ties: As `stored_tree` takes them.
        shards: For each DTensor, which part of it the array of that name is.
    """

    def __init__(
        self,
        operation: str,
        tree: Any,
        metadata: Mapping[str, str] | None,
        rt: Runtime | None,
        in_folder: bool = False,
    ) -> None:
        self._operation = operation
        _check_metadata(operation, metadata)
        self.structure, leaves = trees.flatten(operation, tree)
        self.engine = _engine_for(operation, leaves, rt)
        self.names = stored_tree.name_leaves(leaves, reserved=safetensors.METADATA)
        self.ties: dict[str, str] = {}
        self.shards: dict[str, LocalShard] = {}
        self._stored: dict[str, _Stored] = {}
        first_names: dict[Hashable, str] = {}
        for name, leaf in zip(self.names, leaves, strict=True):
            shard = None
            if is_dtensor(leaf.array):
                where = f"{operation}: {trees.spell_path(leaf.path)}"
                if not in_folder:
                    raise TypeError(
                        f"{where} is a DTensor. Have every rank call at.save, with one folder's path"
                    )
                shard = self.shards[name] = local_shard(where, leaf.array)
                leaf = leaf._replace(array=shard.array)
            is_foreign = not isinstance(leaf.array, Tensor)
            engine = engine_that_reaches(leaf.array, self.engine) if is_foreign else self.engine
            memory = memory_of(operation, engine, leaf)
            first = first_names.setdefault(shard.identity if shard else identity_of(leaf.array, memory), name)
            if first == name:
                self._stored[name] = _Stored(memory, engine, is_foreign)
            else:
                self.ties[name] = first
        self.given_metadata = metadata and dict(metadata)
        self.metadata = stored_tree.encode(self.structure, self.names, self.ties, metadata)

    def memories(self) -> dict[str, Memory]:
        return {name: stored.memory for name, stored in self._stored.items()}

    def sizes(self) -> dict[str, int]:
        """The bytes of each array that is stored."""
        return {name: stored.memory.nbytes for name, stored in self._stored.items()}

    def as_npy(self) -> FileLayout:
        [(name, (memory, _, _))] = self._stored.items()
        return FileLayout(npy.encode_header(memory.shape, as_dtype(self._operation, memory.dtype)), [name])

    def as_safetensors(self, names: Sequence[str], metadata: Mapping[str, str] | None) -> FileLayout:
        arrays = {name: self._stored[name].memory for name in names}
        return FileLayout(*safetensors.lay_out(self._operation, arrays, metadata))

    def begin_files(
        self,
        layouts: Mapping[Location, FileLayout],
        gates: list[WaitEvent[Any]],
        in_pool: bool,
        mode_from: str | None = None,
    ) -> tuple[list[PendingWrite], list[WaitEvent[None]]]:
        """Copy other libraries' arrays, and queue what reads Tensors. Gives the files, and that work."""
        files: list[PendingWrite] = []
        queued: list[WaitEvent[None]] = []
        if not all(isinstance(location, LocalPath) for location in layouts):
            for location, layout in layouts.items():
                # A Tensor is copied too, or its next write would wait for the network.
                data, copies = self.serialise(layout)
                files.append(location.pending_write(data))
                queued += copies
            return files, queued
        foreign = self.copy_now((name for name in self._stored if self._stored[name].is_foreign), in_pool)
        writes = OpBuilder(self.engine, b"save", gates)
        for location, layout in layouts.items():
            assert isinstance(location, LocalPath)
            temporary = location.pending_write(layout.header, mode_from)
            files.append(file := _FileOfCopies(temporary))
            position = 0
            for name in layout.names:
                memory = self._stored[name].memory
                if name in foreign:
                    file.copies.append((position, foreign[name]))
                else:
                    if not isinstance(memory, View) or not memory.is_contiguous:
                        memory = copy_to_host(self._operation, self.engine, memory)[0]
                    writes.run(temporary, None, memory, position, memory.nbytes)
                position += memory.nbytes
        return files, [writes.submit(None)] if len(foreign) < len(self._stored) else []

    def copy_now(self, names: Iterable[str], in_pool: bool) -> dict[str, Any]:
        """A buffer for each of these arrays, with its present values. It waits for the copies."""
        copies = {
            name: copy_to_host(self._operation, self._stored[name].engine, self._stored[name].memory, in_pool)
            for name in names
        }
        for _, copied in copies.values():
            copied.wait()
        return {name: copy.unfenced_export(b"save", False) for name, (copy, _) in copies.items()}

    def copy_all(self, in_pool: bool) -> tuple[dict[str, Any], list[WaitEvent[None]]]:
        """A buffer for each array. Those of Tensors have their values once the events have ended."""
        copies = self.copy_now((name for name in self._stored if self._stored[name].is_foreign), in_pool)
        op = OpBuilder(self.engine, b"save")
        for name, (memory, _, is_foreign) in self._stored.items():
            if not is_foreign:
                copies[name] = np.empty(memory.nbytes, np.uint8)
                op.copy(np.ndarray(memory.shape, memory.dtype, copies[name]), memory)
        return copies, [op.submit(None)]

    def serialise(self, layout: FileLayout) -> tuple[bytes, list[WaitEvent[None]]]:
        """A whole file in memory, outside the limits. Its Tensors are there once the events have ended."""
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
        for key in [key for key in events if key[1]]:  # their owners may write them as soon as we return
            events.pop(key).wait()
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
