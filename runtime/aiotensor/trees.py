"""Trees: arrays and plain values, nested in dicts, lists and tuples.

`flatten` splits a tree into its arrays and a *structure* that JSON holds exactly. Files store structures, so
this spelling must stay readable:

    None, bool, str, list       themselves
    int, float                  themselves, or {"int": "0x..."} and {"float": "inf"} where JSON has no room
    tuple                       {"tuple": [item, ...]}
    dict                        {"dict": [[key, value], ...]}
    Counter                     {"counter": [[key, value], ...]}
    array                       {"array": its position among the arrays}
    what differs between ranks  {"ranks": [the first rank's, ...]}, which only a checkpoint has

A *live object* has `state_dict` and `load_state_dict`, and stands for its state.
"""

import copy
import math
import re
from collections import Counter, UserDict
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

Kind = TypeVar("Kind")
TreePath: TypeAlias = tuple[str | int, ...]

MOST_DEPTH = 64
_EXACT_INTEGERS = 1 << 53  # other languages read every JSON number as a double
_MOST_COLLISIONS = 100
_CONTAINERS = (dict, list, tuple, Mapping)  # Mapping is the slowest to check
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Leaf(NamedTuple):
    """An array, and the keys and positions that lead to it."""

    path: TreePath
    array: Any


