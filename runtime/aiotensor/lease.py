"""Leases: operations whose body is the user's `with` block."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Any, Generic, TypeVar

from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.lease import LeaseHandle, keep_gates
from aiotensor._native.bindings.view import View
from aiotensor._native.devices import opencl
from aiotensor.arguments import Shape
from aiotensor.dtypes import Array, DType
from aiotensor.errors import ClosedError
from aiotensor.events import After
from aiotensor.interop import exports, fences, streams

Held = TypeVar("Held")


class DeviceHandle:
    """The device memory of a tensor, as `t.on_device()` lends it for the length of a block.

    Pass it to any library's `from_dlpack`, or give its `address` to a kernel of your own. Once the block has
    ended, both raise ClosedError.

    Example:
        async with t.on_device(write=True) as handle:
            torch.from_dlpack(handle).mul_(2)
    """

    def __init__(self, view: View, export: Export, stream: int, is_early: bool = False) -> None:
        self._leased = view
        self._export: Export | None = export
        self._stream = stream
        self._is_early = is_early  # earlier leases' kernels may be running, and only `stream` waits for them

    def _bytes(self) -> Export:
        if self._export is None:
            raise ClosedError(
                f"the lease on tensor {self._leased.id} has ended; use its handle inside the block"
            )
        return self._export

    @property
    def shape(self) -> Shape:
        """The tensor's shape."""
        return self._leased.shape

    @property
    def dtype(self) -> DType:
        """The tensor's dtype."""
        return self._leased.dtype

    @property
    def strides(self) -> Shape:
        """The bytes from one element to the next, along each axis. A kernel of your own must follow them."""
        return self._leased.strides

    @property
    def nbytes(self) -> int:
        """The bytes of all the tensor's elements."""
        return self._leased.nbytes

    @property
    def address(self) -> tuple[int, int]:
        """(handle, byte offset): a `cl_mem` on OpenCL; elsewhere the two add up to a pointer."""
        return self._bytes().handle, self._bytes().offset

    def _opencl_handles(self, wanted: str) -> tuple[int, int]:
        kind, index = self._leased.engine.dlpack_device
        if kind != streams.OPENCL:
            raise AttributeError(
                f"a lease has a {wanted} only on OpenCL, not on {self._leased.engine.name!r}"
            )
        self._bytes()
        return opencl.shared_handles(index)

    @property
    def context(self) -> int:
        """On OpenCL, the `cl_context` that the buffer belongs to."""
        return self._opencl_handles("context")[0]

    @property
    def queue(self) -> int:
        """On OpenCL, the `cl_command_queue` that the lease waits for: its `stream`, or the default one."""
        default = self._opencl_handles("queue")[1]
        return self._stream or default

    def _unordered(self) -> View:
        """A view of the leased bytes that waits for the lease's stream, and not for the lease."""
        return exports.as_view(self._leased, self._bytes(), self._leased.engine.record(self._stream))

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.device_of(self._leased, True)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if not exports.wants_device(self._leased, True, stream, dl_device):
            if copy:
                return exports.downloaded_capsule(self._unordered(), max_version)
            raise BufferError("__dlpack__: a device lease gives device memory; for the host, use on_host()")
        if self._is_early and copy:
            self._unordered().wait_event(None).wait()
        elif self._is_early and stream != -1 and self._bytes():
            wanted, own = stream or streams.LEGACY_STREAM, self._stream or streams.LEGACY_STREAM
            if wanted != own:
                self._leased.engine.join_streams(b"__dlpack__", wanted, own)
        other = None if stream == self._stream else stream  # the lease's own may be destroyed after the block
        return exports.as_capsule(self._leased, self._bytes(), True, max_version, copy, other)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        exports.check_cuda_array(self._leased, True)
        # The consumer holds only this handle, perhaps beyond the lease.
        self._described = fences.protect(self._leased, self._bytes())
        interface = exports.cuda_array_interface(self._leased, self._described)
        return interface | {"stream": self._stream or streams.LEGACY_STREAM} if self._is_early else interface

    def __repr__(self) -> str:
        return f"<DeviceHandle shape={self.shape} dtype={self.dtype} on {self._leased.engine.name}>"


class Lease(ABC, Generic[Held]):
    """Access to a tensor's memory for the length of a block. `t.on_host()` and `t.on_device()` make one.

    It is an operation like any other, queued when it is entered: `async with` awaits its turn, and plain
    `with` blocks the thread for it. Operations that conflict with it wait until the block is left, so
    waiting for one of those inside the block raises DeadlockError.
    """

    def __init__(self, view: View, write: bool, after: After, stream: int | None) -> None:
        name = "on_host" if stream is None else "on_device"
        view.check_usable(name.encode())
        view.check_memory(name.encode(), write)
        self._leased = view
        self._write = write
        self._after = keep_gates(name.encode(), after)
        self._stream = stream  # None on the host
        self._native: LeaseHandle | None = None

    @abstractmethod
    def _lend(self, native: LeaseHandle) -> Held: ...

    @abstractmethod
    def _take_back(self) -> None: ...

    def _submit(self) -> LeaseHandle:
        if self._native is not None:
            raise RuntimeError("this lease is in use; call on_host() or on_device() once for each block")
        self._native = LeaseHandle(self._leased, self._stream is not None, self._write, self._after)
        return self._native

    def _withdraw(self, native: LeaseHandle) -> None:
        self._native = None
        native.withdraw()

    async def __aenter__(self) -> Held:
        native = self._submit()
        try:
            await native.opened(False)
            return self._lend(native)
        except BaseException:
            self._withdraw(native)
            raise

    def __enter__(self) -> Held:
        native = self._submit()
        try:
            native.opened(True).wait()
            return self._lend(native)
        except BaseException:
            self._withdraw(native)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        native, self._native = self._native, None
        if native is not None:
            try:
                self._take_back()
            finally:  # Ctrl-C
                native.leave(error, self._stream)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)


class HostLease(Lease[Array]):
    """A lease on the host copy. Its array turns read-only when the block ends."""

    def _lend(self, native: LeaseHandle) -> Array:
        self._export = fences.protect(self._leased, native.enter())
        self._array = exports.as_array(self._leased, self._export)
        return self._array

    def _take_back(self) -> None:
        self._array.flags.writeable = False
        self._export.read_only = True  # or the flag could be set again
        del self._array, self._export


class DeviceLease(Lease[DeviceHandle]):
    """A lease on the device copy. It ends once its stream has run all that the block queued there."""

    def __init__(self, view: View, write: bool, after: After, stream: Any) -> None:
        super().__init__(view, write, after, streams.stream_handle("on_device", view.engine, stream))
        self._stream_owner = stream  # dropping it may destroy the stream, which the end of the block needs

    def _lend(self, native: LeaseHandle) -> DeviceHandle:
        is_early = native.order(self._stream or 0)
        self._handle = DeviceHandle(self._leased, native.enter(), self._stream or 0, is_early)
        return self._handle

    def _take_back(self) -> None:
        self._handle._export = None
        del self._handle
