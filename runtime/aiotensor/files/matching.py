"""Pairs the trees of `into` and `like` with the stored one, and finds all that does not agree."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from aiotensor import trees
from aiotensor.files.entries import Mismatches
from aiotensor.files.formats.stored_tree import PerRank, StoredName, dotted
from aiotensor.files.live import LiveObject
from aiotensor.files.manifest import Manifest
from aiotensor.trees import TreePath

_OTHERWISE = "strict=False loads the rest"
_NEST = 'give it the shape of the saved tree, as in into={"model": model}'


class Node(NamedTuple):
    """A container, an array or a plain value in a tree. A live object's node holds its state."""

    path: TreePath
    place: TreePath  # the path, without the prefixes of torch.compile and DDP
    value: Any
    owner: LiveObject | None = None  # the one whose state this is, or is in

    @property
    def name(self) -> str:
        return dotted(self.place)

    @property
    def is_array(self) -> bool:
        return type(self.value) is StoredName or trees.is_array(self.value)

    @property
    def is_branch(self) -> bool:
        return trees.is_container(self.value) and len(self.value) > 0

    @property
    def is_live(self) -> bool:
        return self.owner is not None and self.owner.path == self.path


def nodes_of(operation: str, tree: Any, root: str) -> list[Node]:
    """Parents come before their children. This is where live objects are asked for their states."""

    def walk(path: TreePath, place: TreePath, value: Any, owner: LiveObject | None) -> Iterator[Node]:
        if trees.is_live(value):
            owner = LiveObject(path, value)
            value = owner.state
        yield Node(path, place, value, owner)
        if trees.is_container(value):
            trees.check_depth(operation, path, root)
            if isinstance(value, Mapping):
                children = zip(value, trees.plain_keys(value), value.values(), strict=True)
            else:
                children = zip(range(len(value)), range(len(value)), value, strict=True)
            for key, plain, child in children:
                yield from walk((*path, key), (*place, plain), child, owner)

    return list(walk((), (), tree, None))


