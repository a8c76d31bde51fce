"""A save of a tree with DTensors in it, which all the ranks make together.

1. Each rank describes its tree, and rank 0 answers with the files that it is to write.
2. When every rank has written them, under hidden names, each puts its own in place.
3. Rank 0 writes the index, which makes them the checkpoint, and tells the others.
"""

import contextlib
import hashlib
import json
import math
import posixpath
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from aiotensor.arguments import Shape
from aiotensor.dtypes import as_dtype
from aiotensor.files import commits
from aiotensor.files.contents import SavedTree, file_of_copies
from aiotensor.files.formats import pieces, safetensors, sharded_index, stored_tree
from aiotensor.interop.torch_distributed import Meeting
from aiotensor.stores.sources import Location, PendingWrite


class _Held(NamedTuple):
    """What a rank tells of one of its arrays. An ordinary array is the one piece on a mesh of that rank."""

    mesh: str
    dtype: str
    shape: Shape
    offsets: Shape
    lengths: Shape
    digest: str  # empty if the mesh has all the ranks, so that there is no other to compare with


class JointSave:
    """`prepare` does all but write the index. `copies` has a buffer for each of the tree's arrays."""

    def __init__(
        self,
        meeting: Meeting,
        folder: Location,
        tree: SavedTree,
        copies: dict[str, Any],
        most_bytes: int | None,
    ) -> None:
        self._meeting, self._folder, self._copies, self._most_bytes = meeting, folder, copies, most_bytes
        self._mode_from = commits.prepare_folder(folder)
        self._metadata = tree.given_metadata
        self._description = {
            "folder": posixpath.basename(folder.identity.path),
            "tree": tree.structure,
            "names": tree.names,
            "ties": tree.ties,
        }
        self._held: dict[str, _Held] = {}
        for name, memory in tree.memories().items():
            shard, dtype = tree.shards.get(name), as_dtype("save", memory.dtype).name
            mesh, shape = (shard.mesh, shard.shape) if shard else (f"rank {meeting.rank}", memory.shape)
            offsets = shard.offsets if shard else (0,) * len(shape)
            self._held[name] = _Held(mesh, dtype, shape, offsets, memory.shape, "")
        self._files: list[PendingWrite] = []
        self._all_files: list[str] = []  # rank 0 removes these unless it commits them
        self._index = b""
        self._has_failed = False

    @contextlib.contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._has_failed = True
            self._meeting.fail(error)
            self.discard()
            raise

    def prepare(self) -> None:
        meeting = self._meeting
        with self._telling_the_others():
            for name, held in self._held.items():
                if held.mesh:
                    self._held[name] = held._replace(digest=hashlib.sha256(self._copies[name]).hexdigest())
            described = meeting.gather(self._description | {"arrays": self._held})
            for file, names in meeting.scatter(described and self._share_out(described)).items():
                self._files.append(self._new_file(file, names))
            self._copies.clear()
            for pending in self._files:
                pending.flush()
            meeting.scatter(meeting.gather(None))
            for pending in self._files:
                pending.commit()
            meeting.gather(None)
            if meeting.rank:
                meeting.scatter(())

    def commit(self) -> None:
        if self._meeting.rank:
            return
        with self._telling_the_others():
            files, self._all_files = self._all_files, []
            with commits.replacing_index(self._folder, files, self._index, self._mode_from):
                for file in files:
                    try:
                        self._folder.inside(file).open().close()
                    except FileNotFoundError as error:
                        error.add_note("Every rank must save to one folder, on storage that they all share")
                        raise

    def discard(self) -> None:
        self._copies.clear()
        while self._files:
            self._files.pop().discard()
        with contextlib.suppress(OSError):
            commits.remove_files(self._folder, self._all_files)
        if not self._has_failed:
            if not self._meeting.rank:
                self._meeting.scatter([None] * self._meeting.size)
            self._meeting.leave()

    def _new_file(self, file: str, names: dict[str, str]) -> PendingWrite:
        """`names` has this rank's own name under each stored one."""
        held = {stored: self._held[name] for stored, name in names.items()}
        shaped = {name: _Shaped(piece.lengths, piece.dtype) for name, piece in held.items()}
        metadata = pieces.file_metadata({name: piece.offsets for name, piece in held.items()})
        header, order = safetensors.lay_out("save", shaped, metadata)
        buffers = [self._copies[names[name]] for name in order]
        return file_of_copies(self._folder.inside(file), header, buffers, self._mode_from)

    def _share_out(self, described: list[dict[str, Any]]) -> list[dict[str, dict[str, str]]]:
        """On rank 0: make the index. Gives each rank's files, with the names of what goes in each."""
        if len(folders := {rank["folder"] for rank in described}) > 1:
            raise ValueError(f"save: every rank must give the same folder, but they gave {sorted(folders)}")
        merged = _MergedTrees(described)
        groups = [
            (rank, {name: own[name][0] for name in group})
            for rank, own in enumerate(merged.writes)
            for group in sharded_index.split(
                {name: nbytes for name, (_, nbytes) in own.items()}, self._most_bytes
            )
            if group
        ]
        files = commits.new_shard_names(len(groups))
        metadata = stored_tree.encode(merged.tree, list(merged.names), merged.ties, self._metadata)
        self._index = sharded_index.encode_index(metadata or {}, files=files, shapes=merged.shapes)
        self._all_files = files
        commits.remove_leftovers(self._folder)
        answers: list[dict[str, dict[str, str]]] = [{} for _ in described]
        for file, (rank, names) in zip(files, groups, strict=True):
            answers[rank][file] = names
        return answers


