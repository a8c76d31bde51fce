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
    "batches.conversions.convert": ["Convert"],
    "batches.conversions.images.annotations": ["Boxes", "Mask"],
    "batches.conversions.images.image": ["Image"],
    "batches.conversions.pad": ["Pad"],
    "data.columns.files": ["Files"],
    "data.columns.folder": ["ImageFolder"],
    "data.columns.packed": ["Packed"],
    "data.columns.tables.table": ["Table"],
    "data.columns.tar": ["TarShards"],
    "data.columns.tokens": ["Tokens"],
    "data.loader": ["DataLoader"],
    "data.randomness": ["sample_rng"],
    "data.sources.mix": ["Mix"],
    "files": ["describe", "dumps", "load", "load_blocking", "load_metadata", "loads", "save"],
    "ipc.channel": ["Channel"],
    "pipeline": ["Pipeline", "PipelineStats", "StageStats"],
    "serving": ["Batcher", "BatcherStats"],
}

if TYPE_CHECKING:
    from aiotensor import augment
    from aiotensor.batches.conversions.convert import Convert
    from aiotensor.batches.conversions.images.annotations import Boxes, Mask
    from aiotensor.batches.conversions.images.image import Image
    from aiotensor.batches.conversions.pad import Pad
    from aiotensor.data.columns.files import Files
    from aiotensor.data.columns.folder import ImageFolder
    from aiotensor.data.columns.packed import Packed
    from aiotensor.data.columns.tables.table import Table
    from aiotensor.data.columns.tar import TarShards
    from aiotensor.data.columns.tokens import Tokens
    from aiotensor.data.loader import DataLoader
    from aiotensor.data.randomness import sample_rng
    from aiotensor.data.sources.mix import Mix
    from aiotensor.files import describe, dumps, load, load_blocking, load_metadata, loads, save
    from aiotensor.ipc.channel import Channel
    from aiotensor.pipeline import Pipeline, PipelineStats, StageStats
    from aiotensor.serving import Batcher, BatcherStats
else:

    def _publish(module, names):
        for name in names:
            globals()[name] = value = getattr(module, name)
            if isinstance(value, type):
                value.__module__ = __name__  # which pickles store, so that the class may move

    for _class in (Device, PoolStats, Stats, SyncStatus):
        _class.__module__ = __name__

    def __getattr__(name):
        if name == "augment":
            return importlib.import_module(f"{__name__}.augment")
        for module, names in _LAZY.items():
            if name in names:
                _publish(importlib.import_module(f"{__name__}.{module}"), names)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Batcher",
    "BatcherStats",
    "Boxes",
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
    "Mask",
    "Mix",
    "NotReadyError",
    "OutOfMemoryError",
    "Packed",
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
    "augment",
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
