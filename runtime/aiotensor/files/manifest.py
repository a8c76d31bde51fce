"""Finds out what a path holds, and checks every header, before a load takes any memory. All of it blocks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from aiotensor import trees
from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry
from aiotensor.files.formats import npy, pieces, sharded_index, stored_tree
from aiotensor.files.formats.stored_tree import StoredName, StoredTree
from aiotensor.files.formats.table import read_contents
from aiotensor.stores.sources import ByteSource, Location, MemorySource


def open_checkpoint(location: Location) -> ByteSource:
    """The file at `location`, or the one that stands for the checkpoint in that folder."""
    found = location.open_or_list(sharded_index.STANDARD_NAMES)
    if not isinstance(found, list):
        return found
    files = sorted(filter(pieces.PYTORCHS_FILE.fullmatch, found))
    if not files or any(name in found for name in sharded_index.STANDARD_NAMES):
        return location.inside(sharded_index.find_checkpoint(location.name, found)).open()
    # PyTorch's ranks write no index, so this stands in for one.
    index = location.inside(sharded_index.INDEX_NAME)
    source = MemorySource(index.name, json.dumps({"files": files}).encode())
    source.location = index
    return source


def read_metadata(source: ByteSource) -> dict[str, Any]:
    metadata = read_contents(source).metadata
    if metadata is None:
        raise ValueError(f"load_metadata: {source.path} is one of NumPy's formats, which have no metadata")
    return stored_tree.users_metadata(metadata)


class Manifest:
    """The names in a checkpoint, and the tree that they make up.

    Without `needs_tree`, one whose tree cannot be read still gives its tensors, under their stored names.

    Attributes:
        outline: What was saved, with a StoredName for each array.
        stored_as: Every name, with that of the stored tensor that it stands for.
    """

    def __init__(
        self, source: ByteSource, needs_tree: bool, rank_and_world_size: tuple[int, int] = (0, 1)
    ) -> None:
        self.path = source.path
        self._contents = contents = read_contents(source)
        self.is_one_array = isinstance(contents, npy.SingleArray)
        names = contents.names
        try:
            tree = stored_tree.decode(self.path, contents.metadata or {}, names, *rank_and_world_size)
        except FormatError:
            if needs_tree:
                raise
            tree = None
        if tree is None:
            outline = StoredName("") if self.is_one_array else {name: StoredName(name) for name in names}
            tree = StoredTree(outline, {name: name for name in names})
        self.outline, self.stored_as = tree

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        stored = list(dict.fromkeys(self.stored_as[name] for name in names))
        found = dict(zip(stored, self._contents.entries(stored), strict=True))
        return {name: found[self.stored_as[name]] for name in names}

    def build(self, outline: Any, arrays: Mapping[str, Any]) -> Any:
        """A part of the outline, with these arrays in the places of their names."""
        return trees.map_leaves(outline, StoredName, lambda name: arrays.get(name.text, name))
