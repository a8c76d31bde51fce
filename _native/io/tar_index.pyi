from typing import Any

from numpy.typing import NDArray

NO_LABEL: int
MOST_ENDINGS: int

def index_tar(descriptor: int, size: int, path: str) -> tuple[NDArray[Any], bytes, list[str]]: ...