def is_array(value: object) -> bool:
    """Whether this is a Tensor, a NumPy array or any other DLPack producer, but not NumPy's scalar."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)


def is_container(value: object) -> bool:
    return type(value) not in _SCALARS and isinstance(value, _CONTAINERS)


def is_live(value: object) -> bool:
    return hasattr(type(value), "load_state_dict") and hasattr(type(value), "state_dict")


def plain_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    """The keys of a module's state, as they would be without `torch.compile` and DDP around it."""
    keys = [
        _COMPILED.sub("", key) if isinstance(key, str) and "_orig_mod." in key else key for key in mapping
    ]
    while keys and all(isinstance(key, str) and key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    return keys if len(set(keys)) == len(keys) else list(mapping)


def check_depth(operation: str, path: TreePath, root: str) -> None:
    if len(path) == MOST_DEPTH:
        where = spell_path(path[:4], root)
        raise ValueError(f"{operation}: {where}... is over {MOST_DEPTH} levels deep; does it contain itself?")


def spell_path(path: TreePath, root: str = "tree") -> str:
    """A path as Python would index it, such as `tree['layers'][0]`."""
    return root + "".join(f"[{key!r:.200}]" for key in path)


def map_leaves(value: Any, kind: type[Kind] | tuple[type[Kind], ...], replace: Callable[[Kind], Any]) -> Any:
    """`value` with `replace(leaf)` for every instance of `kind`, or `value` itself if that changes nothing.

    It looks inside any mapping, list or tuple, and passes over everything else. Named tuples keep their
    class, as do mappings where they can.
    """
    if isinstance(value, kind):
        return replace(value)
    if type(value) in _SCALARS or not isinstance(value, _CONTAINERS):
        return value
    parts = value if isinstance(value, list | tuple) else list(value.values())
    replaced = [map_leaves(part, kind, replace) for part in parts]
    if all(map(is_, parts, replaced)):
        return value
    return rebuilt(value, replaced if parts is value else dict(zip(value, replaced, strict=True)))


def rebuilt(original: Any, items: Any) -> Any:
    """A container like `original`, of a list of `items`, or of a dict of them."""
    if type(original) is dict or isinstance(original, list):
        return items
    if isinstance(original, tuple):
        return getattr(original, "_make", tuple)(items)
    try:
        if not isinstance(original, dict | UserDict):  # a copy of it may share its contents with it
            return type(original)(items)
        twin = copy.copy(original)  # which keeps what else it has, such as a tokenizer's encodings
        for key in original.keys() - items.keys():
            del twin[key]
        for key, item in items.items():
            twin[key] = item
    except TypeError:  # it is frozen, or its constructor takes no dict
        return items
    return twin


def flatten(operation: str, tree: Any, root: str = "tree") -> tuple[Any, list[Leaf]]:
    """The structure of `tree`, ready for `json.dumps`, and its arrays, once for each place they are in.

    Subclasses other than Counter become the plain types, and NumPy's scalars Python's. Messages call the
    tree `root`.

    Raises:
        TypeError: for any other kind of leaf or key, with its path.
        ValueError: if the tree is over `MOST_DEPTH` levels deep, as one that contains itself is.
    """
    encoder = _Encoder(operation, root)
    return encoder.encode(tree, ()), encoder.leaves


class _Encoder:
    def __init__(self, operation: str, root: str) -> None:
        self._operation = operation
        self._root = root
        self.leaves: list[Leaf] = []

    def _where(self, path: TreePath) -> str:
        return f"{self._operation}: {spell_path(path, self._root)}"

    def encode(self, value: Any, path: TreePath) -> Any:
        if is_array(value):
            self.leaves.append(Leaf(path, value))
            return {"array": len(self.leaves) - 1}
        if type(value) not in _SCALARS and is_live(value):
            value = value.state_dict()
            if isinstance(value, Mapping):
                value = dict(zip(plain_keys(value), value.values(), strict=True))
        if not isinstance(value, _CONTAINERS):
            return self._scalar(value, path)
        check_depth(self._operation, path, self._root)
        if isinstance(value, list | tuple):
            items = [self.encode(item, (*path, position)) for position, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        pairs = [(self._key(key, path), item) for key, item in value.items()]
        kind = "counter" if isinstance(value, Counter) else "dict"  # PyTorch's schedulers rely on theirs
        return {kind: [[self._scalar(key, path), self.encode(item, (*path, key))] for key, item in pairs]}

    def _key(self, key: object, path: TreePath) -> str | int:
        if isinstance(key, str):
            return str.__str__(key)  # the text itself, whatever a subclass prints
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            return int(key)
        raise TypeError(f"{self._where(path)} has the key {key!r:.100}, but keys must be str or int")

    def _scalar(self, value: object, path: TreePath) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = value.item()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int):
            return int(value) if abs(value) <= _EXACT_INTEGERS else {"int": hex(value)}
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        remedy = "pass its state_dict()" if hasattr(value, "state_dict") else "convert it, or leave it out"
        if hasattr(value, "__await__"):
            remedy = "await it first"
        if type(value).__name__ == "PRNGKeyArray":
            remedy = "pass jax.random.key_data(key)"
        raise TypeError(
            f"{self._where(path)} is a {kind}, and nothing is pickled. A tree holds arrays, dicts, lists, "
            f"tuples, None, bool, int, float and str; {remedy}"
        )


def unflatten(structure: Any, arrays: Sequence[Any], pick: Callable[[list[Any]], Any] | None = None) -> Any:
    """The tree that `flatten` split, with `arrays` in the places of its own.

    `structure` may be any parsed JSON, from anyone: the work is in proportion to its size. `pick` chooses
    among the ranks' values.

    Raises:
        ValueError: with the cause, if it is no structure, or refers to an array that is not there.
    """
    return _decode(structure, arrays, pick, 0)


def _decode(node: Any, arrays: Sequence[Any], pick: Any, depth: int) -> Any:
    if not isinstance(node, list | dict):
        return node
    if isinstance(node, list):
        return _decode_all(node, arrays, pick, depth)
    match next(iter(node.items())) if len(node) == 1 else None:
        case "array", position if type(position) is int and 0 <= position < len(arrays):
            return arrays[position]
        case "array", position:
            raise ValueError(f"it refers to array {position!r:.40}, but there are {len(arrays)}")
        case "int", str(digits):
            return int(digits, 16)
        case "float", "inf" | "-inf" | "nan" as name:
            return float(name)
        case "tuple", list(items):
            return tuple(_decode_all(items, arrays, pick, depth))
        case "ranks", list(items) if pick is not None:
            return pick(_decode_all(items, arrays, pick, depth))
        case "dict" | "counter" as kind, list(pairs) if all(
            type(pair) is list and len(pair) == 2 for pair in pairs
        ):
            keys = _decode_all([key for key, _ in pairs], (), None, depth)
            if not all(type(key) in (str, int) for key in keys):
                raise ValueError("a dict has a key that is neither a string nor an integer")
            # Large integers can be chosen to share a hash, and filling a dict with those is quadratic.
            if len(keys) - len(set(map(hash, keys))) > _MOST_COLLISIONS or len(set(keys)) < len(keys):
                raise ValueError("a dict repeats its keys, or their hashes")
            table = dict(
                zip(keys, _decode_all([item for _, item in pairs], arrays, pick, depth), strict=True)
            )
            return table if kind == "dict" else Counter(table)
    raise ValueError(f"an object with the keys {list(node)[:3]!r:.100} is no part of a tree")


def _decode_all(nodes: list[Any], arrays: Sequence[Any], pick: Any, depth: int) -> list[Any]:
    if depth == MOST_DEPTH:
        raise ValueError(f"it is over {MOST_DEPTH} levels deep")
    return [_decode(node, arrays, pick, depth + 1) for node in nodes]
