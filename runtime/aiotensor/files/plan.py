"""Decides where each stored tensor goes: into an array of the caller's, or a new tensor. It may block."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from aiotensor import trees
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.view import View, allocate
from aiotensor.dtypes import DType
from aiotensor.files.entries import Entry, Mismatches
from aiotensor.files.formats.stored_tree import dotted
from aiotensor.files.manifest import Manifest
from aiotensor.interop import imports
from aiotensor.interop.frameworks import Framework, as_framework
from aiotensor.snapshots import Memory, identity_of, memory_of
from aiotensor.stores.regions import Box, Region
from aiotensor.stores.sources import ByteSource
from aiotensor.tensor import Tensor


@dataclass(frozen=True, slots=True)
class LoadRequest:
    """The arguments of a load, checked as far as they can be without the file."""

    operation: str
    engine: Engine
    names: list[str] | None
    on_device: bool
    into: list[trees.Leaf]
    slices: Mapping[str, Any]
    dtype: DType | None
    framework: Framework | str | None


class Read(NamedTuple):
    """A target is a NumPy array only if no tensor can stand on its memory."""

    entry: Entry
    region: Region
    target: Memory


class _Given(NamedTuple):
    """An array of `into`."""

    leaf: trees.Leaf
    target: Memory
    identity: Hashable


def part_of(target: Memory, box: Box) -> Memory:
    if not box:
        return target
    if not isinstance(target, View):
        return target[box]
    part = Region(0, target.shape, target.strides, target.dtype).part(box)
    return target.strided(part.shape, part.strides, part.offset)


def is_dense(target: Memory) -> TypeGuard[View]:
    """Whether a read can write to it directly. Other targets are filled from a buffer."""
    return isinstance(target, View) and target.is_contiguous


def is_floating(dtype: DType) -> bool:
    return "float" in dtype.type.__name__


class LoadPlan:
    """Raises, and has touched nothing, unless every name and shape is right.

    Attributes:
        reads: What to read. Empty tensors need no reading and are left out.
        new_views: The tensors that it made, which have no memory yet.
    """

    def __init__(self, source: ByteSource, request: LoadRequest, held: dict[int, View]) -> None:
        self._held = held
        self._engine = engine = request.engine
        self._request = request
        self._framework = None
        self._on_device = request.on_device
        if request.framework is not None:
            self._framework = as_framework(request.operation, request.framework)
            self._on_device &= self._framework.reaches_device(engine)
        given = [self._as_given(leaf) for leaf in request.into]

        self._manifest = manifest = Manifest(source, needs_tree=request.names is None)
        mismatches = Mismatches(request.operation, manifest.path, manifest.stored_as)
        entries = manifest.entries(self._pick_names(mismatches))
        regions = self._slice(entries, mismatches)
        matched = self._match(given, regions, mismatches)
        mismatches.raise_any()

        self.new_views: list[View] = []
        self.reads: list[Read] = []
        self._results: dict[str, Any] = {}
        self._assign(entries, regions, matched)

    def _as_given(self, leaf: trees.Leaf) -> _Given:
        operation, engine = self._request.operation, self._engine
        view = getattr(leaf.array, "_view", None)  # a held one may have been freed since the call
        target = (
            view
            if view is not None and id(view) in self._held
            else memory_of(operation, engine, leaf, "into")
        )
        identity = identity_of(leaf.array, target)
        if problem := _why_not_writable(leaf.array, target):
            raise TypeError(
                f"{operation}: {trees.spell_path(leaf.path, 'into')} {problem}, so it cannot be filled in "
                "place; leave it out, and take the new array from the result"
            )
        if isinstance(target, View):
            target = self._held.get(id(target), target)
        else:
            with contextlib.suppress(ValueError):  # negative strides, the other byte order
                target = imports.wrap(engine, target)
        return _Given(leaf, target, identity)

    def _pick_names(self, mismatches: Mismatches) -> list[str]:
        names, manifest = self._request.names, self._manifest
        if names is None:
            return list(manifest.stored_as)
        if manifest.is_one_array:
            raise ValueError(
                f"{self._request.operation}: names= picks among named tensors, "
                f"but {manifest.path} holds just one"
            )
        for name in names:
            if name not in manifest.stored_as:
                mismatches.add_missing("names", name)
        return [name for name in names if name in manifest.stored_as]

    def _slice(self, entries: dict[str, Entry], mismatches: Mismatches) -> dict[str, Region]:
        regions = {name: entry.region for name, entry in entries.items()}
        for name, key in self._request.slices.items():
            if name not in self._manifest.stored_as:
                mismatches.add_missing("slices", name)
            elif name in regions:
                try:
                    regions[name] = regions.pop(name).sliced(key)
                except IndexError as error:
                    mismatches.add(f"slices[{name!r}] is no index into shape {entries[name].shape}: {error}")
        return regions

    def _match(
        self, given: list[_Given], regions: dict[str, Region], mismatches: Mismatches
    ) -> dict[str, _Given]:
        """The stored name of each array of `into`: that at the same place, or else its dotted path."""
        manifest = self._manifest
        at_places = [manifest.name_at(item.leaf.path) for item in given]
        matched = {name: item for name, item in zip(at_places, given, strict=True) if name is not None}
        strays = []
        for item in (item for name, item in zip(at_places, given, strict=True) if name is None):
            name = dotted(item.leaf.path)
            if name not in manifest.stored_as or matched.setdefault(name, item) is not item:
                strays.append(item)
        filled = {item.identity for item in matched.values()}
        for item in strays:
            if item.identity not in filled:  # one name of a tie is enough
                where, name = trees.spell_path(item.leaf.path, "into"), dotted(item.leaf.path)
                if name in matched:
                    mismatches.add(f"{where}: another of into's arrays is also named {name!r}")
                else:
                    mismatches.add_missing(where, name)
        for name, item in matched.items():
            if name in regions and regions[name].shape != item.target.shape:
                stored = f"the slice of {name!r}" if name in self._request.slices else f"the stored {name!r}"
                mismatches.add(
                    f"{trees.spell_path(item.leaf.path, 'into')} has shape {item.target.shape}, "
                    f"but {stored} has {regions[name].shape}"
                )
        return matched

    def _assign(
        self, entries: dict[str, Entry], regions: dict[str, Region], matched: dict[str, _Given]
    ) -> None:
        reads: dict[Hashable, Read] = {}  # by target: of two stored tensors for one array, the later counts
        shared: dict[Hashable, Any] = {}  # by what is read, so that tied names get one array
        for name, entry in entries.items():
            if item := matched.get(name):
                reads[item.identity] = Read(entry, regions[name], item.target)
                shared.setdefault((entry.name, regions[name]), item.leaf.array)
        for name, entry in entries.items():
            region, dtype = regions[name], self._request.dtype
            if (entry.name, region) not in shared:
                if dtype is None or not is_floating(entry.dtype):
                    dtype = entry.dtype
                view = allocate(self._engine, region.shape, dtype, self._on_device)
                self.new_views.append(view)
                reads[view] = Read(entry, region, view)
                shared[entry.name, region] = view
            self._results[name] = matched[name].leaf.array if name in matched else shared[entry.name, region]
        self.reads = [read for read in reads.values() if read.target.size]

    def build(self) -> None:
        """Make what the load returns, once the reads have ended."""
        wrap = Tensor if self._framework is None else self._framework.adopt
        made = {id(view): wrap(view) for view in self.new_views}
        arrays = {name: made.get(id(value), value) for name, value in self._results.items()}
        self._result = self._manifest.build(arrays) if self._request.names is None else arrays

    def hand_over(self) -> Any:
        """The result. The plan keeps nothing, since another thread may hold it for a moment longer."""
        result = self._result
        vars(self).clear()
        return result


def _why_not_writable(array: Any, memory: Memory) -> str | None:
    if memory.read_only if isinstance(memory, View) else not memory.flags.writeable:
        return "is read-only"
    if hasattr(array, "resolve_neg") and (array.is_conj() or array.is_neg()):
        return "is a conjugated or negated view"  # `memory` is a copy
    if memory.size and any(n > 1 and not step for n, step in zip(memory.shape, memory.strides, strict=True)):
        return "is broadcast, and its elements share memory"
    return None
