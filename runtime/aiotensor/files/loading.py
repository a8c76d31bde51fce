"""at.load and its kin: check the arguments, take a place in the order, and start the load."""

import inspect
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, NamedTuple

from aiotensor.arguments import Shape
from aiotensor.dtypes import DType, DTypeLike, as_dtype
from aiotensor.files.background import Progress
from aiotensor.files.manifest import Manifest, read_metadata
from aiotensor.files.matching import nodes_of
from aiotensor.files.plan import LoadRequest
from aiotensor.files.reads import is_floating
from aiotensor.files.stages import begin_load, begin_look
from aiotensor.interop.frameworks import FrameworkName, on_this_stream
from aiotensor.interop.torch_distributed import rank_and_world_size
from aiotensor.runtime import Runtime, check_runtime
from aiotensor.stores.paths import PathLike, StorageOptions, as_location
from aiotensor.stores.sources import ByteSource, MemorySource


class TensorInfo(NamedTuple):
    """What `describe` says of a stored tensor."""

    shape: Shape
    dtype: DType


def load(
    rt: Runtime,
    path: PathLike,
    *,
    names: Iterable[str] | None = None,
    on_device: bool = False,
    progress: Progress | None = None,
    into: Any = None,
    strict: bool = True,
    like: Any = None,
    slices: Mapping[str, Any] | None = None,
    dtype: DTypeLike = None,
    framework: FrameworkName | None = None,
    mapped: bool = False,
    storage_options: StorageOptions = None,
) -> Coroutine[Any, Any, Any]:
    """Load a .npy, .npz or .safetensors file, or a folder's checkpoint, from a path or a URL. Await it.

    The load begins at this call, after this process's earlier saves to that path.

    Example:
        state = await at.load(rt, "checkpoint", into={"model": model, "optimizer": optimizer})
        step = state["step"]

    Args:
        path: A file, an index or a folder. A URL starts with s3://, gs://, az://, http:// or https://.
        names: Read only these tensors or subtrees, and return them as a flat dict. `describe` lists the
            tensors.
        on_device: Put new tensors on the device, with no host copy.
        progress: Called on this loop with the bytes done and the bytes in all.
        into: A tree of arrays to fill in place, and of objects with `state_dict` and `load_state_dict` to
            restore. Do not use them until the load has ended. A DTensor gets its own part.
        strict: False lets `into` and the file each have what the other lacks.
        like: A tree whose containers' classes, and whose JAX arrays' shardings, the result takes.
        slices: For some names, the part to read, such as `np.s_[:, :512]`. Only that part takes memory.
        dtype: Convert floating-point tensors to this, except those that go to `into`.
        framework: Give "numpy", "torch", "jax" or "cupy" arrays in place of new Tensors.
        mapped: Give read-only tensors on the file's own pages, which all processes share.
        storage_options: For a URL, keyword arguments of `obstore.store.from_url`.

    Returns:
        The tree that `save` was given, with the arrays of `into` in their places. Other files give a dict,
        and .npy one tensor. Cancelling stops the reads and gives the memory back. But once `into` has been
        written to, the load runs to its end before the cancellation is raised.

    Raises:
        FormatError: The file is damaged, is of another kind, or changed while it was read.
        ValueError: `into` does not match the file, or a value does not fit its new dtype. Nothing has been
            written.
        OSError: The file or the server cannot be read.
    """
    request = _as_request("load", rt, names, on_device, into, strict, like, slices, dtype, framework, mapped)
    return begin_load(request, as_location("load", path, storage_options), _as_progress(progress)).awaitable()


