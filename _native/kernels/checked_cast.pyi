from typing import Any

import numpy as np

def all_fit(source_dtype: np.dtype[Any], target_dtype: np.dtype[Any]) -> bool: ...
