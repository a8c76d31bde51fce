"""Arrays in and out: NumPy's protocols, DLPack, and CUDA's streams and array interface."""

from typing import Any

import numpy as np

from aiotensor._native.dlpack import Foreign, to_capsule
from aiotensor._native.engine import Engine
from aiotensor._native.export import Export
from aiotensor._native.plan import Plan
from aiotensor._native.view import View, allocate, wrap_address, wrap_array
from aiotensor.dtypes import DLPACK_ELEMENTS, Array, DType, as_dtype, from_dlpack_element
from aiotensor.lists import read_list
from aiotensor.shapes import as_integer

CPU = (1, 0)
CUDA = 2
OPENCL = 4
_HOST_TYPES = (1, 3)  # plain, and pinned by CUDA
_LEGACY_STREAM = 1
_PLAIN_ITEMS = frozenset({bool, int, float, complex, np.ndarray, *np.sctypeDict.values()})


def stream_handle(operation: str, engine: Engine, stream: Any) -> int:
    """The driver's handle for another library's stream or queue; 0 is the default one."""
    if stream is None:
        return 0
    # A driver would crash on a handle of another kind. All of PyOpenCL's objects have an `int_ptr`.
    if hasattr(stream, "int_ptr") and hasattr(stream, "finish") and engine.dlpack_device[0] != CUDA:
        return int(stream.int_ptr)
    if engine.dlpack_device[0] == OPENCL and not (type(stream) is int and stream == 0):
        raise TypeError(
            f"{operation}: on {engine.name!r}, stream must be a PyOpenCL CommandQueue or None, got {stream!r}"
        )
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for attribute in ("cuda_stream", "ptr"):  # PyTorch, CuPy
        stream = getattr(stream, attribute, stream)
    return as_integer(operation, "stream, unless it is a library's stream object,", stream, least=0)


# In


def _is_producer(data: Any) -> bool:
    return hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)


def _is_lazy(data: Any) -> bool:
    """Whether PyTorch has yet to conjugate or negate this tensor's memory, which DLPack cannot say."""
    return hasattr(data, "resolve_neg") and bool(data.is_conj() or data.is_neg())


def _consume(producer: Any) -> Foreign:
    if hasattr(producer, "requires_grad") and hasattr(producer, "detach"):
        # Even one that needs no gradient: its capsule keeps the tensor, whose `.data` may be replaced.
        producer = producer.detach()
    if _is_lazy(producer):
        producer = producer.resolve_conj().resolve_neg()
    # The producer makes this stream wait for its own, and we then wait for this one.
    options = {"stream": _LEGACY_STREAM} if producer.__dlpack_device__()[0] == CUDA else {}
    try:
        capsule = producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # DLPack's own way to find a producer older than 1.0
        capsule = producer.__dlpack__(**options)
    return Foreign(capsule)


def _wrap_foreign(operation: str, engine: Engine, producer: Any) -> Array | View:
    foreign = _consume(producer)
    if type(producer).__module__.startswith("jax"):  # immutable, though its legacy capsule cannot say so
        foreign.read_only = True
    dtype = from_dlpack_element(operation, foreign.element)
    if foreign.device[0] in _HOST_TYPES:
        return np.ndarray(foreign.shape, dtype, memoryview(foreign), foreign.below, foreign.strides)
    if foreign.device != engine.dlpack_device or not engine.pointers:
        raise ValueError(
            f"{operation}: the array is on DLPack device {foreign.device}, which {engine.name!r} cannot reach"
        )
    stride = dtype.itemsize
    for extent, actual in zip(foreign.shape[::-1], foreign.strides[::-1], strict=True):
        if extent > 1 and actual != stride and foreign.span:
            raise ValueError(
                f"{operation}: a device array must be C-contiguous, got shape {foreign.shape} with strides "
                f"{foreign.strides}; make it contiguous first"
            )
        stride *= extent
    return wrap_address(
        engine, foreign.shape, dtype, True, foreign.handle, foreign.offset, foreign.read_only, foreign,
        engine.record(_LEGACY_STREAM),
    )  # fmt: skip


