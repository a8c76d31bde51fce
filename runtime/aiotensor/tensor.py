"""Tensor: a handle on a range of memory that has a host copy and a device copy."""

import enum
import math
from collections.abc import Generator, Iterator
from typing import Any, Self, SupportsIndex

import numpy as np

from aiotensor._native.aio.wait_event import answering
from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.fast_copy import copy_plainly
from aiotensor._native.bindings.host_kernels import Comparison
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate
from aiotensor.arguments import Shape, ShapeLike, as_axis, as_integer, as_shape, reshaped
from aiotensor.array_sources import Source, copy_at_call
from aiotensor.copying import copy_rows
from aiotensor.dtypes import Array, DType, DTypeLike, as_dtype
from aiotensor.errors import DeviceError
from aiotensor.events import After, WaitEvent
from aiotensor.indexing import select, transposed, view_at
from aiotensor.interop import exports, fences, imports, pickling, torch_storage
from aiotensor.lease import DeviceHandle, DeviceLease, HostLease, Lease
from aiotensor.printing import show_values


class SyncStatus(enum.Enum):
    """Which of a tensor's two copies, the host's or the device's, is out of date.

    Attributes:
        NO_NEED_SYNC: Both copies are current, or nothing has been written yet.
        NEED_SYNC_HOST_TO_DEVICE: The host has newer values; `to_device()` uploads them.
        NEED_SYNC_DEVICE_TO_HOST: The device has newer values; `to_host()` downloads them.
        NEED_SYNC_DEVICE_TO_HOST_IMMEDIATELY: The same, and `auto_download` has queued the download.
    """

    NO_NEED_SYNC = 0
    NEED_SYNC_HOST_TO_DEVICE = 1
    NEED_SYNC_DEVICE_TO_HOST = 2
    NEED_SYNC_DEVICE_TO_HOST_IMMEDIATELY = 3


