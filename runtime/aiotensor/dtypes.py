"""The element types that a tensor can have, under their NumPy, PyTorch and DLPack names.

bfloat16 and the float8 types come from ml_dtypes, which takes several times as long to import as NumPy.
It is imported when one of them is first met, so no module may make such a dtype while it is being imported.
"""

import importlib
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
# What NumPy takes for a dtype, or a torch.dtype.
DTypeLike: TypeAlias = Any
Element: TypeAlias = tuple[int, int]  # DLPack's (type code, bits)

_NUMPY_ELEMENTS: dict[str, Element] = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bool": (6, 8),
}
_ML_ELEMENTS: dict[str, Element] = {
    "bfloat16": (4, 16),
    "float8_e3m4": (7, 8),
    "float8_e4m3": (8, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_ELEMENTS = _NUMPY_ELEMENTS | _ML_ELEMENTS
_NAMES = {element: name for name, element in _ELEMENTS.items()}

# The dtypes loaded so far, each under its name, its scalar type and itself.
_BY_SPELLING: dict[object, DType] = {}


def _load(library: ModuleType, names: Iterable[str]) -> None:
    for name in names:
        dtype = np.dtype(getattr(library, name))
        _BY_SPELLING.update(dict.fromkeys((name, dtype.type, dtype), dtype))


_load(np, _NUMPY_ELEMENTS)


def _named(name: str) -> DType | None:
    if name in _ML_ELEMENTS and name not in _BY_SPELLING:
        _load(importlib.import_module("ml_dtypes"), _ML_ELEMENTS)
    return _BY_SPELLING.get(name)


def is_supported(dtype: DType) -> bool:
    """Whether a tensor can have `dtype` as it is, byte order included."""
    return dtype in _BY_SPELLING or ((known := _named(dtype.name)) is not None and known == dtype)


class _ElementsByDType(Mapping[DType, Element]):
    """Every supported dtype. Listing them imports ml_dtypes; looking up one of NumPy's own does not."""

    def __init__(self) -> None:
        self._found: dict[DType, Element] = {}  # NumPy is slow to give a dtype's name

    def __getitem__(self, dtype: DType) -> Element:
        if dtype not in self._found and is_supported(dtype):
            self._found[dtype] = _ELEMENTS[dtype.name]
        return self._found[dtype]

    def __iter__(self) -> Iterator[DType]:
        return (as_dtype("DLPack", name) for name in _ELEMENTS)

    def __len__(self) -> int:
        return len(_ELEMENTS)


DLPACK_ELEMENTS = _ElementsByDType()


def as_dtype(operation: str, given: DTypeLike) -> DType:
    """The supported dtype, in this machine's byte order, that `given` names."""
    try:
        return _BY_SPELLING[given]
    except (KeyError, TypeError):
        pass
    if type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
    if isinstance(given, str) and (named := _named(given)) is not None:
        return named
    try:
        dtype = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        raise TypeError(f"{operation}: {given!r} is not a dtype that aiotensor knows") from None
    if dtype is not None and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype is None or not is_supported(dtype):
        raise TypeError(
            f"{operation}: dtype {dtype} is not supported; a tensor holds booleans, integers, "
            "floating-point numbers of 8 to 64 bits, or complex numbers"
        )
    return _BY_SPELLING.get(dtype, dtype)


def from_dlpack_element(operation: str, element: Element) -> DType:
    if element not in _NAMES:
        raise TypeError(f"{operation}: DLPack type code {element[0]} with {element[1]} bits is not supported")
    return as_dtype(operation, _NAMES[element])


def element_bytes(operation: str, value: Any, dtype: DType) -> bytes:
    """One number, as an element of `dtype`."""
    if getattr(value, "requires_grad", None) is not None and value.ndim == 0:
        value = value.item()  # PyTorch gives NumPy neither bfloat16 nor what needs a gradient
    given = np.empty(0) if isinstance(value, list | tuple) else np.asarray(value)  # it may contain itself
    if given.ndim or not (isinstance(value, int) or is_supported(given.dtype)):
        raise TypeError(f"{operation}: the value must be one number, got {value!r:.200}")
    try:
        return np.array(given.item() if dtype.kind in "iu" else value, dtype).tobytes()
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"{operation}: {value!r} does not fit in {dtype}") from None
