"""Finds out what a path holds, and checks every header, before a load takes any memory. All of it blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiotensor.errors import FormatError
from aiotensor.files.entries import Entry
from aiotensor.files.formats import npy, sharded_index, stored_tree
from aiotensor.files.formats.table import read_contents
from aiotensor.stores.sources import ByteSource, Location
from aiotensor.trees import TreePath


def open_checkpoint(location: Location) -> ByteSource:
    """The file at `location`, or the one that stands for the checkpoint in that folder."""
    found = location.open_or_list(sharded_index.STANDARD_NAMES)
    if isinstance(found, list):
        return location.inside(sharded_index.find_checkpoint(location.name, found)).open()
    return found


def read_metadata(source: ByteSource) -> dict[str, Any]:
    metadata = read_contents(source).metadata
    if metadata is None:
        raise ValueError(f"load_metadata: {source.path} is one of NumPy's formats, which have no metadata")
    return {key: value for key, value in metadata.items() if key != stored_tree.METADATA_KEY}


class Manifest:
    """The names in a checkpoint, and the tree that they make up.

    Without `needs_tree`, one whose tree cannot be read still gives its tensors, under their stored names.
    """

    def __init__(self, source: ByteSource, needs_tree: bool) -> None:
        self.path = source.path
        self._contents = contents = read_contents(source)
        self.is_one_array = isinstance(contents, npy.SingleArray)
        try:
            self._tree = stored_tree.decode(self.path, contents.metadata or {}, contents.names)
        except FormatError:
            if needs_tree:
                raise
            self._tree = None
        # Every name, with that of the stored tensor that it stands for. Tied names share one.
        self.stored_as = self._tree.stored_as if self._tree else {name: name for name in contents.names}

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        stored = list(dict.fromkeys(self.stored_as[name] for name in names))
        found = dict(zip(stored, self._contents.entries(stored), strict=True))
        return {name: found[self.stored_as[name]] for name in names}

    def name_at(self, path: TreePath) -> str | None:
        """The name of the array at exactly this place, if a tree was stored and has one there."""
        return self._tree.name_at(path) if self._tree else None

    def build(self, arrays: Mapping[str, Any]) -> Any:
        """What was saved, given an array for every name."""
        if self._tree:
            return self._tree.build(arrays)
        return arrays[""] if self.is_one_array else dict(arrays)
