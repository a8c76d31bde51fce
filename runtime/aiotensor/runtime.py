"""Runtime: one device, its pools and its scheduler."""

import asyncio
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from aiotensor import exiting, running, snapshots  # noqa: F401 (importing `exiting` installs it)
from aiotensor._native.aio.watchdog import watch_loop
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.function_threads import dismiss_idle_threads
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor._native.core.threads import join_finished
from aiotensor.arguments import ShapeLike, as_integer, as_shape
from aiotensor.array_sources import copy_at_call
from aiotensor.backends import Device, open_backend
from aiotensor.cancellation import finish, finish_if_cancelled
from aiotensor.copying import concatenate
from aiotensor.dtypes import DTypeLike, as_dtype
from aiotensor.events import After, UserEvent, WaitEvent
from aiotensor.interop import imports, streams
from aiotensor.interop.frameworks import FrameworkName
from aiotensor.stats import PoolStats, Stats
from aiotensor.system_limits import as_limit, usable_cores, usable_memory
from aiotensor.tensor import Tensor
from aiotensor.trace import Trace

if TYPE_CHECKING:
    from aiotensor.batches.conversions.base import ConvertArgument

_MOST_DEFAULT_WORKERS = 16  # memory bandwidth runs out before the cores of a large machine do
_MOST_WORKERS = 1024


def _as_timeout(given: float | None) -> float:
    if given is None:
        return -1
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"Runtime: memory_timeout must be seconds or None, got {given!r}")
    if not given >= 0:
        raise ValueError(f"Runtime: memory_timeout must be at least 0, got {given}")
    return float(given)