class _Shaped:
    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, as_dtype("save", dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize


class _MergedTrees:
    """One tree for all the ranks, in which what they agree on is there once.

    A *version* of an array is what the ranks of one mesh hold together. If a name has several, each is stored
    as "name@rank", after the first rank that has it.

    Attributes:
        tree, names, ties: As `stored_tree` takes them.
        shapes: That of each stored array.
        writes: For each rank, and each stored name: its own name for the piece that it writes, and its bytes.
    """

    def __init__(self, described: list[dict[str, Any]]) -> None:
        self.names: dict[str, int] = {}
        self.ties: dict[str, str] = {}
        self.shapes: dict[str, Shape] = {}
        self.writes: list[dict[str, tuple[str, int]]] = [{} for _ in described]
        self._loads = [0] * len(described)  # bytes
        self._stored_as: list[dict[str, str]] = [{} for _ in described]
        holders: dict[str, dict[int, _Held]] = {}
        for rank, description in enumerate(described):
            for name, (mesh, dtype, shape, offsets, lengths, digest) in description["arrays"].items():
                held = _Held(mesh, dtype, tuple(shape), tuple(offsets), tuple(lengths), digest)
                holders.setdefault(name, {})[rank] = held
        tied = {name for description in described for name in description["ties"]}
        for name, by_rank in holders.items():
            self._add_array(name, by_rank, name in tied)
        for name in tied:
            firsts = {rank: own["ties"][name] for rank, own in enumerate(described) if name in own["ties"]}
            versions = {rank: self._stored_as[rank][first] for rank, first in firsts.items()}
            for stored, ranks in self._name_versions(name, versions, name in holders).items():
                self.ties[stored] = str(versions[ranks[0]])
        trees = [
            self._renumbered(description["tree"], [stored_as[name] for name in description["names"]])
            for description, stored_as in zip(described, self._stored_as, strict=True)
        ]
        self.tree = _merged(trees)

    def _name_versions(
        self, name: str, versions: Mapping[int, Hashable], has_more: bool
    ) -> dict[str, list[int]]:
        """Gives the ranks that have each stored name."""
        groups: dict[Hashable, list[int]] = {}
        for rank, version in versions.items():
            groups.setdefault(version, []).append(rank)
        named = {
            f"{name}@{ranks[0]}" if has_more or len(groups) > 1 else name: ranks for ranks in groups.values()
        }
        for stored, ranks in named.items():
            for rank in ranks:
                self._stored_as[rank][name] = stored
        return named

    def _add_array(self, name: str, holders: dict[int, _Held], is_tied_elsewhere: bool) -> None:
        on_mesh: dict[str, set[Hashable]] = {}
        for held in holders.values():
            on_mesh.setdefault(held.mesh, set()).add(held[1:])
        of_mesh = {mesh: frozenset(parts) for mesh, parts in on_mesh.items()}
        versions = {rank: of_mesh[held.mesh] for rank, held in holders.items()}
        for stored, ranks in self._name_versions(name, versions, is_tied_elsewhere).items():
            first = holders[ranks[0]]
            replicas: dict[tuple[Shape, Shape], list[int]] = {}
            for rank in ranks:
                if math.prod(holders[rank].lengths):
                    replicas.setdefault((holders[rank].offsets, holders[rank].lengths), []).append(rank)
            kinds = {(holders[rank].dtype, holders[rank].shape) for rank in ranks}
            if stored in self.shapes or len(kinds) > 1 or not pieces.fill_exactly(first.shape, replicas):
                raise ValueError(
                    f"save: the ranks' shards of {name!r} do not make up one array of shape {first.shape}"
                )
            self.shapes[stored] = first.shape
            for candidates in replicas.values() or [ranks[:1]]:  # an empty array still has its dtype
                writer = min(candidates, key=self._loads.__getitem__)
                nbytes = _Shaped(holders[writer].lengths, first.dtype).nbytes
                self.writes[writer][stored] = name, nbytes
                self._loads[writer] += nbytes

    def _renumbered(self, node: Any, stored_names: list[str]) -> Any:
        match node:
            case {"array": position}:
                return {"array": self.names.setdefault(stored_names[position], len(self.names))}
            case dict():
                return {kind: self._renumbered(inner, stored_names) for kind, inner in node.items()}
            case list():
                return [self._renumbered(item, stored_names) for item in node]
        return node


def _merged(nodes: list[Any]) -> Any:
    """One structure for those of all the ranks, with a "ranks" node at each place where they differ."""
    first = nodes[0]
    if all(node == first for node in nodes):
        return first
    is_nested = isinstance(first, list) and any(isinstance(item, list | dict) for item in first)
    if is_nested and all(isinstance(node, list) and len(node) == len(first) for node in nodes):
        return [_merged(list(items)) for items in zip(*nodes, strict=True)]
    if all(isinstance(node, dict) and "dict" in node for node in nodes):
        tables = [{json.dumps(key): value for key, value in node["dict"]} for node in nodes]
        if all(table.keys() == tables[0].keys() for table in tables):
            return {
                "dict": [[json.loads(key), _merged([table[key] for table in tables])] for key in tables[0]]
            }
    return {"ranks": nodes}
