from typing import Any

import numpy as np
from typing_extensions import disjoint_base

from aiotensor._native.bindings.host_kernels import HostKernelOwner
from aiotensor._native.bindings.op_builder import OpBuilder
from aiotensor._native.bindings.view import View

@disjoint_base
class Gather(HostKernelOwner):
    sample_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    def add_to(self, op: OpBuilder, target: View, step: int) -> None: ...
