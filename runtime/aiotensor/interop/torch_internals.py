"""Every private name of PyTorch's that aiotensor uses. Importing this imports PyTorch."""

import torch


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each in-place operation on a tensor, or on a view of it."""
    return tensor._version
