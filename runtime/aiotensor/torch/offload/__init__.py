"""Runs a model that is larger than the device.

`offload` is the public class, and `layers` and `checkpoint` put a model's weights in host memory. Each
parameter becomes a `Weight`, which asks the `cache` for its layer whenever an operation uses it. The cache
uploads into the `arena`, ahead of need by the learnt `order`, and where `eviction` says.
"""

from aiotensor.torch.offload.offload import Offload, OffloadStats

__all__ = ["Offload", "OffloadStats"]
