"""How a tree is kept in safetensors: its arrays under dotted names, and the rest as JSON in the metadata.

The JSON is `{"version": 1, "tree": ..., "names": [...], "ties": {...}}`. `tree` is the structure as trees.py
spells it, and `names` has a name for each of its arrays. An array that is in several places is stored under
the first of their names, and `ties` maps each of the others to that one. `"added": ["format"]` says that this
key of the metadata is not the user's. Version 2 is the same, for a tree that has a Counter, or values that
differ between ranks.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiotensor import trees
from aiotensor.errors import FormatError
from aiotensor.files.formats.json_header import parse_object

METADATA_KEY = "aiotensor.tree"
VERSION = 2


def dotted(path: trees.TreePath) -> str:
    return ".".join(map(str, path)).encode(errors="backslashreplace").decode()  # a header is strict UTF-8


def name_leaves(leaves: Sequence[trees.Leaf], reserved: str) -> list[str]:
    """A name for each leaf: its dotted path, with "#2", "#3" and so on after one that is taken."""
    names = [dotted(leaf.path) for leaf in leaves]
    taken, given = {reserved, *names}, {reserved}
    for position, name in enumerate(names):
        if name in given:
            count = 2
            while f"{name}#{count}" in taken:
                count += 1
            names[position] = f"{name}#{count}"
            taken.add(names[position])
        given.add(name)
    return names


def encode(
    structure: Any, names: list[str], ties: dict[str, str], metadata: Mapping[str, str] | None
) -> Mapping[str, str] | None:
    """The user's metadata with the tree. A plain dict of arrays adds nothing, since the names describe it."""
    plain = {"dict": [[name, {"array": position}] for position, name in enumerate(names)]}
    if structure == plain and not ties:
        return metadata
    text = json.dumps(structure)  # a quote inside a string is escaped, so only a node can match
    version = 2 if '{"counter":' in text or '{"ranks":' in text else 1
    table = {"version": version, "tree": structure, "names": names, "ties": ties}
    metadata = dict(metadata or {})
    # This may be a model's state. Hugging Face's readers refuse metadata that names no format.
    pairs = structure.get("dict", ()) if isinstance(structure, dict) else ()
    if "format" not in metadata and any(isinstance(node, dict) and "array" in node for _, node in pairs):
        metadata["format"], table["added"] = "pt", ["format"]
    return metadata | {METADATA_KEY: json.dumps(table, separators=(",", ":"), allow_nan=False)}


def users_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    is_added = str(metadata.get(METADATA_KEY)).endswith(',"added":["format"]}')
    ours = (METADATA_KEY, "format") if is_added else (METADATA_KEY,)
    return {key: value for key, value in metadata.items() if key not in ours}


@dataclass(frozen=True, slots=True)
class StoredName:
    """Stands for an array in the outline of a stored tree."""

    text: str


@dataclass(frozen=True, slots=True)
class PerRank:
    """Stands for what differed between the ranks of a save, where the load has another number of them."""

    world_size: int


class StoredTree(NamedTuple):
    outline: Any
    stored_as: dict[str, str]  # every name, with that of the stored tensor. Tied names share one


def decode(
    path: str, metadata: Mapping[str, Any], tensors: Collection[str], rank: int, world_size: int
) -> StoredTree | None:
    """The tree that a checkpoint's metadata describes, as one rank gets it. None if it describes none."""

    def pick(values: list[Any]) -> Any:
        return values[rank] if len(values) == world_size else PerRank(len(values))

    if METADATA_KEY not in metadata:
        return None
    try:
        return _decode(metadata[METADATA_KEY], tensors, pick)
    except ValueError as error:
        raise FormatError(
            f"{path}: the tree in its metadata cannot be read: {error}. With names=, tensors load without it"
        ) from None


def _decode(text: object, tensors: Collection[str], pick: Callable[[list[Any]], Any]) -> StoredTree:
    match parse_object(text) if isinstance(text, str) else None:
        case {"version": int(version)} if version > VERSION:
            raise ValueError(f"it has version {version!r:.20}, which needs a later release of aiotensor")
        case {"version": 1 | 2, "tree": structure, "names": list(names), "ties": dict(ties)} if all(
            isinstance(name, str) for name in (*names, *ties.values())
        ):
            outline = trees.unflatten(structure, list(map(StoredName, names)), pick)
            tree = StoredTree(outline, {name: str(ties.get(name, name)) for name in names})
        case _:
            raise ValueError("it needs a version, a tree, names and ties")
    if strays := set(tree.stored_as.values()).symmetric_difference(tensors):
        raise ValueError(f"it disagrees with the header on whether there is a tensor {min(strays)!r:.200}")
    if any(name in tensors for name in ties):
        raise ValueError("it ties a name that has a tensor of its own")
    return tree