class Runtime:
    """Makes tensors and runs the operations on them, for the host and one device.

    Every call queues an operation and returns at once. Await the result, or call its `.wait()` in plain
    code. A runtime may be used from any thread and any event loop. Close it with `with` or `async with`.

    Args:
        device: "cpu", "cuda:N", "opencl:N", "emulated" (a second memory on the host, for tests), or
            "auto" for a GPU if there is one. `python -m aiotensor` lists this machine's.
        host_limit: The most host memory that tensors may use, in bytes or as text such as "512MiB".
            None is what the machine gives. At the limit, an operation waits for memory to come back.
        device_limit: The same for device memory.
        memory_timeout: An operation that waits for memory fails with OutOfMemoryError after this many
            seconds in which none came back. None waits for ever.
        workers: The most native threads that copy and convert at once. None is one for each core, to 16.

    Example:
        async with at.Runtime(device_limit="1GiB") as rt:
            t = rt.tensor([[1, 2], [3, 4]], on_device=True)
            t[0].fill(0)
            print(await t.numpy())
    """

    def __init__(
        self,
        device: str | Device = "auto",
        *,
        host_limit: int | str | None = None,
        device_limit: int | str | None = None,
        memory_timeout: float | None = 60,
        workers: int | None = None,
    ) -> None:
        host_bytes = as_limit("host_limit", host_limit)
        device_bytes = as_limit("device_limit", device_limit)
        timeout = _as_timeout(memory_timeout)
        cores = usable_cores()
        if workers is None:
            workers = min(cores, _MOST_DEFAULT_WORKERS)
        elif as_integer("Runtime", "workers", workers, least=1) > _MOST_WORKERS:
            raise ValueError(f"Runtime: workers must be at most {_MOST_WORKERS}, got {workers}")
        self._engine = Engine(
            open_backend(device), usable_memory(), host_bytes, device_bytes, timeout, workers, cores > 1
        )
        watch_loop(asyncio._get_running_loop())

    @property
    def device(self) -> str:
        """The device's name, such as "cpu" or "cuda:0"."""
        return self._engine.name

    @property
    def workers(self) -> int:
        """The most native threads that work on one kind of job. They start when there is work for them."""
        return self._engine.workers

    # Making tensors

    def _allocate(self, operation: str, shape: ShapeLike, dtype: DTypeLike, on_device: bool) -> View:
        dtype = as_dtype(operation, dtype)
        return allocate(self._engine, as_shape(operation, shape, dtype.itemsize), dtype, on_device)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float32", *, on_device: bool = False) -> Tensor:
        """A tensor of arbitrary values, which takes no memory until it is used."""
        return Tensor(self._allocate("empty", shape, dtype, on_device))

    def zeros(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", *, on_device: bool = False, after: After = None
    ) -> Tensor:
        """A tensor of zeros.

        Args:
            shape: An integer or a sequence of them.
            dtype: In NumPy's, PyTorch's or JAX's spelling.
            on_device: Place the tensor on the device, with no host copy.
            after: A WaitEvent, or several, that must end first.
        """
        view = self._allocate("zeros", shape, dtype, on_device)
        op = OpBuilder(self._engine, b"zeros", after)
        op.fill(view, b"\0")
        op.submit(None)
        return Tensor(view)

    def full(
        self,
        shape: ShapeLike,
        value: Any,
        dtype: DTypeLike = "float32",
        *,
        on_device: bool = False,
        after: After = None,
    ) -> Tensor:
        """A tensor with `value` in every element. The other arguments are those of `zeros`."""
        view = self._allocate("full", shape, dtype, on_device)
        op = OpBuilder(self._engine, b"full", after)
        op.fill(view, imports.as_element("full", value, view.dtype))
        op.submit(None)
        return Tensor(view)

    def tensor(
        self, data: Any, dtype: DTypeLike = None, *, on_device: bool = False, after: After = None
    ) -> Tensor:
        """Queue a copy of `data`, with the values that it has now.

        An array that can be written is read before this returns, so it may be refilled at once. To leave the
        event loop free during a large copy, pass `rt.wrap(array)`, which is read in the background.

        Args:
            data: A Tensor, any library's array in any layout, a buffer, a nested list or a number.
            dtype: Converts as `ndarray.astype` does. None keeps the dtype of `data`.
            on_device: Place the tensor on the device, with no host copy.
            after: A WaitEvent, or several, that must end first.

        Returns:
            The new tensor, at once. Later operations on it wait for the copy by themselves.
        """
        dtype = None if dtype is None else as_dtype("tensor", dtype)
        source = imports.as_source("tensor", self._engine, data, dtype)
        view = self._allocate("tensor", source.shape, source.dtype if dtype is None else dtype, on_device)
        copy_at_call(view, b"tensor", after, [data], [source], lambda op, s: op.copy(view, s[0]), None)
        return Tensor(view)

    def stack(
        self,
        samples: Iterable[Any],
        *,
        convert: "ConvertArgument" = None,
        pad_value: Any = None,
        on_device: bool = False,
        after: After = None,
    ) -> Any:
        """One batch of samples, as a loader makes it. Arrays are read as in `tensor`.

        Args:
            samples: Tensors, arrays or lists of one shape and dtype, or whatever `convert` takes; or dicts or
                tuples of those.
            convert: A `Convert`, an `Image` or a `Pad`, which native workers apply to each sample; or for
                dicts and tuples, a mapping of fields to those.
            pad_value: Short for `convert=at.Pad(pad_value)`.
            on_device: Place the tensors on the device.
            after: A WaitEvent, or several, that must end first.

        Returns:
            A new tensor with a row for each sample; or a dict or tuple with one for each field.

        Raises:
            ValueError: There are no samples, their shapes differ, or `pad_value` is given with `convert`.
            TypeError: Their dtypes differ.

        Example:
            batch = rt.stack([{"ids": [5, 6]}, {"ids": [7]}], convert={"ids": at.Pad(0, mask="mask")})
        """
        from aiotensor.batches.stack import stack  # here, so that `import aiotensor` stays quick

        return stack(self._engine, samples, convert, pad_value, on_device, after)

    def concatenate(
        self, tensors: Iterable[Any], axis: int = 0, *, on_device: bool = False, after: After = None
    ) -> Tensor:
        """One new tensor that joins tensors or arrays along `axis`. Arrays are read as in `tensor`.

        Raises:
            ValueError: There are none, or their shapes differ along another axis.
            TypeError: Their dtypes differ.
        """
        return Tensor(concatenate(self._engine, tensors, axis, on_device, after))

    def wrap(self, obj: Any) -> Tensor:
        """A tensor on the memory of an array, buffer or DLPack producer with positive strides, with no copy.

        The tensor keeps `obj` alive, and cannot move to the other side, since the owner may write it again.
        Operations are not ordered against the owner's own use, nor against another wrap of the same memory.
        """
        return Tensor(imports.wrap(self._engine, obj))

    def snapshot(self, tree: Any) -> WaitEvent[Any]:
        """Copy every array of a tree to the host, without blocking. The event gives the tree with Tensors.

        Other libraries' arrays are borrowed until the event has ended, so await it before the next optimizer
        step. `at.save` then needs no copy of its own. Tied arrays become one Tensor. It never waits for
        memory: what the pool cannot give at once is taken outside the limit.
        """
        return snapshots.snapshot(self._engine, tree)

    # Computing

    def run(
        self,
        fn: Callable[..., running.Result],
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        reads: Tensor | Iterable[Tensor] | None = None,
        writes: Tensor | Iterable[Tensor] = (),
        framework: FrameworkName = "numpy",
        after: After = None,
    ) -> WaitEvent[running.Result]:
        """Queue `fn(*args, **kwargs)` as an operation, on a thread and in order with all that conflicts.

        This is the way to run a model on tensors. Cancelling ends only the wait: `fn` finishes, and later
        operations on its tensors wait for it. An exception from `fn` fails `writes`, and nothing else.

        Args:
            fn: A plain function. It must not keep its arrays, which later operations may overwrite.
            args: Each Tensor among them, also inside lists, tuples and dicts, is given to `fn` as an array
                on the tensor's memory: on the device if it is placed there and the framework can reach it.
            kwargs: The same, passed by name.
            reads: The views that `fn` reads, if it needs only part of an argument. An argument that neither
                this nor `writes` touches is read whole.
            writes: The tensors or views that `fn` writes. If PyTorch changes another argument in place, the
                event and that argument's bytes fail.
            framework: Whose arrays `fn` is given: "numpy", "torch", "jax" or "cupy".
            after: A WaitEvent, or several, that must end first.

        Returns:
            An event for what `fn` returns. It ends once the work that `fn` queued with the framework has too.

        Example:
            block = cache[:, 3]
            logits = await rt.run(model, ids, cache, reads=[ids, block], writes=[block], framework="torch")
        """
        return running.run(
            self._engine, fn, args, kwargs, reads=reads, writes=writes, framework=framework, after=after
        )

    # Events

    def event(self) -> UserEvent[Any]:
        """A WaitEvent that you end with `set_result` or `set_exception`, from any thread. See `after=`."""
        return self._engine.event()

    def record(self, stream: Any = None) -> WaitEvent[None]:
        """Ends when all that another library has queued on `stream` so far has run."""
        return self._engine.record(streams.stream_handle("record", self._engine, stream))

    def synchronize(self) -> WaitEvent[None]:
        """Ends when all work submitted so far has ended. It reports none of that work's errors."""
        return self._engine.synchronize()

    def trim(self) -> WaitEvent[None]:
        """Ends when cached memory has gone back to the system."""
        return self._engine.trim()

    def stats(self) -> Stats:
        """The pools, the bytes that have crossed, and the pending work, at this moment."""
        host, device, to_device, to_host, pending = self._engine.stats()
        return Stats(PoolStats(**host), PoolStats(**device), to_device, to_host, pending)

    def trace(self, path: str | os.PathLike[str], *, max_records: int = 1_000_000) -> Trace:
        """A `with` or `async with` block whose work is written to `path`, as a timeline for Perfetto.

        The file is written when the block is left, however that happens and without waiting for pending
        work. Records after `max_records` are only counted.
        """
        return Trace(self._engine, path, max_records)

    # Closing

    async def aclose(self) -> None:
        """Close the runtime, and wait for queued work to end.

        New calls raise ClosedError. Unset events, open leases and operations that wait for memory fail.
        Exported arrays stay valid. If this wait times out, closing goes on. `async with` always waits.
        """
        await finish_if_cancelled(self._engine.close())
        dismiss_idle_threads()
        join_finished()

    def close(self) -> None:
        """Close the runtime as `aclose` does, blocking this thread until queued work has ended."""
        self._engine.close().wait()
        dismiss_idle_threads()
        join_finished()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await finish(self._engine.close())
        self.close()

    def __enter__(self) -> Self:
        self._engine.check_open(b"Runtime")
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Runtime({self.device!r})"


def check_runtime(operation: str, rt: object) -> None:
    if not isinstance(rt, Runtime):
        raise TypeError(f"{operation}: the first argument must be a Runtime, got {type(rt).__name__}")
