"""A tensor pickles as its NumPy array. The pickle names NumPy alone, so it opens without aiotensor."""

import operator
import pickle
from typing import Any, SupportsIndex

import numpy as np

from aiotensor.dtypes import Array


def reduce(array: Array, protocol: SupportsIndex) -> Any:
    if operator.index(protocol) < 5:
        return array.__reduce__()
    # NumPy's own reduction copies the dtypes that a buffer cannot name, such as bfloat16.
    data = pickle.PickleBuffer(array.reshape(-1).view(np.uint8))  # type: ignore[arg-type]
    return np.ndarray, (array.shape, array.dtype, data)
