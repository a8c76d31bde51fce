"""Live objects, which have `state_dict` and `load_state_dict`, and trees made in the likeness of others."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from aiotensor import trees
from aiotensor.arguments import Shape
from aiotensor.dtypes import DType
from aiotensor.files.formats.stored_tree import StoredName

_LIBRARIES = {"numpy": "numpy", "torch": "torch", "jax": "jax", "jaxlib": "jax", "cupy": "cupy"}


def library_of(value: object) -> str | None:
    """The `framework=` that a value's class comes from, or derives from."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((_LIBRARIES[package] for package in packages if package in _LIBRARIES), None)


class LiveObject:
    """One in `into`, with the state that it had at the call."""

    def __init__(self, path: trees.TreePath, value: Any) -> None:
        self.path = path
        self.value = value
        self.state = value.state_dict()
        torch = sys.modules.get("torch")
        self.is_module = torch is not None and isinstance(value, torch.nn.Module)
        self.is_optimizer = torch is not None and isinstance(value, torch.optim.Optimizer)

    def why_not(self, stored: Any) -> str | None:
        """What would make it refuse a stored state, after its arrays had been written."""
        if not self.is_optimizer:
            return None
        own = [len(group["params"]) for group in self.value.param_groups]
        match stored:
            case {"state": dict(), "param_groups": list(groups)} if all(
                isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
            ):
                sizes = [len(group["params"]) for group in groups]
                return (
                    None if sizes == own else f"its groups have {own} parameters, and the stored ones {sizes}"
                )
        return "the file has no optimizer's state there"

    def parameters_in(self, stored: Any) -> Iterator[tuple[str, Any]]:
        """For an optimizer: each name in its stored state, with the parameter that it is shaped after."""
        for group, own in zip(stored["param_groups"], self.value.param_groups, strict=True):
            for number, parameter in zip(group["params"], own["params"], strict=True):
                for name in names_in(stored["state"].get(number)):
                    if not name.endswith(".step"):  # a count, even beside a parameter that is one number
                        yield name, parameter

    def restore(self, stored: Any) -> None:
        state = in_likeness(self.state, stored, keeps_arrays=True)
        if self.is_module:  # what it lacks or has in excess has been allowed, as a tie or by strict=False
            state = trees.rebuilt(self.state, {key: state.get(key, own) for key, own in self.state.items()})
        self.value.load_state_dict(state)


def new_optimizer_state(parameter: Any, shape: Shape, dtype: DType) -> Any:
    """A tensor on its parameter's device. One of the same shape also has its sharding and its strides."""
    torch = sys.modules["torch"]
    kind = getattr(torch, dtype.name)
    if parameter is not None and parameter.shape == shape:
        return torch.empty_like(parameter.detach(), dtype=kind)
    if parameter is not None and shape:
        return parameter.detach().new_empty(shape, dtype=kind)
    return torch.empty(shape, dtype=kind, device="cpu")


def names_in(outline: Any) -> list[str]:
    """Those of the arrays in a part of the stored tree."""
    found: list[StoredName] = []
    trees.map_leaves(outline, StoredName, found.append)
    return [name.text for name in found]


def in_likeness(own: Any, stored: Any, keeps_arrays: bool = False) -> Any:
    """`stored`, with the classes of `own`'s containers and its spelling of their keys.

    With `keeps_arrays`, an array of `own` stays in its place, since it has been filled.
    """
    if isinstance(own, Mapping) and isinstance(stored, Mapping):
        spelling = dict(zip(trees.plain_keys(own), own, strict=True))
        items = {}
        for plain, (key, value) in zip(trees.plain_keys(stored), stored.items(), strict=True):
            if plain in spelling:
                key = spelling[plain]
                value = in_likeness(own[key], value, keeps_arrays)
            items[key] = value
        if keeps_arrays:
            items |= {key: value for key, value in own.items() if key not in items and trees.is_array(value)}
        return trees.rebuilt(stored if type(own) is dict else own, items)
    if isinstance(own, list | tuple) and isinstance(stored, list | tuple):
        parts = [in_likeness(mine, theirs, keeps_arrays) for mine, theirs in zip(own, stored, strict=False)]
        return trees.rebuilt(own if len(own) == len(stored) else stored, [*parts, *stored[len(own) :]])
    is_array = type(stored) is StoredName or trees.is_array(stored)
    return own if keeps_arrays and is_array and trees.is_array(own) else stored
