from typing import Any

import numpy as np
from numpy.typing import NDArray

NO_LABEL: int
MOST_ENDINGS: int
FOUND: np.dtype[Any]

def fingerprint(header: bytes | memoryview) -> int: ...
def index_tar(descriptor: int, size: int, path: str) -> tuple[NDArray[Any], bytes, list[str]]: ...