class Tensor:
    """An array in a runtime's memory, with a host copy and a device copy. Make one with `rt.tensor`.

    A method queues an operation and returns at once, and the results are those of running the calls one by
    one. Await what it returns, or the tensor itself, to wait for the work and to see its errors. Plain code
    calls `.wait()` instead. Cancelling a wait never cancels the work. Each operation takes `after=`, a
    WaitEvent or several that must end first.

    Indexing gives a view: another tensor on the same *storage*, the allocation behind both. A storage is
    *placed* on the host or on the device, and writes land on that side.

    Example:
        t = rt.zeros((4, 8))
        t[1].fill(7)  # queued
        t.to_device()  # queued behind it
        values = await t.numpy()
    """

    __slots__ = ("__weakref__", "_described", "_view")
    _described: dict[tuple[int, int], Export]

    def __init__(self, view: View) -> None:
        if type(view) is not View:
            raise TypeError("Tensor: tensors are made by a runtime; call rt.tensor(data)")
        self._view = view

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> DType:
        """The elements' type, as a NumPy dtype."""
        return self._view.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._view.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.size

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self._view.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements."""
        return self._view.nbytes

    @property
    def strides(self) -> Shape:
        """The bytes from one element to the next, along each axis."""
        return self._view.strides

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in C order with no gaps, as those of a new tensor or a `clone()` do."""
        return self._view.is_contiguous

    @property
    def device(self) -> str:
        """The name of the runtime's device, whichever side the tensor is placed on."""
        return self._view.engine.name

    @property
    def byte_offset(self) -> int:
        """Where the tensor starts in its storage."""
        return self._view.byte_offset

    @property
    def id(self) -> int:
        """The number that messages call this tensor by."""
        return self._view.id

    # Waiting

    def __await__(self) -> Generator[Any, None, Self]:
        return self._view.wait_event(self).__await__()

    def wait(self, timeout: float | None = None) -> Self:
        """Block this thread until the writes and syncs submitted so far are done, and return the tensor.

        Raises:
            TimeoutError: `timeout` seconds have passed. The work goes on.
        """
        return self._view.wait_event(self).wait(timeout)

    @property
    def ready(self) -> bool:
        """Whether the writes and syncs submitted so far are done, and no write failed."""
        return self._view.is_ready()

    @property
    def sync_status(self) -> SyncStatus:
        """Which copy is stale. A write changes this at the call, and a sync when it has finished."""
        return SyncStatus(self._view.status())

    def until(self, status: SyncStatus) -> WaitEvent[Self]:
        """An event that ends once the tensor has `status`. It only watches, and queues no sync."""
        if not isinstance(status, SyncStatus):
            raise TypeError(f"until: needs a SyncStatus, got {status!r}")
        return self._view.until(status.value, self)

    # Syncing

    @property
    def auto_download(self) -> bool:
        """Whether each device write to this storage queues its own download."""
        return self._view.auto_download

    @auto_download.setter
    def auto_download(self, value: bool) -> None:
        self._view.auto_download = value

    def to_device(self, keep_host: bool = True, *, after: After = None) -> WaitEvent[Self]:
        """Upload the stale bytes, and place the storage on the device, so that later writes land there.

        Args:
            keep_host: False moves the whole storage, and gives its host memory back.
            after: A WaitEvent, or several, that must end first.
        """
        return self._view.sync(True, keep_host, after, self)

    def to_host(self, keep_device: bool = True, *, after: After = None) -> WaitEvent[Self]:
        """Download the stale bytes.

        Args:
            keep_device: False moves the whole storage to the host, and gives its device memory back.
            after: A WaitEvent, or several, that must end first.
        """
        return self._view.sync(False, keep_device, after, self)

    def mark_written(self, *, on_device: bool, after: After = None) -> WaitEvent[Self]:
        """Say that you wrote one side through an export, which makes the other side stale."""
        return self._view.mark_written(on_device, after, self)

    # Reading and writing

    def numpy(self, out: Array | None = None, *, after: After = None) -> WaitEvent[Array]:
        """Copy the values, as they are at this point in call order, into a NumPy array of your own.

        Args:
            out: A writable C-contiguous array of this shape and dtype, borrowed until the work has ended.
            after: A WaitEvent, or several, that must end first.

        Returns:
            An event whose result is the array: `values = await t.numpy()`.
        """
        view = self._view
        if out is None:
            out = np.empty(view.shape, view.dtype)
        elif not isinstance(out, np.ndarray):
            raise TypeError(f"numpy: out must be a NumPy array, got {type(out).__name__}")
        elif (out.shape, out.dtype) != (view.shape, view.dtype):
            raise ValueError(
                f"numpy: out is {out.shape} {out.dtype}, but the tensor is {view.shape} {view.dtype}"
            )
        elif not (out.flags.c_contiguous and out.flags.writeable):
            raise ValueError("numpy: out must be C-contiguous and writable")
        else:
            torch_storage.check_array("numpy", out)
        op = OpBuilder(view.engine, b"numpy", after)
        op.copy(out, view)
        return op.submit(out)

    def copy_from(
        self, source: Any, *, index: Any = None, source_index: Any = None, axis: int = 0, after: After = None
    ) -> WaitEvent[Self]:
        """Copy values into this tensor, converting them as `ndarray.astype` does.

        Args:
            source: A tensor or any array, of this shape. It may overlap this tensor. An array that can be
                written is read before this returns; `rt.wrap(array)` is read in the background.
            index: The positions along `axis` to write. Of several copies to one position, the last wins.
            source_index: The positions along `axis` to read, one for each that is written.
            axis: The axis that the indices pick along. The other axes of the two shapes must match.
            after: A WaitEvent, or several, that must end first.

        Raises:
            ValueError: The shapes do not match, or this tensor cannot be written.
            IndexError: A position or the axis is out of range.

        Example:
            on_host.copy_from(cache, index=[0, 1], source_index=[17, 4], axis=2)
        """
        view = self._view
        if axis != 0:
            axis = as_axis("copy_from", axis, len(view.shape))
        is_indexed = index is not None or source_index is not None
        if (
            type(source) is Tensor
            and not is_indexed
            and (event := copy_plainly(view, source._view, after, self))
        ):
            return event
        memory = imports.as_source("copy_from", view.engine, source, view.dtype)
        if is_indexed:
            return copy_rows(view, source, memory, index, source_index, axis, after, self)
        return self._copy_whole(source, memory, after)

    def _copy_whole(self, data: Any, source: Source, after: After) -> WaitEvent[Self]:
        # Apart from `copy_from`, whose every call a closure would slow down.
        view = self._view
        if source.shape != view.shape:
            raise ValueError(
                f"copy_from: the source has shape {source.shape}, but the tensor has {view.shape}"
            )
        return copy_at_call(
            view, b"copy_from", after, [data], [source], lambda op, s: op.copy(view, s[0]), self
        )

    def clear(self, *, after: After = None) -> WaitEvent[Self]:
        """Set every byte to zero."""
        op = OpBuilder(self._view.engine, b"clear", after)
        op.fill(self._view, b"\0")
        return op.submit(self)

    def fill(self, value: Any, *, after: After = None) -> WaitEvent[Self]:
        """Set every element to `value`."""
        op = OpBuilder(self._view.engine, b"fill", after)
        op.fill(self._view, imports.as_element("fill", value, self._view.dtype))
        return op.submit(self)

    def free(self, *, after: After = None) -> WaitEvent[None]:
        """Give up the whole storage, after earlier operations. Exported arrays stay valid."""
        return self._view.free(after)

    def clone(self, *, after: After = None) -> "Tensor":
        """A new, contiguous tensor with the values at this point, placed as this one is."""
        return self._copy(b"clone", self._view.dtype, after)

    def astype(self, dtype: DTypeLike, *, after: After = None) -> "Tensor":
        """A new tensor with the values converted as `ndarray.astype` does, placed as this one is."""
        return self._copy(b"astype", as_dtype("astype", dtype), after)

    def _copy(self, name: bytes, dtype: DType, after: After) -> "Tensor":
        view = self._view
        op = OpBuilder(view.engine, name, after)
        copy = allocate(view.engine, view.shape, dtype, view.on_device)
        op.copy(copy, view)
        op.submit(None)
        return Tensor(copy)

    def on_host(self, write: bool = False, *, after: After = None) -> Lease[Array]:
        """Borrow the host copy as a NumPy array, for the length of a `with` or `async with` block.

        Entering waits for earlier operations and downloads what is stale. Later operations that conflict
        wait until the block is left. A cancelled entry changes nothing. Work that outlives the block, on a
        thread or in JAX's queue, is not covered: use `rt.run` for that.

        Args:
            write: Make the array writable. An exception that leaves the block then fails these bytes, until
                they are overwritten.
            after: A WaitEvent, or several, that must end first.

        Example:
            async with t.on_host(write=True) as array:
                array += 1
        """
        return HostLease(self._view, write, after, None)

    def on_device(
        self, write: bool = False, stream: Any = None, *, after: After = None
    ) -> Lease[DeviceHandle]:
        """Borrow the device copy as a DeviceHandle, for the length of a block, as `on_host` does the host's.

        Args:
            write: Whether the block writes the tensor.
            stream: Where you queue your kernels (None: the default stream). The lease lasts until they end.
            after: A WaitEvent, or several, that must end first.

        Example:
            async with t.on_device(write=True) as handle:
                torch.from_dlpack(handle).mul_(2)
        """
        return DeviceLease(self._view, write, after, stream)

    # Aliases

    def view(self, shape: ShapeLike, dtype: DTypeLike = None, byte_offset: int = 0) -> "Tensor":
        """An alias for some of this contiguous tensor's bytes, from `byte_offset` on."""
        parent = _contiguous("view", self._view)
        dtype = parent.dtype if dtype is None else as_dtype("view", dtype)
        shape = as_shape("view", shape, dtype.itemsize)
        start = as_integer("view", "byte_offset", byte_offset)
        stop = start + math.prod(shape) * dtype.itemsize
        if start < 0 or stop > parent.nbytes:
            raise ValueError(
                f"view: bytes {start}..{stop} do not fit in a tensor of {parent.nbytes} bytes "
                f"(shape {parent.shape}, {parent.dtype})"
            )
        if (parent.byte_offset + start) % dtype.alignment:
            raise ValueError(
                f"view: byte {parent.byte_offset + start} of the storage is misaligned for {dtype}, "
                f"which must start at a multiple of {dtype.alignment}"
            )
        return Tensor(parent.alias(shape, dtype, start))

    def reshape(self, shape: ShapeLike, *more: SupportsIndex) -> "Tensor":
        """An alias of a contiguous tensor in another shape, as `(2, -1)` or `2, -1`. One length may be -1."""
        view = _contiguous("reshape", self._view)
        wanted: Any = (shape, *more) if more else shape
        return Tensor(view.alias(reshaped(wanted, view.shape, view.itemsize), view.dtype, 0))

    def transpose(self, *axes: Any) -> "Tensor":
        """An alias with its axes in the given order, as NumPy takes it. With no axes, they are reversed."""
        self._view.check_usable(b"transpose")
        if len(axes) == 1 and (axes[0] is None or isinstance(axes[0], list | tuple) or np.ndim(axes[0])):
            return Tensor(transposed(self._view, axes[0]))
        return Tensor(transposed(self._view, axes or None))

    @property
    def T(self) -> "Tensor":
        """An alias with its axes reversed."""
        return self.transpose()

    def __len__(self) -> int:
        if not self._view.shape:
            raise TypeError("a 0-d tensor has no rows")
        return self._view.shape[0]

    def __bool__(self) -> bool:
        return True  # a handle, whatever its length or values

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex):
            raise TypeError("a Tensor is a handle, and == does not read it; compare `await tensor.numpy()`")
        return self is other or NotImplemented

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> "Tensor":
        """An alias, for a key of integers, slices with positive steps, None and `...`, as in NumPy."""
        self._view.check_usable(b"index")
        return Tensor(view_at(self._view, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        """Queue a `fill` if `value` is a number, and otherwise a `copy_from`. `await t` waits for it.

        The key may also hold one integer array.
        """
        self._view.check_usable(b"index")
        view, index, axis = select(self._view, key, takes_array=True)
        if not _is_number(value):
            Tensor(view).copy_from(value, index=index, axis=axis)
        elif index is None:
            Tensor(view).fill(value)
        else:
            op = OpBuilder(view.engine, b"fill")
            op.fill_rows(view, imports.as_element("fill", value, view.dtype), index, axis)
            op.submit(None)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def assign(self, other: "Tensor") -> Self:
        """Point this one handle at `other`'s storage, shape and dtype. Nothing is copied."""
        view = view_of("assign", "the argument", other)
        view.check_usable(b"assign")
        self._view = view
        return self

    def is_alias(self, other: "Tensor") -> bool:
        """Whether the two have the same elements in the same order, and the same dtype."""
        return _identity(self._view) == _identity(view_of("is_alias", "the argument", other))

    def equals(self, other: "Tensor", *, after: After = None) -> WaitEvent[bool]:
        """Whether the two have the same shape, dtype and values at this point. NaN differs from NaN."""
        view, theirs = self._view, view_of("equals", "the argument", other)
        theirs.check_usable(b"equals")
        if (view.shape, view.dtype) != (theirs.shape, theirs.dtype):
            view.check_usable(b"equals")
            return answering(OpBuilder(view.engine, b"equals", after).submit(lambda: False))
        expected = np.empty(view.shape, view.dtype)
        comparison = Comparison(expected)
        op = OpBuilder(view.engine, b"equals", other.numpy(expected, after=after))
        op.run(comparison, None, view, 0, view.size)
        return answering(op.submit(comparison))

    # Exports

    def _export(self, name: bytes, on_device: bool) -> Export:
        return fences.protect(self._view, self._view.export(name, on_device))

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Array:
        array = exports.as_array(self._view, self._export(b"np.asarray", False))
        return np.array(array, dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.device_of(self._view, self._view.on_device)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        view = self._view
        on_device = exports.wants_device(view, view.on_device, stream, dl_device)
        if copy and view.on_device and not on_device and view.is_ready():
            return exports.downloaded_capsule(view, max_version)
        export = view.export(b"__dlpack__", on_device)
        return exports.as_capsule(view, export, on_device, max_version, copy, stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        exports.check_cuda_array(view, view.on_device)
        export = self._export(b"__cuda_array_interface__", True)
        # The consumer holds only this handle, so the handle holds the bytes, whatever becomes of the storage.
        self._described = getattr(self, "_described", {}) | {(export.handle, export.offset): export}
        return exports.cuda_array_interface(view, export)

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> Any:
        # PyTorch's own complaint would be "must be Tensor, not Tensor".
        raise TypeError(f"{function.__name__}: this is an at.Tensor; pass torch.from_dlpack(await t)")

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return pickling.reduce(exports.as_array(self._view, self._export(b"pickle", False)), protocol)

    def __copy__(self) -> "Tensor":
        return Tensor(self._view)  # another handle on the same bytes

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.clone()

    def __repr__(self) -> str:
        head = f"Tensor(id={self.id}, shape={self.shape}, dtype={self.dtype}"
        try:
            return f"{head}, {self.sync_status.name},{show_values(self._view)})"
        except RuntimeError as error:
            return f"{head}, {'device lost' if isinstance(error, DeviceError) else 'closed'})"
        except BufferError:
            return f"{head}, its memory has moved)"


def view_of(operation: str, what: str, tensor: object) -> View:
    if not isinstance(tensor, Tensor):
        kind = f"{type(tensor).__module__}.{type(tensor).__name__}".removeprefix("builtins.")
        raise TypeError(f"{operation}: {what} is a {kind}, not an at.Tensor; use rt.tensor() or rt.wrap()")
    return tensor._view


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):  # its value may not be there yet
        return False
    return isinstance(value, int | float | complex) or getattr(value, "ndim", None) == 0


def _contiguous(operation: str, view: View) -> View:
    view.check_usable(operation.encode())
    if not view.is_contiguous:
        raise ValueError(
            f"{operation}: tensor {view.id} is not contiguous (shape {view.shape}, strides {view.strides}); "
            "use its clone(), which is"
        )
    return view


def _identity(view: View) -> tuple[object, ...]:
    strides = view.is_contiguous or [
        s for s, length in zip(view.strides, view.shape, strict=True) if length > 1
    ]
    return view.storage_id, view.byte_offset, view.shape, view.dtype, strides