def load_blocking(
    rt: Runtime,
    path: PathLike,
    *,
    names: Iterable[str] | None = None,
    on_device: bool = False,
    progress: Progress | None = None,
    into: Any = None,
    strict: bool = True,
    like: Any = None,
    slices: Mapping[str, Any] | None = None,
    dtype: DTypeLike = None,
    framework: FrameworkName | None = None,
    mapped: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """`load` for plain code: it blocks this thread, and returns the same. Ctrl-C cancels the load.

    It also works where a loop is running already, as in a notebook.
    """
    request = _as_request("load", rt, names, on_device, into, strict, like, slices, dtype, framework, mapped)
    return begin_load(request, as_location("load", path, storage_options), _as_progress(progress)).wait()


def loads(
    rt: Runtime,
    data: Any,
    *,
    names: Iterable[str] | None = None,
    on_device: bool = False,
    into: Any = None,
    strict: bool = True,
    like: Any = None,
    slices: Mapping[str, Any] | None = None,
    dtype: DTypeLike = None,
    framework: FrameworkName | None = None,
) -> Coroutine[Any, Any, Any]:
    """`load`, from the bytes of a safetensors or .npy file, such as `dumps` gives.

    The bytes may come from anyone. Nothing is unpickled, and a header that claims more than they hold is a
    FormatError before any tensor is made. A buffer that can change is copied before this call returns.

    Example:
        inputs = await at.loads(rt, await request.body(), framework="torch")
    """
    request = _as_request("loads", rt, names, on_device, into, strict, like, slices, dtype, framework, False)
    try:
        buffer = memoryview(data).cast("B")
    except TypeError:
        hint = "; at.load takes a path" if isinstance(data, str) else ""
        raise TypeError(
            f"loads: data must be bytes or another contiguous buffer, got {type(data).__name__}{hint}"
        ) from None
    source = MemorySource("the data", buffer if isinstance(buffer.obj, bytes) else buffer.tobytes())
    return begin_load(request, source, None).awaitable()


def describe(
    path: PathLike, *, storage_options: StorageOptions = None
) -> Coroutine[Any, Any, dict[str, TensorInfo]]:
    """The `.shape` and `.dtype` under each name of a checkpoint, from its headers alone.

    These are the names that `load` takes in `names` and `slices`. The one tensor of a .npy file is named "".
    """
    return begin_look(as_location("describe", path, storage_options), _describe).awaitable()


def load_metadata(
    path: PathLike, *, storage_options: StorageOptions = None
) -> Coroutine[Any, Any, dict[str, Any]]:
    """The metadata of a .safetensors file, or of a sharded checkpoint's index. No tensor is read."""
    return begin_look(as_location("load_metadata", path, storage_options), read_metadata).awaitable()


def _describe(source: ByteSource) -> dict[str, TensorInfo]:
    manifest = Manifest(source, needs_tree=False)
    entries = manifest.entries(list(manifest.stored_as))
    return {name: TensorInfo(entry.shape, entry.dtype) for name, entry in entries.items()}


def files_holding(path: PathLike, names: list[str]) -> Coroutine[Any, Any, set[str]]:
    """The paths of the files in which a checkpoint has those tensors."""

    def look(source: ByteSource) -> set[str]:
        return {entry.source.path for entry in Manifest(source, needs_tree=False).entries(names).values()}

    return begin_look(as_location("load", path, None), look).awaitable()


def _as_progress(progress: Progress | None) -> Progress | None:
    if progress is not None and (not callable(progress) or inspect.iscoroutinefunction(progress)):
        raise TypeError(f"load: progress must be a plain function of (done, total), got {progress!r}")
    return progress


def _as_request(
    operation: str,
    rt: Runtime,
    names: Any,
    on_device: bool,
    into: Any,
    strict: bool,
    like: Any,
    slices: Any,
    dtype: DTypeLike,
    framework: Any,
    mapped: bool,
) -> LoadRequest:
    check_runtime(operation, rt)
    rt._engine.check_open(operation.encode())
    if names is not None:
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
        if not all(isinstance(name, str) for name in listed):
            raise TypeError(f"{operation}: names must be a list of strings, got {names!r:.200}")
        names = list(dict.fromkeys(listed))
    if slices is not None and not (isinstance(slices, Mapping) and all(isinstance(n, str) for n in slices)):
        raise TypeError(f"{operation}: slices must be like {{'name': np.s_[:, :8]}}, got {slices!r:.200}")
    if isinstance(into, str | int | float):
        raise TypeError(f"{operation}: into must be an array or a tree of them, got {into!r:.200}")
    if dtype is not None and not is_floating(dtype := as_dtype(operation, dtype)):
        raise TypeError(f"{operation}: dtype converts floating-point tensors, so it must be one; got {dtype}")
    if mapped and (on_device or into is not None):
        raise ValueError(
            f"{operation}: mapped=True gives new tensors on the host, so it takes no into or on_device"
        )
    return LoadRequest(
        operation=operation,
        engine=rt._engine,
        names=names,
        on_device=bool(on_device),
        into=[] if into is None else nodes_of(operation, into, "into"),
        strict=bool(strict),
        like=[] if like is None else nodes_of(operation, like, "like"),
        slices=dict(slices or {}),
        dtype=dtype,
        framework=on_this_stream(operation, rt._engine, framework),
        mapped=bool(mapped),
        rank_and_world_size=rank_and_world_size(),
    )