class Matching:
    """What a load reads, and where it goes. What is wrong is added to `mismatches`.

    Attributes:
        parts: With `names`, the stored array or subtree under each.
        wanted: The names of the stored arrays to read.
        filled: The array of `into` that takes each of those, where one does.
        restored: The live objects, each with its stored state.
        models: The leaf of `like` for each stored array that has one.
    """

    def __init__(self, manifest: Manifest, names: list[str] | None, strict: bool, mismatches: Mismatches):
        self._manifest, self._strict, self._mismatches = manifest, strict, mismatches
        self._stored = nodes_of("load", manifest.outline, "the stored tree")
        self._leaves = [node for node in self._stored if not node.is_branch]
        self._arrays = {node.value.text: node for node in self._leaves if node.is_array}
        self.parts: dict[str, Any] | None = None
        self._chosen: set[TreePath] = set()
        if names is not None:
            self._choose(names)
        chosen = [node for node in self._leaves if self._is_chosen(node)]
        self.wanted = [node.value.text for node in chosen if node.is_array]
        self.filled: dict[str, Node] = {}
        self.restored: list[tuple[LiveObject, Any]] = []
        self.models: dict[str, Node] = {}
        if self._refuse_other_ranks(chosen):
            mismatches.raise_any()  # all that is under them would be reported as missing

    @cached_property
    def _at_place(self) -> dict[TreePath, Node]:
        return {node.place: node for node in self._stored}

    @cached_property
    def _named(self) -> dict[str, Node]:
        return {node.name: node for node in reversed(self._stored)}

    def _choose(self, names: list[str]) -> None:
        self.parts = {}
        for name in names:
            if name in self._manifest.stored_as and name not in self._arrays:  # another rank's
                self._arrays[name] = Node((name,), (name,), StoredName(name))
                self._leaves.append(self._arrays[name])
            if node := self._arrays.get(name) or self._named.get(name):
                self.parts[name] = node.value
                self._chosen.add(node.place)
            else:
                self._mismatches.add_missing("names", name)

    def _is_chosen(self, node: Node) -> bool:
        places = (node.place[:depth] for depth in range(len(node.place) + 1))
        return self.parts is None or not self._chosen.isdisjoint(places)

    def _refuse_other_ranks(self, leaves: list[Node]) -> bool:
        found = [node for node in leaves if type(node.value) is PerRank]
        if found:
            taken = {node.place[:1] for node in self._leaves if type(node.value) is PerRank}
            others = [node.name for node in self._stored if len(node.place) == 1 and node.place not in taken]
            self._mismatches.add(
                f"{_listed(found)} of {self._manifest.path} differed between the {found[0].value.world_size} "
                f"ranks that saved it, so only as many can load that. Leave it out with names={others!r:.300}"
            )
        return bool(found)

    def _counterpart(self, own: Node) -> Node | None:
        """The stored node at the same place, or else the one with the same dotted name."""
        return (
            self._at_place.get(own.place) or self._named.get(own.name) or self._arrays.get(dotted(own.path))
        )

    # into=

    def match_into(self, nodes: list[Node], identity_of: Callable[[Node], Hashable]) -> None:
        """`identity_of` is equal for tied arrays."""
        arrays = [node for node in nodes if node.is_array]
        strays = []
        for own in sorted(arrays, key=lambda node: node.place not in self._at_place):
            stored = self._counterpart(own)
            if (
                stored is None
                or not stored.is_array
                or self.filled.setdefault(stored.value.text, own) is not own
            ):
                strays.append(own)
        if arrays and not self.filled and not self._strict:
            self._mismatches.add_missing(_where(arrays[0]), arrays[0].name)  # and no other is there either
        for own in nodes:
            if own.is_live:
                self._match_live(own)
        if self._strict:
            matched = {identity_of(own) for own in self.filled.values()}
            for own in strays:  # one name of a tie is enough
                if identity_of(own) not in matched and self._is_chosen(own) and not _is_optimizers(own):
                    self._report_stray(own)
            for own in nodes:
                if own.path and not (own.is_array or own.is_live) and self._is_chosen(own):
                    self._check_value(own)
            self._check_nothing_is_left(nodes)
        self.filled = {name: self.filled[name] for name in self.wanted if name in self.filled}

    def _report_stray(self, own: Node) -> None:
        if (stored := self._counterpart(own)) is not None and stored.is_array:
            self._mismatches.add(f"{_where(own)}: another of into's arrays is also named {own.name!r}")
        else:
            self._mismatches.add_missing(_where(own), own.name)

    def _match_live(self, own: Node) -> None:
        assert own.owner is not None
        prefix = own.name + "." if own.path else ""
        if (stored := self._at_place.get(own.place)) is not None:
            inside = [node for node in self._leaves if node.place[: len(own.place)] == own.place]
            state = stored.value
        else:  # a file of dotted names has no subtrees
            inside = [node for node in self._leaves if node.name.startswith(prefix)]
            state = {node.name.removeprefix(prefix): node.value for node in inside}
        if any(map(self._is_chosen, inside)):
            self.restored.append((own.owner, state))
            if problem := own.owner.why_not(state):
                self._mismatches.add(f"{_where(own)}: {problem}")
            left_out = [node for node in inside if not self._is_chosen(node)]
            self._refuse_other_ranks(left_out)
            needed = [node for node in left_out if node.is_array and node.value.text not in self.filled]
            if needed and not own.owner.is_module:
                self._mismatches.add(f"{_where(own)} needs {_listed(needed)}, which names= leaves out")
        elif self.parts is None:
            if self._strict and own.value:
                self._mismatches.add(
                    f"{_where(own)}: {self._manifest.path} has no state for it, but has {self._top_level()}"
                )
        elif (
            inside and not any(node.is_array for node in inside) and self.parts.keys() <= self._arrays.keys()
        ):
            self._mismatches.add(
                f"names= lists only tensors, and {_where(own)} has none. To restore it, add {own.name!r} to "
                "names; or else take it out of into"
            )

    def _check_value(self, own: Node) -> None:
        stored = self._counterpart(own)
        if own.owner is not None:  # it is given the stored one, but a module insists on its keys
            if stored is None and own.owner.is_module and own.path[:-1] == own.owner.path:
                self._mismatches.add(f"{_where(own)} is not in {self._manifest.path}; {_OTHERWISE}")
        elif not own.is_branch and (stored is None or not _are_equal(own.value, stored.value)):
            theirs = (
                "nothing" if stored is None else "an array" if stored.is_array else f"{stored.value!r:.60}"
            )
            self._mismatches.add(
                f"{_where(own)} is {own.value!r:.60}, but the file has {theirs} there, and only arrays can "
                "be written in place. Pass the object itself, not its state_dict(), or take this from "
                "the result"
            )

    def _check_nothing_is_left(self, nodes: list[Node]) -> None:
        holders = [node for node in nodes if not node.is_array]
        at_place = {node.place: node for node in holders}
        named = {node.name: node for node in holders if node.place not in self._at_place}
        with_arrays = {node.place[:-1] for node in nodes if node.is_array}
        own_names = {node.name for node in holders}
        stored_as = self._manifest.stored_as
        taken = {stored_as[name] for name in self.filled}
        left: dict[TreePath, list[Node]] = {}
        for stored in filter(self._is_chosen, self._leaves):
            if stored_as[stored.value.text] in taken if stored.is_array else stored.name in own_names:
                continue
            holder = _holder_of(stored, at_place, named)
            if holder is not None and _must_have(holder, holder.place in with_arrays, stored):
                left.setdefault(holder.path, []).append(stored)
        for path, lacking in left.items():
            self._mismatches.add(
                f"{trees.spell_path(path, 'into')} has no place for {_listed(lacking)}, which the file has "
                f"there; {_OTHERWISE if self.filled else _NEST}"
            )

    def _top_level(self) -> str:
        return _listed([node for node in self._stored if len(node.place) == 1])

    # like=

    def match_like(self, nodes: list[Node]) -> None:
        for own in nodes:
            stored, where = self._counterpart(own), trees.spell_path(own.path, "like")
            if hasattr(own.value, "_fields") and stored is not None and self._is_chosen(stored):
                if not isinstance(stored.value, list | tuple) or len(stored.value) != len(own.value):
                    self._mismatches.add(
                        f"{where} has the fields {own.value._fields}, and the stored one others"
                    )
            elif own.is_array or hasattr(own.value, "sharding"):
                if stored is not None and stored.is_array:
                    self.models[stored.value.text] = own
                elif self._strict and self._is_chosen(own):
                    self._mismatches.add_missing(where, own.name)