def as_source(operation: str, engine: Engine, data: Any, dtype: DType | None = None) -> Array | View:
    """`data` as something to copy from. Python's own numbers and lists are read as `dtype`, if given."""
    if type(data) is np.ndarray:
        array = data
    elif isinstance(view := getattr(data, "_view", None), View):
        return view
    elif _is_producer(data):
        return _wrap_foreign(operation, engine, data)
    elif isinstance(data, np.ma.MaskedArray):
        raise TypeError(f"{operation}: a tensor has no mask; pass the array's .filled(value)")
    elif isinstance(data, list | tuple | range | int | float):
        array = read_list(operation, _as_arrays(operation, engine, data), dtype)
    else:
        array = np.asarray(memoryview(data) if isinstance(data, bytes) else data)  # or it reads one string
    as_dtype(operation, array.dtype)
    return array


def _as_arrays(operation: str, engine: Engine, data: Any) -> Any:
    # NumPy would drop a mask, and refuse another library's tensor that is bfloat16 or needs a gradient.
    if isinstance(data, list | tuple):
        if _PLAIN_ITEMS.issuperset(map(type, data)):
            return data
        return [_as_arrays(operation, engine, item) for item in data]
    if not hasattr(data, "__dlpack__"):
        return data
    source = as_source(operation, engine, data)
    if isinstance(source, View):
        raise TypeError(
            f"{operation}: a list cannot hold device arrays or aiotensor's tensors; rt.stack() joins those"
        )
    return source


def wrap(engine: Engine, data: Any) -> View:
    if isinstance(getattr(data, "_view", None), View):
        raise TypeError("wrap: this is a tensor already; for another handle on it, use view()")
    if _is_lazy(data):
        raise ValueError("wrap: the tensor's memory is not yet conjugated or negated; rt.tensor() copies it")
    if isinstance(data, np.ndarray) or _is_producer(data):
        source = as_source("wrap", engine, data)
    else:
        try:
            buffer = memoryview(data)
        except TypeError:
            raise TypeError(
                f"wrap: {type(data).__name__} is not a buffer or a DLPack producer; rt.tensor() copies it"
            ) from None
        source = as_source("wrap", engine, buffer)
    if isinstance(source, View):
        return source
    if not source.flags.c_contiguous:
        problem = f"shape {source.shape} with strides {source.strides} is not C-contiguous"
    elif not source.dtype.isnative:
        problem = f"dtype {source.dtype} has the other byte order"
    elif not source.flags.aligned:
        problem = f"the data is not aligned for {source.dtype}"
    else:
        return wrap_array(engine, source)
    raise ValueError(f"wrap: {problem}; rt.tensor() copies it")


# Out


def as_array(view: View, export: Export) -> Array:
    memory: Any = export  # not through a memoryview, which would outlast a lease's right to write
    return np.ndarray(view.shape, view.dtype, memory)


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
    source = wrap_address(
        view.engine, view.shape, view.dtype, True, export.handle, export.offset, True, export, None
    )
    copy = allocate(view.engine, view.shape, view.dtype, True)
    plan = Plan(view.engine, b"__dlpack__")
    plan.copy(copy, source)
    plan.submit(None).wait()
    return copy.export(b"__dlpack__", True)


def _came_unflagged(view: View) -> bool:
    """Whether the memory came in a legacy capsule, and so loses nothing by leaving in one."""
    foreign = getattr(view.owner, "base", view.owner)
    return isinstance(foreign, Foreign) and foreign.is_legacy


def as_capsule(view: View, export: Export, on_device: bool, max_version: Any, copy: bool | None) -> object:
    versioned = max_version is not None and _as_pair("max_version", max_version)[0] >= 1
    if copy:
        export = _copy_of(view, export, on_device)
        export.read_only = False
    elif view.read_only and not versioned and not _came_unflagged(view):
        raise BufferError(
            f"__dlpack__: tensor {view.id} wraps read-only memory, which a legacy capsule cannot say. "
            "Ask for max_version=(1, 0) or copy=True"
        )
    element = DLPACK_ELEMENTS[view.dtype]
    return to_capsule(export, view.shape, element, device_of(view, on_device), versioned, bool(copy))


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
        "strides": None,
        "stream": None,
    }
