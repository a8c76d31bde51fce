"""An asyncio runtime for tensor memory.

Open a `Runtime`, and make tensors with it. `DataLoader` feeds a training loop, `load` and `save` handle
checkpoints, and `Batcher` and `Channel` serve a model. `help()` on each says how.
"""

import importlib
from typing import TYPE_CHECKING

from aiotensor.backends import Device, devices, opencl_context
from aiotensor.contiguous import ContiguousTensorsHandle, combine_tensor_list_contiguous
from aiotensor.errors import (
    ClosedError,
    DeadlockError,
    DependencyError,
    DeviceError,
    FormatError,
    NotReadyError,
    OutOfMemoryError,
)
from aiotensor.events import WaitEvent, run
from aiotensor.lease import DeviceHandle
from aiotensor.runtime import Runtime
from aiotensor.stats import PoolStats, Stats
from aiotensor.tensor import SyncStatus, Tensor
from aiotensor.tensor_array import TensorArray

__version__ = "0.1.0"

# These modules are imported when one of their names is first used, which keeps `import aiotensor` quick.
_LAZY = {
    "data.convert": ["Convert"],
    "data.images": ["Files", "Image", "ImageFolder", "TarShards"],
    "data.loader": ["DataLoader"],
    "data.randomness": ["sample_rng"],
    "data.tables": ["Pad", "Table", "Tokens"],
    "files": ["describe", "dumps", "load", "load_blocking", "load_metadata", "loads", "save"],
    "ipc.channel": ["Channel"],
    "pipeline": ["Pipeline", "PipelineStats", "StageStats"],
    "serving": ["Batcher", "BatcherStats"],
}

if TYPE_CHECKING:
    from aiotensor.data.convert import Convert
    from aiotensor.data.images import Files, Image, ImageFolder, TarShards
    from aiotensor.data.loader import DataLoader
    from aiotensor.data.randomness import sample_rng
    from aiotensor.data.tables import Pad, Table, Tokens
    from aiotensor.files import describe, dumps, load, load_blocking, load_metadata, loads, save
    from aiotensor.ipc.channel import Channel
    from aiotensor.pipeline import Pipeline, PipelineStats, StageStats
    from aiotensor.serving import Batcher, BatcherStats
else:

    def __getattr__(name):
        for module, names in _LAZY.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Batcher",
    "BatcherStats",
    "Channel",
    "ClosedError",
    "ContiguousTensorsHandle",
    "Convert",
    "DataLoader",
    "DeadlockError",
    "DependencyError",
    "Device",
    "DeviceError",
    "DeviceHandle",
    "Files",
    "FormatError",
    "Image",
    "ImageFolder",
    "NotReadyError",
    "OutOfMemoryError",
    "Pad",
    "Pipeline",
    "PipelineStats",
    "PoolStats",
    "Runtime",
    "StageStats",
    "Stats",
    "SyncStatus",
    "Table",
    "TarShards",
    "Tensor",
    "TensorArray",
    "Tokens",
    "WaitEvent",
    "combine_tensor_list_contiguous",
    "describe",
    "devices",
    "dumps",
    "load",
    "load_blocking",
    "load_metadata",
    "loads",
    "opencl_context",
    "run",
    "sample_rng",
    "save",
]
