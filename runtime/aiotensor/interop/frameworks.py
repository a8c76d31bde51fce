"""`framework=`: tensors handed out as the arrays of NumPy, PyTorch, JAX or CuPy.

On CUDA, each library says what a released block must wait for.
"""

import contextlib
import copy
import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.view import View
from aiotensor.dtypes import DLPACK_ELEMENTS, DType
from aiotensor.interop import exports, fences
from aiotensor.interop.streams import CPU, CUDA
from aiotensor.threads import ThreadPool

FrameworkName: TypeAlias = Literal["numpy", "torch", "jax", "cupy"]

_XLA_ALIGNMENT = 256
_jax_copies = ThreadPool(8, "jax", idle_seconds=0)


class Framework(ABC):
    """Makes one library's arrays on our memory. Put the data where `reaches_device` says, then `adopt` it."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._stream: tuple[int, object] | None = None  # in place of the current one

    def reaches_device(self, engine: Engine) -> bool:
        """Whether the library can use the device's memory. If not, it is given the host's."""
        return engine.dlpack_device == CPU or (engine.dlpack_device[0] == CUDA and self._has_cuda())

    @abstractmethod
    def _has_cuda(self) -> bool: ...

    def array(self, view: View, export: Export, on_device: bool) -> Any:
        """An array on `export`, which holds the bytes of `view` on that side and has no fence yet."""
        kind, card = view.engine.dlpack_device
        if kind == CUDA:
            self._fence(export, card)
        return self._array(view, export, on_device)

    @abstractmethod
    def _array(self, view: View, export: Export, on_device: bool) -> Any: ...

    def _fence(self, export: Export, card: int) -> None:
        # Host memory is pinned, so even a library without streams may be the source of a queued upload.
        fences.fence_stream(export, *self._stream_in_use(card))

    def _stream_in_use(self, card: int) -> tuple[int, object]:
        return self._stream or (self._current_stream(card) if self._has_cuda() else (0, None))

    def _current_stream(self, card: int) -> tuple[int, object]:
        """The handle of the stream that this thread's work goes to, and what keeps that alive."""
        return 0, None

    def adopt(self, view: View) -> Any:
        """A writable array that takes over a new tensor, which is ready and which nobody else has."""
        return self.array(view, view.take_over(), view.on_device)

    def adopter(self, engine: Engine) -> Callable[[View], Any]:
        """`adopt` for one engine's tensors. Narrow batches spend much of their time here."""
        return self.adopt

    def narrowed_dtypes(self) -> Mapping[DType, DType]:
        """The dtypes that the library would make narrower without a word, and what each would become."""
        return {}

    # For rt.run

    def computes_on_device(self, view: View) -> bool:
        """Which copy of a tensor a function is given."""
        return view.on_device and self.reaches_device(view.engine)

    def writes_in_place(self, view: View, on_device: bool) -> bool:
        """Whether writing the array that it is given writes the tensor."""
        return True

    def run(self, engine: Engine, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call a function, and wait for the work that it has queued with the library, even if it raises."""
        return function(argument)

    def watch(self, arrays: list[Any], exports: list[Export]) -> Callable[[], list[int]]:
        """A function that gives the positions of the read-only ones that have been written since."""
        return list

    def take_back(self, array: Any, export: Export) -> None:
        """Stop later writes through an array that was lent, as far as the library allows."""
        export.read_only = True


class _Producer:
    """A DLPack producer for one export."""

    def __init__(self, view: View, export: Export, on_device: bool, copies: bool = False) -> None:
        self._view, self._export, self._on_device, self._copies = view, export, on_device, copies

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.device_of(self._view, self._on_device)

    def __dlpack__(self, *, max_version: Any = None, copy: bool | None = None, **ignored: Any) -> object:
        return exports.as_capsule(
            self._view, self._export, self._on_device, max_version, copy or self._copies, is_fenced=True
        )


class _NumPy(Framework):
    def _has_cuda(self) -> bool:
        return False

    def _array(self, view: View, export: Export, on_device: bool) -> Any:
        return exports.as_array(view, export)

    def adopter(self, engine: Engine) -> Callable[[View], Any]:
        ndarray: Any = np.ndarray
        if engine.has_streams:
            return self.adopt
        return lambda view: ndarray(
            view.shape, view.dtype, view.take_over(), 0, None if view.is_contiguous else view.strides
        )

    def take_back(self, array: Any, export: Export) -> None:
        array.flags.writeable = False
        export.read_only = True  # or the flag could be set again


class _Torch(Framework):
    def _has_cuda(self) -> bool:
        return bool(self._library.cuda.is_available())

    def _current_stream(self, card: int) -> tuple[int, object]:
        stream = self._library.cuda.current_stream(card)
        return stream.cuda_stream, stream

    def _array(self, view: View, export: Export, on_device: bool) -> Any:
        torch = self._library
        if view.itemsize > 1 or view.dtype.isbuiltin == 1:
            return torch.from_dlpack(exports.plain_capsule(view, export, on_device))
        if not hasattr(torch, view.dtype.name):
            raise TypeError(
                f"PyTorch {torch.__version__} has no {view.dtype}; convert it with astype() first"
            )
        # Older PyTorch has float8 types, but no DLPack code for them.
        as_bytes = exports.plain_capsule(view, export, on_device, DLPACK_ELEMENTS[np.dtype(np.uint8)])
        return torch.from_dlpack(as_bytes).view(getattr(torch, view.dtype.name))

    def adopter(self, engine: Engine) -> Callable[[View], Any]:
        if engine.has_streams:
            return self.adopt
        return lambda view: self._array(view, view.take_over(), False)

    def run(self, engine: Engine, function: Callable[[Any], Any], argument: Any) -> Any:
        cuda = self._library.cuda
        kind, card = engine.dlpack_device
        if kind == CUDA and self._has_cuda():
            cuda.set_device(card)  # of this thread only
        try:
            return function(argument)
        finally:
            if cuda.is_initialized():  # even a host tensor may be the source of a copy that is still queued
                cuda.current_stream().synchronize()

    def watch(self, arrays: list[Any], exports: list[Export]) -> Callable[[], list[int]]:
        from aiotensor.interop.torch_internals import version_of

        def is_written(array: Any, shape: Any) -> bool:
            return version_of(array) > int(array.shape != shape)  # `unsqueeze_` counts, but writes nothing

        shapes = {place: arrays[place].shape for place, export in enumerate(exports) if export.read_only}
        return lambda: [place for place, shape in shapes.items() if is_written(arrays[place], shape)]


class _Jax(Framework):
    def _has_cuda(self) -> bool:
        return bool(self._library.default_backend() == "gpu")

    def narrowed_dtypes(self) -> Mapping[DType, DType]:
        wide = map(np.dtype, ("int64", "uint64", "float64"))
        return {dtype: self._library.dtypes.canonicalize_dtype(dtype) for dtype in wide}

    def _fence(self, export: Export, card: int) -> None:
        pass  # on a GPU `_own_copy` takes its place, and on the CPU JAX holds what it has yet to read

    def _array(self, view: View, export: Export, on_device: bool) -> Any:
        # XLA takes no gaps, nor a capsule that says read-only. On a GPU it also needs aligned data.
        copies = not view.is_contiguous or view.read_only
        if exports.device_of(view, on_device) != CPU:
            copies |= (export.handle + export.offset) % _XLA_ALIGNMENT != 0
            return self._own_copy(self._library.dlpack.from_dlpack(_Producer(view, export, True, copies)))
        if copies:
            array = np.asarray(exports.as_array(view, export), order="C")
            return self._library.device_put(array, self._library.devices("cpu")[0])
        return self._library.dlpack.from_dlpack(_Producer(view, export, on_device))

    @functools.cached_property
    def _copy_with_witness(self) -> Any:
        jax = self._library
        return jax.jit(lambda array: (jax.numpy.copy(array), array.ravel()[:1].sum()))

    def _own_copy(self, borrowed: Any) -> Any:
        """A copy in JAX's own memory. `borrowed` is kept until that has been made.

        XLA lets go of memory once the kernels that read it are queued, on a stream that it does not name.
        Waiting for all of JAX's arrays would cover that too, but would keep each batch for much longer.
        """
        own, witness = self._copy_with_witness(borrowed)  # the user may donate or delete the copy

        def keep(borrowed: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the copy's owner is told
                witness.block_until_ready()

        _jax_copies.submit(keep, borrowed)
        return own

    def writes_in_place(self, view: View, on_device: bool) -> bool:
        return False

    def run(self, engine: Engine, function: Callable[[Any], Any], argument: Any) -> Any:
        jax = self._library
        try:
            return jax.block_until_ready(function(argument))
        finally:
            fences.wait_for_jax(jax)  # the function may have stored its results anywhere


class _CuPy(Framework):
    def reaches_device(self, engine: Engine) -> bool:
        return engine.dlpack_device[0] == CUDA

    def _has_cuda(self) -> bool:
        return True

    def _current_stream(self, card: int) -> tuple[int, object]:
        stream = self._library.cuda.get_current_stream(card)
        return stream.ptr, stream

    def _array(self, view: View, export: Export, on_device: bool) -> Any:
        if exports.device_of(view, on_device) == CPU:  # it has no host arrays, so it uploads a copy
            return self._library.asarray(exports.as_array(view, export))
        return self._library.from_dlpack(_Producer(view, export, on_device))

    def computes_on_device(self, view: View) -> bool:
        return self.reaches_device(view.engine) and (view.on_device or not view.wrapped)

    def writes_in_place(self, view: View, on_device: bool) -> bool:
        return on_device

    def run(self, engine: Engine, function: Callable[[Any], Any], argument: Any) -> Any:
        cuda = self._library.cuda
        kind, card = engine.dlpack_device
        with cuda.Device(card if kind == CUDA else None):
            try:
                return function(argument)
            finally:
                cuda.get_current_stream().synchronize()


_FRAMEWORKS = {"numpy": _NumPy, "torch": _Torch, "jax": _Jax, "cupy": _CuPy}


@functools.cache
def _open(name: str) -> Framework:
    return _FRAMEWORKS[name](importlib.import_module(name))  # type: ignore[abstract]


def as_framework(operation: str, name: object) -> Framework:
    """The framework that a `framework=` argument names. Its library is imported now."""
    if isinstance(name, Framework):
        return name
    if not isinstance(name, str) or name not in _FRAMEWORKS:
        raise ValueError(f"{operation}: framework must be one of {list(_FRAMEWORKS)}, got {name!r:.100}")
    try:
        return _open(name)
    except ModuleNotFoundError as error:
        error.add_note(f"{operation}: framework={name!r} needs that library to be installed")
        raise


def on_this_stream(operation: str, engine: Engine, name: Any) -> Any:
    """A `framework=` argument whose arrays, whichever thread makes them, are safe on this one's stream."""
    kind, card = engine.dlpack_device
    if kind != CUDA or not isinstance(name, str) or name not in sys.modules:  # then no stream has been chosen
        return name
    framework = copy.copy(as_framework(operation, name))
    framework._stream = framework._stream_in_use(card)
    return framework
