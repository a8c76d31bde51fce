"""A paged KV cache that serves more requests than the device holds, by swapping blocks to the host and back.

Usage: python examples/cache_swap.py [device]
"""

import random
import sys

import numpy as np

import aiotensor as at

BLOCK = (2, 16, 8, 64)  # keys and values, tokens, heads, features: 32 KiB of float16
DEVICE_BLOCKS, HOST_BLOCKS = 64, 256  # the first fill the device limit exactly


class PagedCache:
    """Nothing here awaits: the runtime orders each copy after those that use the same blocks."""

    def __init__(self, rt: at.Runtime) -> None:
        self.device = rt.empty((DEVICE_BLOCKS, *BLOCK), "float16", on_device=True)
        self.host = rt.empty((HOST_BLOCKS, *BLOCK), "float16")
        self.free_on_device, self.free_on_host = list(range(DEVICE_BLOCKS)), list(range(HOST_BLOCKS))
        self.resident: dict[int, list[int]] = {}  # each request's blocks, least recently used first
        self.swapped: dict[int, list[int]] = {}

    def add(self, request: int, values: np.ndarray) -> None:
        self.resident[request] = self.make_room(len(values))
        self.device.copy_from(values, index=self.resident[request])

    def blocks_of(self, request: int) -> list[int]:
        """Where the request's blocks are on the device, once the copies queued so far have run."""
        if request in self.resident:
            blocks = self.resident.pop(request)
        else:
            saved = self.swapped.pop(request)
            blocks = self.make_room(len(saved))
            self.device.copy_from(self.host, index=blocks, source_index=saved)
            self.free_on_host += saved
        self.resident[request] = blocks
        return blocks

    def make_room(self, count: int) -> list[int]:
        while len(self.free_on_device) < count:
            oldest = next(iter(self.resident))
            blocks = self.resident.pop(oldest)
            self.swapped[oldest] = [self.free_on_host.pop() for _ in blocks]
            self.host.copy_from(self.device, index=self.swapped[oldest], source_index=blocks)
            self.free_on_device += blocks
        return [self.free_on_device.pop() for _ in range(count)]


async def main(device: str) -> None:
    choices, numbers = random.Random(0), np.random.default_rng(0)
    requests = [numbers.random((choices.randint(4, 16), *BLOCK)).astype("float16") for _ in range(16)]
    async with at.Runtime(device, device_limit="2MiB") as rt:
        cache = PagedCache(rt)
        for request, values in enumerate(requests):
            cache.add(request, values)

        for request in choices.choices(range(len(requests)), k=50):
            blocks = cache.blocks_of(request)  # an attention kernel would take this table and the cache
            assert np.array_equal(await cache.device[blocks[-1]].numpy(), requests[request][-1])

        stats = rt.stats()
        print(f"{sum(values.nbytes for values in requests) >> 10} KiB of blocks, on {rt.device}")
        print(f"device memory peaked at {stats.device.peak >> 10} of {stats.device.limit >> 10} KiB")
        print(f"{stats.bytes_to_device >> 10} KiB went up and {stats.bytes_to_host >> 10} KiB came down")


if __name__ == "__main__":
    at.run(main(sys.argv[1] if len(sys.argv) > 1 else "emulated"))
