"""at.load and its kin: check the headers on a thread, ask for all the memory, then read."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeVar

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.reservation import Reservation
from aiotensor.arguments import Shape
from aiotensor.dtypes import DType, DTypeLike, as_dtype
from aiotensor.errors import OutOfMemoryError
from aiotensor.files.blocking import run_to_the_end
from aiotensor.files.manifest import Manifest, open_checkpoint, read_metadata
from aiotensor.files.plan import Plan, Request, is_floating
from aiotensor.files.transfer import Progress, Transfer
from aiotensor.interop.frameworks import FrameworkName, on_this_stream
from aiotensor.runtime import Runtime, check_runtime
from aiotensor.stores.paths import PathLike, StorageOptions, as_location
from aiotensor.stores.sources import ByteSource, Location, MemorySource
from aiotensor.stores.turns import taking_a_turn

Result = TypeVar("Result")


class TensorInfo(NamedTuple):
    """What `describe` says of a stored tensor."""

    shape: Shape
    dtype: DType


async def load(
    rt: Runtime,
    path: PathLike,
    *,
    names: Iterable[str] | None = None,
    on_device: bool = False,
    progress: Progress | None = None,
    into: Any = None,
    slices: Mapping[str, Any] | None = None,
    dtype: DTypeLike = None,
    framework: FrameworkName | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Load a .npy, .npz or .safetensors file, or a sharded checkpoint, from a path or a URL.

    Example:
        state = await at.load(rt, "run.safetensors", into={"model": model.state_dict()}, framework="torch")
        optimizer.load_state_dict(state["optimizer"])

    Args:
        path: A file, an index or a folder. A URL starts with s3://, gs://, az://, http:// or https://.
        names: Read only these tensors, and return them as a flat dict. `describe` lists the names.
        on_device: Put new tensors on the device, with no host copy.
        progress: Called on this loop with the bytes done and the bytes in all.
        into: A tree of arrays to fill in place, converting to their dtypes. Every name and shape is checked
            before any is written. Do not use them until the load has ended. If it fails or is cancelled
            after that, they hold a mixture of old and new values.
        slices: For some names, the part to read, such as `np.s_[:, :512]`. Only that part takes memory.
        dtype: Convert floating-point tensors to this, except those that go to `into`.
        framework: Give "numpy", "torch", "jax" or "cupy" arrays in place of new Tensors.
        storage_options: For a URL, keyword arguments of `obstore.store.from_url`.

    Returns:
        The tree that `save` was given, with the arrays of `into` in their places. Other files give a dict,
        and .npy one tensor. All are ready, and do not depend on the file. Cancelling stops the reads, and
        the memory comes back as soon as those in flight have ended.

    Raises:
        FormatError: The file is damaged, is of another kind, or changed while it was read.
        ValueError: Names or shapes do not match the file. The message lists them all.
        OSError: The file or the server cannot be read.
    """
    engine = _engine_of("load", rt)
    request = _as_request("load", names, on_device, into, slices, dtype, framework)
    if progress is not None and (not callable(progress) or inspect.iscoroutinefunction(progress)):
        raise TypeError(f"load: progress must be a plain function of (done, total), got {progress!r}")
    location = as_location("load", path, storage_options)
    async with taking_a_turn(location, engine) as threads:
        return await _load(engine, functools.partial(open_checkpoint, location), request, threads, progress)


