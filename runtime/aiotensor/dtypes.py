"""The element types that a tensor can have, under their NumPy, PyTorch and DLPack names."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
# What NumPy takes for a dtype, or a torch.dtype.
DTypeLike: TypeAlias = Any

_DLPACK_CODES: dict[type, int] = {
    **dict.fromkeys([np.int8, np.int16, np.int32, np.int64], 0),
    **dict.fromkeys([np.uint8, np.uint16, np.uint32, np.uint64], 1),
    **dict.fromkeys([np.float16, np.float32, np.float64], 2),
    ml_dtypes.bfloat16: 4,
    **dict.fromkeys([np.complex64, np.complex128], 5),
    np.bool_: 6,
    ml_dtypes.float8_e3m4: 7,
    ml_dtypes.float8_e4m3: 8,
    ml_dtypes.float8_e4m3b11fnuz: 9,
    ml_dtypes.float8_e4m3fn: 10,
    ml_dtypes.float8_e4m3fnuz: 11,
    ml_dtypes.float8_e5m2: 12,
    ml_dtypes.float8_e5m2fnuz: 13,
    ml_dtypes.float8_e8m0fnu: 14,
}

# (type code, bits)
DLPACK_ELEMENTS: dict[DType, tuple[int, int]] = {
    np.dtype(scalar): (code, 8 * np.dtype(scalar).itemsize) for scalar, code in _DLPACK_CODES.items()
}
_BY_ELEMENT = {element: dtype for dtype, element in DLPACK_ELEMENTS.items()}
_BY_SPELLING: dict[object, DType] = {
    spelling: dtype for dtype in DLPACK_ELEMENTS for spelling in (dtype, dtype.name, dtype.type)
}


def as_dtype(operation: str, given: DTypeLike) -> DType:
    """The supported dtype, in this machine's byte order, that `given` names."""
    try:
        return _BY_SPELLING[given]
    except (KeyError, TypeError):
        pass
    if type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
    try:
        dtype = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        raise TypeError(f"{operation}: {given!r} is not a dtype that aiotensor knows") from None
    if dtype is not None and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype not in _BY_SPELLING:
        raise TypeError(
            f"{operation}: dtype {dtype} is not supported; a tensor holds booleans, integers, "
            "floating-point numbers of 8 to 64 bits, or complex numbers"
        )
    return _BY_SPELLING[dtype]


def from_dlpack_element(operation: str, element: tuple[int, int]) -> DType:
    if element not in _BY_ELEMENT:
        raise TypeError(f"{operation}: DLPack type code {element[0]} with {element[1]} bits is not supported")
    return _BY_ELEMENT[element]


def element_bytes(operation: str, value: Any, dtype: DType) -> bytes:
    """One number, as an element of `dtype`."""
    if getattr(value, "requires_grad", None) is not None and value.ndim == 0:
        value = value.item()  # PyTorch gives NumPy neither bfloat16 nor what needs a gradient
    given = np.asarray(value)
    if given.ndim or not (isinstance(value, int) or given.dtype in _BY_SPELLING):
        raise TypeError(f"{operation}: the value must be one number, got {value!r}")
    try:
        return np.array(given.item() if dtype.kind in "iu" else value, dtype).tobytes()
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"{operation}: {value!r} does not fit in {dtype}") from None
