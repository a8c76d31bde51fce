"""at.save and at.dumps: check the tree, copy what cannot be held still, and queue the writing."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from aiotensor import running, trees
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor.events import After, WaitEvent
from aiotensor.files import commits
from aiotensor.files.at_exit import finished_at_exit
from aiotensor.files.contents import Contents, Layout
from aiotensor.files.formats import sharded_index, table
from aiotensor.runtime import Runtime
from aiotensor.stores.local import LocalPath
from aiotensor.stores.paths import PathLike, StorageOptions, as_location
from aiotensor.stores.remote import Url
from aiotensor.stores.save_order import OrderedCommit
from aiotensor.stores.sources import Location, PendingWrite, write_now
from aiotensor.system_limits import as_limit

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

    Example:
        saved = at.save("run.safetensors", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        train_step(batch)
        saved.wait()

    Args:
        path: A .safetensors file, a .npy file for one array, or a folder with `max_shard_size`. It may be
            an s3://, gs:// or az:// URL.
        data: An array, or dicts, lists and tuples of arrays, None, bool, int, float and str. An array is a
            Tensor or any NumPy or DLPack array.
        metadata: Strings that `load_metadata` gives back.
        after: Events that the writing waits for. The copy does not.
        max_shard_size: Bytes, or text such as "5GB". Writes shards and an index, as `from_pretrained` reads.
        rt: The runtime that copies and writes. By default that of the Tensors, or else a private one.
        storage_options: For a URL, keyword arguments of `obstore.store.from_url`.

    Returns:
        An event that ends when the checkpoint is stored. Cancelling the wait does not stop the save, and
        closing the runtime waits for it.

    Raises:
        TypeError: A leaf is of another kind, since nothing is pickled. The message gives its path.
    """
    location = as_location("save", path, storage_options)
    if isinstance(location, Url) and location.is_web:
        raise ValueError(f"save: {location.name} can only be read; save to an s3://, gs:// or az:// URL")
    format = table.SAFETENSORS if max_shard_size is not None else _format_for(location, data, metadata)
    contents = Contents("save", data, metadata, rt)
    writes = OpBuilder(contents.engine, b"save", after)
    if max_shard_size is not None:
        saved = _save_shards(location, contents, writes, _as_shard_size(max_shard_size))
    elif format is table.NPY:
        saved = _save_file(location, contents, writes, contents.as_npy())
    else:
        layout = contents.as_safetensors(list(contents.sizes()), contents.metadata)
        saved = _save_file(location, contents, writes, layout)
    for copied in contents.borrowing:
        copied.wait()
    return saved


async def dumps(tree: Any, *, metadata: Mapping[str, str] | None = None) -> bytes:
    """The safetensors file that `save` would write, as bytes of your own. `loads` reads them.

    They are a copy, so a socket may keep them for as long as it needs. Do not change other libraries' arrays
    until this has returned.

    Example:
        writer.write(await at.dumps({"logits": logits, "model": "v2"}))
    """
    contents = Contents("dumps", tree, metadata, None)
    data, copies = contents.serialise(contents.as_safetensors(list(contents.sizes()), contents.metadata))
    await OpBuilder(contents.engine, b"dumps", copies).submit(None)
    return data


def _format_for(location: Location, data: Any, metadata: Mapping[str, str] | None) -> table.Format:
    format, name = table.format_named(location.name), location.name
    if format is not table.NPY and format is not table.SAFETENSORS:
        raise ValueError(
            f"save: the name must end in .npy or .safetensors, or be a folder's with max_shard_size=; "
            f"got {name}"
        )
    if format is table.NPY and not trees.is_array(data):
        raise TypeError(
            f"save: {name} can hold one tensor; save a {type(data).__name__} to a .safetensors file"
        )
    if format is table.NPY and metadata is not None:
        raise ValueError(f"save: {name} cannot hold metadata; a .safetensors file can")
    return format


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


def _save_file(location: Location, contents: Contents, writes: OpBuilder, layout: Layout) -> WaitEvent[None]:
    [file], prepared = _prepare(contents, writes, {location: layout})
    commit = OrderedCommit(location, functools.partial(write_now, file), file.discard)
    return _queue_commit(contents, commit, prepared)


def _save_shards(folder: Location, contents: Contents, writes: OpBuilder, most_bytes: int) -> WaitEvent[None]:
    sizes = contents.sizes()
    groups = _split(sizes, most_bytes)
    token = os.urandom(6).hex()
    layouts = {
        f"model-{token}-{number:05}-of-{len(groups):05}.safetensors": contents.as_safetensors(
            names, _SHARD_METADATA
        )
        for number, names in enumerate(groups, 1)
    }
    shard_of = {name: shard for shard, names in zip(layouts, groups, strict=True) for name in names}
    index = sharded_index.encode_index(
        shard_of, {"total_size": sum(sizes.values()), **(contents.metadata or {})}
    )
    folder = folder.resolved()  # the working directory may change meanwhile
    if isinstance(folder, LocalPath):
        os.makedirs(folder.name, exist_ok=True)
    shards, prepared = _prepare(contents, writes, {folder.inside(name): layouts[name] for name in layouts})

    def discard() -> None:
        for shard in shards:
            shard.discard()

    commit = functools.partial(
        commits.replace_checkpoint, folder, dict(zip(layouts, shards, strict=True)), index
    )
    return _queue_commit(contents, OrderedCommit(folder, commit, discard), prepared)


def _queue_commit(contents: Contents, commit: OrderedCommit, prepared: After) -> WaitEvent[None]:
    finished_at_exit(contents.engine, commit)
    commit.ended = running.run(contents.engine, commit, name=b"save", after=prepared)
    return commit.ended


def _split(sizes: dict[str, int], most_bytes: int) -> list[list[str]]:
    """Names in their order, in groups that stay within `most_bytes` unless one array alone is larger."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, nbytes in sizes.items():
        if groups[-1] and filled + nbytes > most_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += nbytes
    return groups


def _prepare(
    contents: Contents, writes: OpBuilder, layouts: Mapping[Location, Layout]
) -> tuple[list[PendingWrite], list[WaitEvent[None]]]:
    """Queue the making of each file: on disk under a temporary name, or in memory for an upload."""
    files: list[PendingWrite] = []
    events = []
    for location, layout in layouts.items():
        if isinstance(location, LocalPath):
            files.append(file := location.pending_write(layout.header))
            contents.add_writes(writes, file, layout)
        else:  # a Tensor is copied too, or its next write would wait for the network
            data, copies = contents.serialise(layout)
            files.append(location.pending_write(data))
            events += copies
    return files, [*events, writes.submit(None)]
