"""Arrays in: NumPy's protocols, buffers and DLPack producers, as something to copy from or wrap."""

import sys
from typing import Any

import numpy as np

from aiotensor._native.bindings.array_owner import has_foreign_owner, is_torch_tensor
from aiotensor._native.bindings.dlpack import ImportedTensor
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.view import View, wrap_address, wrap_array
from aiotensor.arguments import MOST_DIMENSIONS
from aiotensor.dtypes import Array, DType, as_dtype, element_bytes, from_dlpack_element
from aiotensor.interop.python_values import read_list
from aiotensor.interop.streams import CUDA, LEGACY_STREAM
from aiotensor.interop.torch_storage import check_array, guard_of_array, guard_of_tensor

_HOST_TYPES = (1, 3)  # plain, and pinned by CUDA
_MANAGED = 13  # CUDA's, which the host and every card can reach
_PLAIN_ITEMS = frozenset({bool, int, float, complex, np.ndarray, *np.sctypeDict.values()})


def is_dlpack_array(data: Any) -> bool:
    # Since NumPy 2.6 its scalars have the method too, even strings and others that DLPack cannot describe.
    return hasattr(data, "__dlpack__") and not isinstance(data, np.generic)


def _is_producer(data: Any) -> bool:
    return is_dlpack_array(data) and not isinstance(data, np.ndarray)


def _is_lazy(data: Any) -> bool:
    """Whether PyTorch has yet to conjugate or negate this tensor's memory, which DLPack cannot say."""
    return hasattr(data, "resolve_neg") and bool(data.is_conj() or data.is_neg())


def _consume(operation: str, producer: Any) -> ImportedTensor:
    is_torch = is_torch_tensor(producer)
    guard = guard_of_tensor(operation, producer) if is_torch else None
    if hasattr(producer, "requires_grad") and hasattr(producer, "detach"):
        # Even one that needs no gradient: its capsule keeps the tensor, whose `.data` may be replaced.
        producer = producer.detach()
    if _is_lazy(producer):
        producer = producer.resolve_conj().resolve_neg()
    torch: Any = sys.modules.get("torch")
    if is_torch and producer.layout is not torch.strided:
        raise BufferError(f"{operation}: this tensor is {producer.layout}; pass its to_dense()")
    if guard is not None and type(producer) is torch.Tensor and producer.is_cpu and not producer.is_quantized:
        capsule = torch.to_dlpack(producer)  # the checks of `__dlpack__` take longer than a small copy
    elif is_torch and producer.is_cuda:
        with torch.cuda.device(producer.device):  # it exports only from the thread's current card
            capsule = _capsule_of(producer)
    else:
        capsule = _capsule_of(producer)
    imported = ImportedTensor(capsule)
    imported.guard = guard
    return imported


def _capsule_of(producer: Any) -> object:
    # The producer makes this stream wait for its own, and we then wait for this one.
    options = {"stream": LEGACY_STREAM} if producer.__dlpack_device__()[0] in (CUDA, _MANAGED) else {}
    try:
        return producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # DLPack's own way to find a producer older than 1.0
        return producer.__dlpack__(**options)


def _strides_problem(array: Array | ImportedTensor | View, itemsize: int, least: int) -> str | None:
    """Why a tensor cannot have this layout, if it cannot. Its strides must be `least` or more."""
    used = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1]
    if 0 in array.shape or all(stride >= least and stride % itemsize == 0 for stride in used):
        return None
    return (
        f"shape {array.shape} with strides {array.strides} is not C-contiguous, and its strides are not "
        "positive multiples of the item size"
    )


