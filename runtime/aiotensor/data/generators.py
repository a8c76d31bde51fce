"""The random generators that an order may depend on: how they are found, restored, and stored as text."""

import base64
import importlib
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# The state of each generator, by its name.
Snapshot: TypeAlias = dict[str, Any]

GLOBAL = ("torch", "numpy", "random")


class _Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _access(generator: Any) -> _Access | None:
    if "torch" in sys.modules and isinstance(generator, sys.modules["torch"].Generator):
        return _Access(generator.get_state, generator.set_state)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Access(lambda: bits.state, partial(setattr, bits, "state"))
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _Access(partial(generator.get_state, legacy=False), generator.set_state)
    if generator is random or type(generator) is random.Random:
        return _Access(generator.getstate, lambda s: generator.setstate((s[0], tuple(s[1]), s[2])))
    return None


class Generators:
    """The global generators, `generator`, and those that are attributes of the `owners`.

    An owner's `epoch` attribute counts as one too; without `epochs`, only if it has no `set_epoch`.
    """

    def __init__(self, owners: Mapping[str, Any], generator: Any = None, epochs: bool = True) -> None:
        shared = [getattr(sys.modules.get("torch"), "default_generator", None), np.random, random]
        found = dict(zip(GLOBAL, shared, strict=True)) | {"generator": generator}
        self._all = {name: access for name, value in found.items() if (access := _access(value))}
        for prefix, owner in owners.items():
            if not hasattr(owner, "__dict__"):
                continue
            for name, value in vars(owner).items():
                if all(value is not other for other in shared) and (access := _access(value)):
                    self._all[f"{prefix}.{name}"] = access
            # Until it is first set, it may be an attribute of the class.
            has_epoch = type(vars(owner).get("epoch", getattr(type(owner), "epoch", None))) is int
            if has_epoch and (epochs or not hasattr(owner, "set_epoch")):
                self._all[f"{prefix}.epoch"] = _Access(
                    partial(getattr, owner, "epoch"), partial(setattr, owner, "epoch")
                )

    def snapshot(self) -> Snapshot:
        return {name: access.get() for name, access in self._all.items()}

    def own_snapshot(self) -> Snapshot:
        return {name: access.get() for name, access in self._all.items() if name not in GLOBAL}

    def missing_from(self, snapshot: Snapshot) -> list[str]:
        """The generators of `snapshot` that this loader does not have."""
        return [name for name in snapshot if name not in self._all]

    def restore(self, snapshot: Snapshot) -> None:
        for name, state in snapshot.items():
            if name in self._all:
                self._all[name].set(state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leave every generator as it was found."""
        present = self.snapshot()
        try:
            yield
        finally:
            self.restore(present)


def encode(snapshot: Snapshot) -> dict[str, str]:
    """As text, since NumPy's 128-bit integers would not survive every reader of JSON."""
    return {
        name: f"torch:{base64.b64encode(state.numpy().tobytes()).decode()}"
        if hasattr(state, "numpy")
        else json.dumps(state, default=np.ndarray.tolist, separators=(",", ":"))
        for name, state in snapshot.items()
    }


def decode(encoded: Mapping[str, str]) -> Snapshot:
    return {name: _decode(text) for name, text in encoded.items()}


def _decode(text: str) -> Any:
    if not text.startswith("torch:"):
        return json.loads(text)
    torch = importlib.import_module("torch")
    return torch.frombuffer(bytearray(base64.b64decode(text.removeprefix("torch:"))), dtype=torch.uint8)
