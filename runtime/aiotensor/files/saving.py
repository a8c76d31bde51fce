"""at.save and at.dumps: check the tree, copy what cannot be held still, and queue the writing."""

import os
import re
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any

from aiotensor import trees
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor.events import After, WaitEvent
from aiotensor.files import commits
from aiotensor.files.contents import FileLayout, SavedTree
from aiotensor.files.formats import sharded_index, table
from aiotensor.files.ranks import JointSave
from aiotensor.interop.torch_distributed import Meeting
from aiotensor.runtime import Runtime
from aiotensor.stores.local import LocalPath
from aiotensor.stores.paths import PathLike, StorageOptions, as_location
from aiotensor.stores.remote import Url
from aiotensor.stores.save_order import OrderedSave
from aiotensor.stores.sources import Location
from aiotensor.system_limits import as_limit

_FILE_ENDING = re.compile(r"\.[a-z][a-z0-9]*\Z", re.IGNORECASE)
_SHARD_METADATA = {"format": "pt"}  # transformers refuses a shard whose metadata does not say so


def save(
    path: PathLike,
    data: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    after: After = None,
    max_shard_size: int | str | None = None,
    rt: Runtime | None = None,
    storage_options: StorageOptions = None,
) -> WaitEvent[None]:
    """Save a tree as it is at this call, in the background. Training may go on as soon as this returns.

    Other libraries' arrays are copied before it returns; it waits for that copy, and never for memory.
    Tensors are not copied: later writes to them wait until they have been read. The old checkpoint is
    replaced in one step, once the new one is stored, so after a failure or a kill it is whole.

    If the tree has DTensors, every rank must make this call, with one folder, and writes its own shards.

    Example:
        saved = at.save("checkpoint", {"model": model, "optimizer": optimizer, "step": step})
        train_step(batch)
        saved.wait()

    Args:
        path: A folder, a .safetensors file, or a .npy file for one array. It may be an s3://, gs:// or az://
            URL.
        data: An array, or dicts, lists and tuples of arrays, None, bool, int, float, str and objects with
            `state_dict` and `load_state_dict`. An array is a Tensor or any NumPy or DLPack array.
        metadata: Strings that `load_metadata` gives back.
        after: Events that the writing waits for. The copy does not.
        max_shard_size: Bytes, or text such as "5GB". The most that one file of a folder holds.
        rt: The runtime that copies and writes. By default that of the Tensors, or else a private one.
        storage_options: For a URL, keyword arguments of `obstore.store.from_url`.

    Returns:
        An event that ends when the checkpoint is stored. Cancelling the wait does not stop the save, and
        exit waits for it, as does closing the runtime that writes it.

    Raises:
        TypeError: A leaf is of another kind, since nothing is pickled. The message gives its path.
    """
    location = as_location("save", path, storage_options)
    if isinstance(location, Url) and location.is_web:
        raise ValueError(f"save: {location.name} can only be read; save to an s3://, gs:// or az:// URL")
    format = None if max_shard_size is not None else _format_for(location, data, metadata)
    most_bytes = None if max_shard_size is None else _as_shard_size(max_shard_size)
    gates = _as_gates(after)
    tree = SavedTree("save", data, metadata, rt, in_folder=format is None)
    if format is None:
        return (_save_jointly if tree.shards else _save_shards)(location.resolved(), tree, gates, most_bytes)
    layout = tree.as_npy() if format is table.NPY else tree.as_safetensors(list(tree.sizes()), tree.metadata)
    return _save_file(location, tree, gates, layout)


def dumps(tree: Any, *, metadata: Mapping[str, str] | None = None) -> Coroutine[Any, Any, bytes]:
    """The safetensors file that `save` would write, as bytes of your own. Await it. `loads` reads them.

    They hold the tree as it is at this call, and are a copy, so a socket may keep them for as long as it
    needs. Other libraries' arrays are copied before the call returns.

    Example:
        writer.write(await at.dumps({"logits": logits, "model": "v2"}))
    """
    saved = SavedTree("dumps", tree, metadata, None)
    data, copies = saved.serialise(saved.as_safetensors(list(saved.sizes()), saved.metadata))
    return _result_of(OpBuilder(saved.engine, b"dumps", copies).submit(data))