def _holder_of(stored: Node, at_place: dict[TreePath, Node], named: dict[str, Node]) -> Node | None:
    """The innermost node of `into` that a stored leaf would be in."""
    name = stored.name
    while name := name.rpartition(".")[0]:
        if name in named:
            return named[name]
    places = (stored.place[:depth] for depth in range(len(stored.place), -1, -1))
    return next((at_place[place] for place in places if place in at_place), None)


def _must_have(holder: Node, holds_arrays: bool, stored: Node) -> bool:
    if holder.owner is None and holder.is_branch and not isinstance(holder.value, Mapping):
        return True  # a list has no keys to leave out
    if holder.owner is not None and holder.is_live and holder.owner.is_module:
        return True
    return holds_arrays and stored.is_array and not _is_optimizers(holder)


def _is_optimizers(node: Node) -> bool:
    """An optimizer makes its state as it goes, so it may have more or less than the file."""
    return node.owner is not None and node.owner.is_optimizer


def _are_equal(own: Any, stored: Any) -> bool:
    if trees.is_container(own):  # an empty one
        return trees.is_container(stored) and not stored
    return not trees.is_container(stored) and bool(own == stored or (own != own and stored != stored))


def _where(own: Node) -> str:
    return trees.spell_path(own.path, "into")


def _listed(nodes: list[Node]) -> str:
    names = ", ".join(f"{node.name!r:.200}" for node in nodes[:8])
    return names if len(nodes) <= 8 else f"{names} and {len(nodes) - 8} more"