def _import(operation: str, engine: Engine, producer: Any) -> Array | View:
    dtype = None
    if is_torch_tensor(producer) and producer.itemsize == 1 and producer.is_floating_point():
        # Older PyTorch has float8 types, but no DLPack code for them.
        dtype = as_dtype(operation, producer.dtype)
        guard_of_tensor(operation, producer)
        producer = producer.view(sys.modules["torch"].uint8)
    imported = _consume(operation, producer)
    if type(producer).__module__.startswith("jax"):  # immutable, though its legacy capsule cannot say so
        imported.read_only = True
    if dtype is None:
        dtype = from_dlpack_element(operation, imported.element)
    kind = imported.device[0]
    if kind == _MANAGED and engine.dlpack_device[0] != CUDA:
        # The host can read it too, but this runtime has no stream on which to wait for its kernels.
        if hasattr(device := getattr(producer, "device", None), "synchronize"):
            device.synchronize()  # type: ignore[union-attr]
        kind = _HOST_TYPES[0]
    if kind in _HOST_TYPES:
        return np.ndarray(imported.shape, dtype, memoryview(imported), imported.below, imported.strides)
    if kind != _MANAGED and (imported.device != engine.dlpack_device or not engine.pointers):
        raise ValueError(
            f"{operation}: the array is on DLPack device {imported.device}, which {engine.name!r} "
            "cannot reach"
        )
    if problem := _strides_problem(imported, dtype.itemsize, 0):
        raise ValueError(f"{operation}: a device array of {problem}; make it contiguous first")
    view = wrap_address(
        engine, imported.shape, dtype, True, imported.handle, imported.offset, imported.read_only, imported,
        engine.record(LEGACY_STREAM), imported.strides,
    )  # fmt: skip
    view.guard = imported.guard
    return view


def as_element(operation: str, value: Any, dtype: DType) -> bytes:
    """One number, which may be any library's 0-d array, as an element of `dtype`."""
    if has_foreign_owner(value):
        check_array(operation, value)
    elif is_torch_tensor(value) and type(value).__name__ in ("Tensor", "Parameter"):
        guard_of_tensor(operation, value)  # other subclasses find their value by themselves
    return element_bytes(operation, value, dtype)


def as_source(operation: str, engine: Engine, data: Any, dtype: DType | None = None) -> Array | View:
    """`data` as something to copy from. Python's own numbers and lists are read as `dtype`, if given."""
    if type(data) is np.ndarray:
        array = data
    elif isinstance(view := getattr(data, "_view", None), View):
        return view
    elif _is_producer(data):
        return _import(operation, engine, data)
    elif isinstance(data, np.ma.MaskedArray):
        raise TypeError(f"{operation}: a tensor has no mask; pass the array's .filled(value)")
    elif hasattr(data, "__await__"):
        raise TypeError(f"{operation}: needs an array, and got a {type(data).__name__}; await it first")
    elif isinstance(data, list | tuple | range | int | float):
        array = read_list(operation, _as_arrays(operation, engine, data), dtype)
    else:
        array = np.asarray(memoryview(data) if isinstance(data, bytes) else data)  # or it reads one string
    as_dtype(operation, array.dtype)
    if has_foreign_owner(array):
        check_array(operation, array)
    return array


def _as_arrays(operation: str, engine: Engine, data: Any, depth: int = 0) -> Any:
    # NumPy would drop a mask, and refuse another library's tensor that is bfloat16 or needs a gradient.
    if isinstance(data, list | tuple):
        if depth == MOST_DIMENSIONS:
            raise ValueError(f"{operation}: the list is over {depth} levels deep; does it contain itself?")
        kinds = set(map(type, data))
        if kinds <= _PLAIN_ITEMS and not (np.ndarray in kinds and any(map(has_foreign_owner, data))):
            return data
        return [_as_arrays(operation, engine, item, depth + 1) for item in data]
    if type(data) is np.ndarray:
        check_array(operation, data)
        return data
    if not is_dlpack_array(data):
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
        problem = _strides_problem(source, source.itemsize, 1)
    elif not source.dtype.isnative:
        problem = f"dtype {source.dtype} has the other byte order"
    elif not source.flags.aligned:
        problem = f"the data is not aligned for {source.dtype}"
    else:
        problem = None if source.flags.c_contiguous else _strides_problem(source, source.itemsize, 1)
    if problem:
        raise ValueError(f"wrap: {problem}; rt.tensor() copies it")
    if isinstance(source, View):
        return source
    view = wrap_array(engine, source)
    if has_foreign_owner(source):
        view.guard = guard_of_array(source)
    return view