async def _result_of(event: WaitEvent[bytes]) -> bytes:
    return await event


def _format_for(location: Location, data: Any, metadata: Mapping[str, str] | None) -> table.Format | None:
    """None for a folder."""
    format, name = table.format_named(location.name), location.name
    if format is not table.NPY and format is not table.SAFETENSORS:
        if not _FILE_ENDING.search(name) or (isinstance(location, LocalPath) and os.path.isdir(name)):
            return None
        raise ValueError(
            f"save: a file's name must end in .npy or .safetensors, and a folder's in /; got {name}"
        )
    if format is table.NPY and not trees.is_array(data):
        raise TypeError(
            f"save: {name} can hold one tensor; save a {type(data).__name__} to a .safetensors file"
        )
    if format is table.NPY and metadata is not None:
        raise ValueError(f"save: {name} cannot hold metadata; a .safetensors file can")
    return format


def _as_gates(after: Any) -> list[WaitEvent[Any]]:
    is_several = isinstance(after, Iterable) and not hasattr(after, "__await__")
    gates = list(after) if is_several else [] if after is None else [after]
    for gate in gates:
        if not isinstance(gate, WaitEvent):
            raise TypeError(f"save: after= takes a WaitEvent or several, got {type(gate).__name__}")
    return gates


def _as_shard_size(given: int | str) -> int:
    try:
        nbytes = as_limit("max_shard_size", given)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"save: max_shard_size must be bytes, or text like '5GB' or '512MiB', got {given!r:.100}"
        ) from None
    if not nbytes:
        raise ValueError("save: max_shard_size must be at least 1 byte")
    return nbytes


def _save_file(
    location: Location, tree: SavedTree, gates: list[WaitEvent[Any]], layout: FileLayout
) -> WaitEvent[None]:
    folder = os.path.dirname(location.identity.path) if isinstance(location, LocalPath) else None
    if folder is not None and not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    place = OrderedSave(
        location, replaces_folder=os.path.basename(location.name) == sharded_index.SINGLE_NAME
    )
    # A copy that waits for a load stays out of the pool, whose memory that load may need.
    [file], queued = tree.begin_files({location: layout}, gates, not place.earlier_loads)
    return place.submit(tree.engine, commits.NewFile(file, folder), gates, queued)


def _save_shards(
    folder: Location, tree: SavedTree, gates: list[WaitEvent[Any]], most_bytes: int | None
) -> WaitEvent[None]:
    sizes = tree.sizes()
    groups = sharded_index.split(sizes, most_bytes)
    shards = dict(zip(commits.new_shard_names(len(groups)), groups, strict=True))
    layouts = {folder.inside(shard): tree.as_safetensors(shards[shard], _SHARD_METADATA) for shard in shards}
    shard_of = {name: shard for shard, names in shards.items() for name in names}
    index = sharded_index.encode_index(
        {"total_size": sum(sizes.values()), **(tree.metadata or {})}, weight_map=shard_of
    )
    mode_from = commits.prepare_folder(folder)
    place = OrderedSave(folder)
    files, queued = tree.begin_files(layouts, gates, not place.earlier_loads, mode_from)
    checkpoint = commits.NewCheckpoint(folder, dict(zip(shards, files, strict=True)), index, mode_from)
    return place.submit(tree.engine, checkpoint, gates, queued)


def _save_jointly(
    folder: Location, tree: SavedTree, gates: list[WaitEvent[Any]], most_bytes: int | None
) -> WaitEvent[None]:
    meeting = Meeting()
    try:
        place = OrderedSave(folder)
        copies, queued = tree.copy_all(not place.earlier_loads)
        joint = JointSave(meeting, folder, tree, copies, most_bytes)
        return place.submit(tree.engine, joint, gates, queued, joint.prepare)
    except BaseException as error:
        meeting.fail(error)
        raise