def load_blocking(
    rt: Runtime,
    path: PathLike,
    *,
    names: Iterable[str] | None = None,
    on_device: bool = False,
    progress: Progress | None = None,
    into: Any = None,
    slices: Mapping[str, Any] | None = None,
    dtype: DTypeLike = None,
    framework: FrameworkName | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """`load` for plain code: it blocks this thread, and returns the same. Ctrl-C cancels the load.

    It also works where a loop is running already, as in a notebook. `progress` is then called on
    another thread.
    """
    framework = on_this_stream("load", _engine_of("load", rt), framework)
    loading = functools.partial(
        load, rt, path, names=names, on_device=on_device, progress=progress, into=into, slices=slices,
        dtype=dtype, framework=framework, storage_options=storage_options,
    )  # fmt: skip
    return run_to_the_end(loading)


async def loads(
    rt: Runtime,
    data: Any,
    *,
    names: Iterable[str] | None = None,
    on_device: bool = False,
    into: Any = None,
    slices: Mapping[str, Any] | None = None,
    dtype: DTypeLike = None,
    framework: FrameworkName | None = None,
) -> Any:
    """`load`, from the bytes of a safetensors or .npy file, such as `dumps` gives.

    The bytes may come from anyone. Nothing is unpickled, and a header that claims more than they hold is a
    FormatError before any tensor is made. The result is a copy, so `data` is yours again once this returns.

    Example:
        inputs = await at.loads(rt, await request.body(), framework="torch")
    """
    engine = _engine_of("loads", rt)
    request = _as_request("loads", names, on_device, into, slices, dtype, framework)
    try:
        source = MemorySource("the data", memoryview(data).cast("B"))
    except TypeError:
        hint = "; at.load takes a path" if isinstance(data, str) else ""
        raise TypeError(
            f"loads: data must be bytes or another contiguous buffer, got {type(data).__name__}{hint}"
        ) from None
    return await _load(engine, lambda: source, request, None, None)


async def describe(path: PathLike, *, storage_options: StorageOptions = None) -> dict[str, TensorInfo]:
    """The `.shape` and `.dtype` under each name of a checkpoint, from its headers alone.

    These are the names that `load` takes in `names` and `slices`. The one tensor of a .npy file is named "".
    """
    return await _look_at(as_location("describe", path, storage_options), _describe)


async def load_metadata(path: PathLike, *, storage_options: StorageOptions = None) -> dict[str, Any]:
    """The metadata of a .safetensors file, or of a sharded checkpoint's index. No tensor is read."""
    return await _look_at(as_location("load_metadata", path, storage_options), read_metadata)


def _describe(source: ByteSource) -> dict[str, TensorInfo]:
    manifest = Manifest(source, needs_tree=False)
    entries = manifest.entries(list(manifest.stored_as))
    return {name: TensorInfo(entry.shape, entry.dtype) for name, entry in entries.items()}


async def _look_at(location: Location, read: Callable[[ByteSource], Result]) -> Result:
    def open_and_read() -> Result:
        with contextlib.closing(open_checkpoint(location)) as source:
            return read(source)

    async with taking_a_turn(location, None) as threads:
        return await asyncio.get_running_loop().run_in_executor(threads, open_and_read)


def _engine_of(operation: str, rt: Runtime) -> Engine:
    check_runtime(operation, rt)
    rt._engine.check_open(operation.encode())
    return rt._engine


def _as_request(
    operation: str, names: Any, on_device: bool, into: Any, slices: Any, dtype: DTypeLike, framework: Any
) -> Request:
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
    return Request(operation, names, bool(on_device), into, dict(slices or {}), dtype, framework)


async def _load(
    engine: Engine,
    open_source: Callable[[], ByteSource],
    request: Request,
    threads: Executor | None,
    progress: Progress | None,
) -> Any:
    loop = asyncio.get_running_loop()
    framework = on_this_stream(request.operation, engine, request.framework)
    request = dataclasses.replace(request, framework=framework)
    source, plan, result = await loop.run_in_executor(threads, _prepare, engine, open_source, request)
    try:
        await _reserve(engine, plan, source.path)
        await Transfer(engine, plan, threads, progress).run()
        return result if request.framework is None else await loop.run_in_executor(threads, plan.result)
    except BaseException:
        for view in plan.new_views:  # the traceback would keep them
            view.free(None)
        raise
    finally:
        source.close()


def _prepare(
    engine: Engine, open_source: Callable[[], ByteSource], request: Request
) -> tuple[ByteSource, Plan, Any]:
    """All that can be done before there is memory, and takes time in proportion to the number of tensors."""
    source = open_source()
    try:
        plan = Plan(engine, source, request)
        return source, plan, plan.result() if request.framework is None else None
    except BaseException:
        source.close()  # the traceback would keep it open
        raise


async def _reserve(engine: Engine, plan: Plan, path: str) -> None:
    # All at once: two loads that each took half of the room would wait for each other.
    try:
        reservation = Reservation(engine, plan.new_views)
        try:
            await reservation.granted
        finally:
            reservation.withdraw()
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error}, or load less of {path} with names= or slices=") from None
