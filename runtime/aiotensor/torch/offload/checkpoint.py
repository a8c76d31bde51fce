"""Reads a model's weights from a checkpoint: into pinned memory while that lasts, and then by mapping."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from aiotensor._native.io.mapped_file import MappedFile
from aiotensor.dtypes import as_dtype
from aiotensor.files.loading import describe, files_holding, load_blocking
from aiotensor.runtime import Runtime
from aiotensor.stores.local import map_file
from aiotensor.threads import LoopThread
from aiotensor.torch.offload.layers import Layer, Slot, aligned, all_of, new_storage, part_of, pin

Members = Mapping[Slot, Mapping[str, torch.Tensor]]  # the model's tensors in each slot, by their names

_IN_A_RUN = "model."  # the start of its names in a checkpoint of {"model": model, "optimizer": ...}
_TO_LOAD_A_PART = "To fill only a part of a model, use at.load(into=model, strict=False), and then add it"
_TO_COMPUTE = (
    "What a model computes when it is built, such as a rotary table, is not stored: build that module again "
    "outside the meta device, or the model under accelerate.init_empty_weights()"
)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def refuse_meta(members: Members) -> None:
    if names := [name for named in members.values() for name, tensor in named.items() if tensor.is_meta]:
        raise ValueError(
            f"Offload.add: {_listed(names)}: on the meta device. Pass checkpoint= with the values"
        )


class Checkpoint:
    """Making it checks that the file has what the model lacks, in the right shapes."""

    def __init__(self, rt: Runtime, path: Any, model: nn.Module, members: Members) -> None:
        self._rt, self._path, self._members = rt, path, members
        with contextlib.closing(LoopThread("offload")) as thread:
            self._stored = thread.run(describe(path))
        # transformers stores some models without the prefix that they have under a head.
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        self._names = self._find("", prefix)
        if not self._names and any(name.startswith(_IN_A_RUN) for name in self._stored):
            self._stored = {name: info for name, info in self._stored.items() if name.startswith(_IN_A_RUN)}
            self._names = self._find(_IN_A_RUN, prefix)
        self._check()

    def _find(self, root: str, prefix: str) -> dict[Slot, list[str]]:
        names: dict[Slot, list[str]] = {}
        for slot, named in self._members.items():
            for spellings in (named, [n.removeprefix(prefix) for n in named], [prefix + n for n in named]):
                if found := [root + name for name in spellings if root + name in self._stored]:
                    names.setdefault(slot, found)
        return names

    def _check(self) -> None:
        unused = sorted(self._stored.keys() - {name for names in self._names.values() for name in names})
        tensors = [(slot, *item) for slot, named in self._members.items() for item in named.items()]
        # Beside parameters on the meta device, a real one has been given its values, as an adapter has.
        keeps_real = not unused and any(slot.is_parameter and tensor.is_meta for slot, _, tensor in tensors)
        lacking = {
            name: slot
            for slot, name, tensor in tensors
            if slot not in self._names and (tensor.is_meta or (slot.is_parameter and not keeps_real))
        }
        if lacking:
            raise ValueError(
                f"Offload.add: the checkpoint lacks {_listed(list(lacking))}. "
                + (f"It has {_listed(unused)}, which the model lacks; is it this model's? " if unused else "")
                + (_TO_LOAD_A_PART if all(slot.is_parameter for slot in lacking.values()) else _TO_COMPUTE)
            )
        if misfits := [
            f"{name} is {self._stored[name].shape} there and {tuple(slot.shape)} in the model"
            for slot, names in self._names.items()
            for name in names
            if self._stored[name].shape != slot.shape
        ]:
            raise ValueError(f"Offload.add: the checkpoint has other shapes: {_listed(misfits)}")

    def _can_map(self, slot: Slot) -> bool:
        """Whether the slot needs no conversion."""
        if slot not in self._names or not slot.nbytes:
            return False
        is_dense = torch.empty_strided(slot.shape, slot.strides, device="meta").is_contiguous()
        return is_dense and self._stored[self._names[slot][0]].dtype == as_dtype("Offload.add", slot.dtype)

    def _map(self, names: dict[Slot, str]) -> dict[Slot, torch.Tensor]:
        try:
            pages = load_blocking(self._rt, self._path, names=names.values(), mapped=True, framework="torch")
        except ValueError:  # it is remote, compressed or in pieces
            return {}
        return {slot: pages[name] for slot, name in names.items() if pages[name].is_contiguous()}

    def _watch(self, names: list[str]) -> list[MappedFile]:
        with contextlib.closing(LoopThread("offload")) as thread:
            paths = thread.run(files_holding(self._path, names))
        files = []
        for path in paths:
            with open(path, "rb") as file:
                files.append(map_file(file, os.path.abspath(path)))
        return files

    def read(self, layers: list[Layer], buffers: list[Slot], host_room: int) -> None:
        """Give each slot its `value` on the host, and each layer its sources. The model is not touched."""
        storages = {slot: new_storage(slot.nbytes, "cpu") for slot in buffers}
        pinned, unpinned = [], []
        for layer in sorted(layers, key=lambda layer: all(map(self._can_map, layer.slots))):
            if layer.nbytes <= host_room:
                host_room -= layer.nbytes
                pinned.append(layer)
            else:
                unpinned += layer.slots
        storages.update(pin(self._rt, pinned))
        mapped = self._map({slot: self._names[slot][0] for slot in unpinned if self._can_map(slot)})
        storages |= _in_a_temporary_file([slot for slot in unpinned if slot not in mapped])

        into: dict[str, torch.Tensor] = {}
        for slot, storage in storages.items():
            own = None if slot in self._names else next(iter(self._members[slot].values()))
            slot.value = slot.tensor_on(storage, own)
            into |= dict.fromkeys(self._names.get(slot, ()), slot.value)
        if into:
            load_blocking(self._rt, self._path, names=into, into=into)
        files = self._watch([self._names[slot][0] for slot in mapped]) if mapped else []
        for slot, pages in mapped.items():
            slot.value, slot.layer.files = slot.tensor_on(pages.untyped_storage()), files
        for slot in unpinned:
            slot.is_mapped = True
            source = self._rt.wrap(all_of(slot.value.untyped_storage(), torch.uint8))
            slot.layer.sources.append((slot.offset, source))


def _in_a_temporary_file(slots: list[Slot]) -> dict[Slot, torch.UntypedStorage]:
    """Room for weights that do not fit host memory, and cannot be mapped as they are stored."""
    if not slots:
        return {}
    starts = np.cumsum([0, *(aligned(slot.nbytes) for slot in slots)]).tolist()
    with tempfile.TemporaryFile() as file:
        try:
            os.posix_fallocate(file.fileno(), 0, starts[-1] + 1)  # or a full disk would be a SIGBUS
        except OSError as error:
            error.add_note(
                f"Offload.add: {starts[-1]:,} bytes of weights do not fit host_limit, and need a copy "
                f"in {tempfile.gettempdir()}. Build the model in the file's dtype, or set TMPDIR"
            )
            raise
        whole = torch.from_numpy(np.memmap(file, np.uint8, "r+")).untyped_storage()
    return {slot: part_of(whole, start, slot.nbytes) for slot, start in zip(slots, starts, strict=False)}
