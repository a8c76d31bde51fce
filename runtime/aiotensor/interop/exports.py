"""Arrays out: a tensor as a NumPy array, a DLPack capsule or CUDA's array interface."""

from typing import Any

import numpy as np

from aiotensor._native.bindings.dlpack import ImportedTensor, to_capsule
from aiotensor._native.bindings.export import Export
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View, allocate, wrap_address, wrap_array
from aiotensor.arguments import as_integer
from aiotensor.dtypes import DLPACK_ELEMENTS, Array, Element
from aiotensor.events import WaitEvent
from aiotensor.interop.fences import protect_capsule
from aiotensor.interop.streams import CPU, CUDA


def as_array(view: View, export: Export) -> Array:
    memory: Any = export  # not through a memoryview, which would outlast a lease's right to write
    return np.ndarray(view.shape, view.dtype, memory, 0, _strides(view))


def _strides(view: View) -> tuple[int, ...] | None:
    return None if view.is_contiguous else view.strides


def as_view(view: View, export: Export, written: WaitEvent[None] | None = None) -> View:
    """A read-only view of exported device bytes, which is not ordered against the tensor that they are of."""
    return wrap_address(
        view.engine, view.shape, view.dtype, True, export.handle, export.offset, True, export, written,
        _strides(view),
    )  # fmt: skip


def device_of(view: View, on_device: bool) -> tuple[int, int]:
    return view.engine.dlpack_device if on_device else CPU


def _as_pair(name: str, given: Any) -> tuple[int, int]:
    try:
        first, second = given
        return int(first), int(second)
    except (TypeError, ValueError):
        raise TypeError(f"__dlpack__: {name} must be a pair of integers, got {given!r}") from None


def wants_device(view: View, on_device: bool, stream: Any, dl_device: Any) -> bool:
    """Check a consumer's arguments, and say which side they ask for. `on_device` is the side on offer."""
    if dl_device is not None and (wanted := _as_pair("dl_device", dl_device)) != device_of(view, on_device):
        if wanted not in (CPU, view.engine.dlpack_device):
            raise BufferError(
                f"__dlpack__: a tensor of {view.engine.name!r} cannot be given on device {wanted}"
            )
        on_device = wanted != CPU
    # Exported data is complete, so there is nothing for a valid stream to wait for.
    if device_of(view, on_device)[0] == CUDA:
        if stream is not None and as_integer("__dlpack__", "stream", stream, least=-1) == 0:
            raise ValueError("__dlpack__: stream=0 is ambiguous on CUDA; pass 1, 2 or a stream's handle")
    elif stream is not None and stream != -1:
        raise ValueError(f"__dlpack__: this memory has no streams, so stream must be None, got {stream!r}")
    return on_device


def _copy_of(view: View, export: Export, on_device: bool) -> Export:
    if device_of(view, on_device) == CPU:
        return wrap_array(view.engine, as_array(view, export).copy()).export(b"__dlpack__", False)
    copy = allocate(view.engine, view.shape, view.dtype, True)
    op = OpBuilder(view.engine, b"__dlpack__")
    op.copy(copy, as_view(view, export))
    op.submit(None).wait()
    return copy.unfenced_export(b"__dlpack__", True)


def _came_unflagged(view: View) -> bool:
    """Whether the memory came in a legacy capsule, and so loses nothing by leaving in one."""
    imported = getattr(view.owner, "base", view.owner)
    return isinstance(imported, ImportedTensor) and imported.is_legacy


def _is_versioned(max_version: Any) -> bool:
    return max_version is not None and _as_pair("max_version", max_version)[0] >= 1


def as_capsule(
    view: View,
    export: Export,
    on_device: bool,
    max_version: Any,
    copy: bool | None,
    stream: Any = None,
    is_fenced: bool = False,
) -> object:
    """A capsule for a consumer that has named `stream`. With `is_fenced`, the caller has seen to fences."""
    versioned = _is_versioned(max_version)
    if copy:
        export = _copy_of(view, export, on_device)
        export.read_only = False
    elif view.read_only and not versioned and not _came_unflagged(view):
        raise BufferError(
            f"__dlpack__: tensor {view.id} wraps read-only memory, which a legacy capsule cannot say. "
            "Ask for max_version=(1, 0) or copy=True"
        )
    export, stream = (export, 0) if is_fenced else protect_capsule(view, export, on_device, stream)
    element = DLPACK_ELEMENTS[view.dtype]
    strides = None if copy else _strides(view)
    device = device_of(view, on_device)
    return to_capsule(export, view.shape, strides, element, device, versioned, bool(copy), stream)


def plain_capsule(view: View, export: Export, on_device: bool, element: Element | None = None) -> object:
    """A capsule for PyTorch, which ignores a versioned one's flags, and before 2.9 refuses it."""
    strides = None if view.is_contiguous else view.strides
    device = view.engine.dlpack_device if on_device else CPU
    return to_capsule(
        export, view.shape, strides, element or DLPACK_ELEMENTS[view.dtype], device, False, False
    )


def downloaded_capsule(view: View, max_version: Any) -> object:
    """A host copy of device memory, for `from_dlpack(device="cpu", copy=True)`. It blocks to make it."""
    array = np.empty(view.shape, view.dtype)
    op = OpBuilder(view.engine, b"__dlpack__")
    op.copy(array, view)
    op.submit(None).wait()
    export = wrap_array(view.engine, array).export(b"__dlpack__", False)
    export.read_only = False
    return to_capsule(
        export, view.shape, None, DLPACK_ELEMENTS[view.dtype], CPU, _is_versioned(max_version), True
    )


def check_cuda_array(view: View, on_device: bool) -> None:
    # An AttributeError, because consumers look for the interface with hasattr.
    if device_of(view, on_device)[0] != CUDA or view.dtype.kind not in "biufc" or view.dtype.isbuiltin == 2:
        raise AttributeError(
            "__cuda_array_interface__ needs a NumPy dtype and a tensor placed on a CUDA device"
        )


def cuda_array_interface(view: View, export: Export) -> dict[str, Any]:
    return {
        "version": 3,
        "shape": view.shape,
        "typestr": view.dtype.str,
        # PyTorch refuses a read-only pointer outright, so only memory that must not be written says so.
        "data": (export.handle + export.offset if view.size else 0, view.read_only),
        "strides": _strides(view),
        "stream": None,
    }
