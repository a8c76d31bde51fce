"""PyTorch's `DataLoader`, with the same batches, and `Offload`. Importing this imports PyTorch."""

from aiotensor.torch.columns import ColumnDataset
from aiotensor.torch.loader import DataLoader
from aiotensor.torch.offload import Offload, OffloadStats

__all__ = ["ColumnDataset", "DataLoader", "Offload", "OffloadStats"]
