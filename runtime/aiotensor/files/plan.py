"""Decides where each stored tensor goes: into an array of the caller's, or a new tensor. It may block."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aiotensor import trees
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.view import View, allocate, wrap_array
from aiotensor.arguments import Shape
from aiotensor.dtypes import Array, DType, as_dtype
from aiotensor.files import live
from aiotensor.files.entries import Entry, Mismatches
from aiotensor.files.holds import HeldTensor
from aiotensor.files.manifest import Manifest
from aiotensor.files.matching import Matching, Node
from aiotensor.files.reads import Read, is_floating, reads_for, region_of
from aiotensor.interop import imports
from aiotensor.interop.frameworks import Framework, as_framework
from aiotensor.interop.torch_distributed import is_dtensor, local_shard
from aiotensor.snapshots import Memory, identity_of, memory_of
from aiotensor.stores.local import FileSource
from aiotensor.stores.regions import Region
from aiotensor.stores.sources import ByteSource
from aiotensor.tensor import Tensor


@dataclass(frozen=True, slots=True)
class LoadRequest:
    """The arguments of a load, checked as far as they can be without the file."""

    operation: str
    engine: Engine
    names: list[str] | None
    on_device: bool
    into: list[Node]
    strict: bool
    like: list[Node]
    slices: Mapping[str, Any]
    dtype: DType | None
    framework: Framework | str | None
    mapped: bool
    rank_and_world_size: tuple[int, int]


class _Target(NamedTuple):
    """An array to fill in place."""

    array: Any
    where: str
    shape: Shape  # that of the whole, for a DTensor
    key: Any  # the part of the whole that `memory` holds
    memory: Memory
    identity: Hashable  # equal for tied arrays


class TieCheck(NamedTuple):
    """Two stored tensors that go to one array. After `reads`, `problem` is one unless `values` are equal."""

    reads: list[Read]
    values: list[Array]
    problem: str


class LoadPlan:
    """Raises, and has touched nothing, unless every name and shape is right.

    Attributes:
        reads: What to read.
        new_views: The tensors that it made, which have no memory yet.
        fills: Whether it writes to arrays of the caller's, or restores objects.
    """

    def __init__(
        self, source: ByteSource, request: LoadRequest, held: dict[trees.TreePath, HeldTensor]
    ) -> None:
        self._request, self._held = request, held
        self._framework = request.framework and as_framework(request.operation, request.framework)
        given = {node.path: self._as_target(node.value, node.path) for node in request.into if node.is_array}
        self._manifest = manifest = Manifest(source, request.names is None, request.rank_and_world_size)
        if request.names is not None and manifest.is_one_array:
            raise ValueError(
                f"{request.operation}: names= picks among named tensors, but {manifest.path} holds just one"
            )
        self._mismatches = Mismatches(request.operation, manifest.path, manifest.stored_as)
        self._matching = matching = Matching(manifest, request.names, request.strict, self._mismatches)
        self._entries = manifest.entries(matching.wanted)
        if request.into:
            matching.match_into(request.into, lambda node: given[node.path].identity)
        matching.match_like(request.like)
        self._targets = {name: given[node.path] for name, node in matching.filled.items()}
        self._check_shapes()
        self._mismatches.raise_any()

        self.reads: list[Read] = []
        self.new_views: list[View] = []
        self.fills = bool(self._targets or matching.restored)
        self._ties: list[tuple[str, str]] = []
        self._mappings: dict[ByteSource, Any] = {}
        self._makers: dict[str, Callable[[], Any]] = {}  # each gives an array, once the reads have ended
        self._assign(self._libraries_of_live_objects())

    def _as_target(self, array: Any, path: trees.TreePath) -> _Target:
        operation, engine = self._request.operation, self._request.engine
        where = trees.spell_path(path, "into")
        shard = local_shard(f"{operation}: {where}", array) if is_dtensor(array) else None
        local = array if shard is None else shard.array
        if getattr(local, "is_meta", False):
            raise TypeError(f"{operation}: {where} is on the meta device; call the model's to_empty() first")
        held = self._held.get(path)
        memory = held.view if held else memory_of(operation, engine, trees.Leaf(path, local), "into")
        identity = identity_of(local, memory)
        if problem := _why_not_writable(local, memory):
            raise TypeError(
                f"{operation}: {where} {problem}, so it cannot be filled in place; leave it out and take the "
                "new array from the result, or pass it in like="
            )
        if held:
            memory = held.alias
        elif not isinstance(memory, View):
            with contextlib.suppress(ValueError):  # negative strides, the other byte order
                memory = imports.wrap(engine, memory)
        if shard is None:
            return _Target(array, where, memory.shape, None, memory, identity)
        key = tuple(slice(start, start + n) for start, n in zip(shard.offsets, memory.shape, strict=False))
        return _Target(array, where, shard.shape, key, memory, shard.identity)

    def _key_for(self, name: str) -> Any:
        target = self._targets.get(name)
        return self._request.slices.get(name, ...) if target is None or target.key is None else target.key

    def _check_shapes(self) -> None:
        slices, mismatches = self._request.slices, self._mismatches
        for name in slices:
            if name not in self._manifest.stored_as:
                mismatches.add_missing("slices", name)
        for name, entry in self._entries.items():
            try:
                shape = entry.region.sliced(slices[name]).shape if name in slices else entry.shape
            except IndexError as error:
                mismatches.add(f"slices[{name!r}] is no index into shape {entry.shape}: {error}")
                continue
            target, model = self._targets.get(name), self._matching.models.get(name)
            if target is not None:
                where, wanted = target.where, target.shape
                if target.key is not None and name in slices:
                    mismatches.add(f"{where} is a DTensor, which picks its own part; take it out of slices")
            elif model is not None:
                where, wanted = (
                    trees.spell_path(model.path, "like"),
                    tuple(getattr(model.value, "shape", shape)),
                )
                if is_dtensor(model.value):
                    mismatches.add(f"{where} is a DTensor, which is filled in place; pass it in into=")
            else:
                continue
            if wanted != shape:
                stored = f"the slice of {name!r}" if name in slices else f"the stored {name!r}"
                mismatches.add(f"{where} has shape {wanted}, but {stored} has {shape}")

    def _libraries_of_live_objects(self) -> dict[str, Framework | None]:
        """For each stored array that a live object lacks, whose array it gets. An optimizer's is made now."""
        libraries: dict[str, Framework | None] = {}
        for owner, state in self._matching.restored:
            lacking = [
                name for name in live.names_in(state) if name in self._entries and name not in self._targets
            ]
            if owner.is_optimizer:
                parameters = dict(owner.parameters_in(state))
                for name in lacking:
                    entry = self._entries[name]
                    made = live.new_optimizer_state(parameters.get(name), entry.shape, entry.dtype)
                    self._targets[name] = self._as_target(made, owner.path)
            elif lacking:
                arrays = (node.value for node in self._request.into if node.owner is owner and node.is_array)
                example = next(arrays, owner.value)
                library = live.library_of(example) or self._framework
                if library is None and not isinstance(example, Tensor):
                    raise ValueError(
                        f"{self._request.operation}: {trees.spell_path(owner.path, 'into')} has no array "
                        f"to show what kind {lacking[0]!r} should be; say it with framework="
                    )
                framework = None if isinstance(example, Tensor) else as_framework("load", library)
                libraries |= dict.fromkeys(lacking, framework)
        return libraries

    def _assign(self, of_live_objects: dict[str, Framework | None]) -> None:
        first_names: dict[Hashable, str] = {}  # by target
        shared: dict[Hashable, Callable[[], Any]] = {}  # by what is read, so that tied names get one array
        for name, target in self._targets.items():
            entry, key = self._entries[name], self._key_for(name)
            self._makers[name] = functools.partial(getattr, target, "array")
            shared.setdefault((entry.name, repr(self._request.slices.get(name))), self._makers[name])
            first = first_names.setdefault(target.identity, name)
            if first == name:
                self.reads += reads_for(entry, key, target.memory)
            elif (self._entries[first].name, self._key_for(first)) != (entry.name, key):
                self._ties.append((first, name))
        for name, entry in self._entries.items():
            if name in self._targets:
                continue
            part, model = (entry.name, repr(self._request.slices.get(name))), self._matching.models.get(name)
            dtype = self._request.dtype if self._request.dtype and is_floating(entry.dtype) else entry.dtype
            if name in of_live_objects:
                self._makers[name] = self._new_array(name, entry.dtype, of_live_objects[name])
            elif model is not None and hasattr(model.value, "sharding"):
                on_host = self._new_array(
                    name, as_dtype("load", model.value.dtype), as_framework("load", "numpy"), False
                )
                self._makers[name] = functools.partial(_to_jax, on_host, model.value.sharding)
            else:
                if part not in shared:
                    library = self._framework or (model and live.library_of(model.value))
                    shared[part] = self._new_array(
                        name, dtype, as_framework("load", library) if library else None
                    )
                self._makers[name] = shared[part]

    def _new_array(
        self, name: str, dtype: DType, framework: Framework | None, may_use_device: bool = True
    ) -> Callable[[], Any]:
        engine, entry, key = self._request.engine, self._entries[name], self._key_for(name)
        region = region_of(entry, key)
        if self._request.mapped:
            view = self._map(entry, region, dtype, framework)
        else:
            on_device = self._request.on_device and may_use_device
            view = allocate(
                engine, region.shape, dtype, on_device and (not framework or framework.reaches_device(engine))
            )
            self.new_views.append(view)
            self.reads += reads_for(entry, key, view)
        return _Once(Tensor if framework is None else framework.adopt, view)

    def _map(self, entry: Entry, region: Region, dtype: DType, framework: Framework | None) -> View:
        source = entry.source
        causes = {
            "is not in a local file": not isinstance(source, FileSource),
            "is in pieces, which several ranks saved": entry.pieces,
            "is compressed": entry.compressed,
            f"would have to be converted from {region.dtype} to {dtype}": region.dtype != dtype,
        }
        for cause in (cause for cause, holds in causes.items() if holds):
            raise ValueError(
                f"load: {entry.name!r} of {self._manifest.path} {cause}; load it without mapped=True"
            )
        if not region.size:
            array = np.empty(region.shape, dtype)
        else:
            assert isinstance(source, FileSource)
            if source not in self._mappings:
                self._mappings[source] = source.map()
            array = np.ndarray(region.shape, dtype, self._mappings[source], region.offset, region.strides)
        # PyTorch has no read-only tensors. A write to one copies the page, and never reaches the file.
        array.flags.writeable = framework is not None and framework._library is sys.modules.get("torch")
        return wrap_array(self._request.engine, array)

    def tie_checks(self) -> Iterator[TieCheck]:
        """One at a time, since each takes memory outside the limits."""
        for names in self._ties:
            targets = [self._targets[name] for name in names]
            values = [
                np.empty(target.memory.shape, as_dtype("load", target.memory.dtype)) for target in targets
            ]
            reads = [
                read
                for name, array in zip(names, values, strict=True)
                for read in reads_for(
                    self._entries[name], self._key_for(name), wrap_array(self._request.engine, array)
                )
            ]
            problem = (
                f"{self._request.operation}: {targets[0].where} and {targets[1].where} are one array, but "
                f"{self._manifest.path} has different values for {names[0]!r} and {names[1]!r}. Untie "
                "them, or leave one out with names="
            )
            yield TieCheck(reads, values, problem)

    def build(self) -> None:
        """Make what the load returns, once the reads have ended."""
        arrays = {name: make() for name, make in self._makers.items()}
        parts, like = self._matching.parts, self._request.like
        self._result = self._manifest.build(self._manifest.outline if parts is None else parts, arrays)
        if like and parts is None:
            self._result = live.in_likeness(like[0].value, self._result)
        elif like:
            own = {node.name: node.value for node in like}
            self._result = {
                name: live.in_likeness(own.get(name), part) for name, part in self._result.items()
            }
        self._states = [
            (owner, self._manifest.build(state, arrays)) for owner, state in self._matching.restored
        ]

    def hand_over(self) -> Any:
        """On the caller's thread: restore the live objects, and give the result."""
        result, states = self._result, self._states
        vars(self).clear()  # another thread may hold the plan for a moment longer
        for owner, state in states:
            try:
                owner.restore(state)
            except Exception as error:
                where = trees.spell_path(owner.path, "into")
                error.add_note(
                    f"load: {where} refused its state. The arrays, and the objects before it, have theirs"
                )
                raise
        return result


class _Once:
    """Makes a view's array when it is first called."""

    def __init__(self, make: Callable[[View], Any], view: View) -> None:
        self._make, self._view, self._array = make, view, None

    def __call__(self) -> Any:
        if self._array is None:
            self._array = self._make(self._view)
        return self._array


def _to_jax(on_host: Callable[[], Array], sharding: Any) -> Any:
    return sys.modules["jax"].device_put(on_host(), sharding)


def _why_not_writable(array: Any, memory: Memory) -> str | None:
    if live.library_of(array) == "jax" or (
        memory.read_only if isinstance(memory, View) else not memory.flags.writeable
    ):
        return "is read-only"
    if hasattr(array, "resolve_neg") and (array.is_conj() or array.is_neg()):
        return "is a conjugated or negated view"  # `memory` is a copy
    if memory.size and any(n > 1 and not step for n, step in zip(memory.shape, memory.strides, strict=True)):
        return "is broadcast, and its elements share memory"
    return None
