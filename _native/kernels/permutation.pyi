import numpy as np
from numpy.typing import ArrayLike, NDArray

def permuted(length: int, seed: int, epoch: int, positions: ArrayLike) -> NDArray[np.uint64]: ...
