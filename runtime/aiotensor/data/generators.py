"""The random generators that an order may depend on: how they are found, restored, and stored as text."""

import base64
import importlib
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np

# The state of each generator, by its name.
Snapshot: TypeAlias = dict[str, Any]

GLOBAL = ("torch", "numpy", "random")


def _access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """What gets its state and what sets it; None if it is no generator."""
    if "torch" in sys.modules and isinstance(generator, sys.modules["torch"].Generator):
        return generator.get_state, generator.set_state
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, partial(setattr, bits, "state")
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return partial(generator.get_state, legacy=False), generator.set_state
    if generator is random or type(generator) is random.Random:
        return generator.getstate, lambda s: generator.setstate((s[0], tuple(s[1]), s[2]))
    return None


class Generators:
    """The global generators, `generator`, and those that are attributes of the `owners`.

    An owner's `epoch` attribute counts as one too; without `epochs`, only if it has no `set_epoch`.
    With None for `owners` there are no generators at all.
    """

    def __init__(self, owners: Mapping[str, Any] | None, generator: Any = None, epochs: bool = True) -> None:
        shared = [getattr(sys.modules.get("torch"), "default_generator", None), np.random, random]
        found = {} if owners is None else dict(zip(GLOBAL, shared, strict=True), generator=generator)
        self._all = {name: access for name, value in found.items() if (access := _access(value))}
        for prefix, owner in (owners or {}).items():
            if not hasattr(owner, "__dict__"):
                continue
            for name, value in vars(owner).items():
                if all(value is not other for other in shared) and (access := _access(value)):
                    self._all[f"{prefix}.{name}"] = access
            # Until it is first set, it may be an attribute of the class.
            has_epoch = type(vars(owner).get("epoch", getattr(type(owner), "epoch", None))) is int
            if has_epoch and (epochs or not hasattr(owner, "set_epoch")):
                self._all[f"{prefix}.epoch"] = (
                    partial(getattr, owner, "epoch"),
                    partial(setattr, owner, "epoch"),
                )

    def snapshot(self) -> Snapshot:
        return {name: get() for name, (get, _) in self._all.items()}

    def own_snapshot(self) -> Snapshot:
        return {name: get() for name, (get, _) in self._all.items() if name not in GLOBAL}

    def restore(self, snapshot: Snapshot) -> None:
        for name, (_, put) in self._all.items():
            if name in snapshot:
                put(snapshot[name])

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
