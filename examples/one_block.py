"""Hundreds of small parameters, updated on the host and uploaded as one block.

Usage: python examples/one_block.py [device]
"""

import sys

import numpy as np

import aiotensor as at

LAYERS, STEPS = 200, 3


async def main(device: str) -> None:
    async with at.Runtime(device) as rt:
        parameters = {}
        for layer in range(LAYERS):
            parameters[f"{layer}.weight"] = rt.full((16, 16), layer)
            parameters[f"{layer}.bias"] = rt.zeros(16)

        # Each tensor now lives in its slot of the block, and keeps its shape and values.
        block = await at.combine_tensor_list_contiguous(parameters.values())
        print(f"{len(parameters)} tensors of {sum(block.before_padding_sizes)} bytes in all")

        for step in range(STEPS):
            async with block.tensor.on_host(write=True) as flat:
                flat += 0.5  # one update for every parameter
            await block.tensor.to_device()  # and one transfer
            assert all(tensor.sync_status is at.SyncStatus.NO_NEED_SYNC for tensor in parameters.values())
            print(f"step {step}: {rt.stats().bytes_to_device} bytes have crossed to {rt.device}")

        await block.tensor.to_device(keep_host=False)
        assert np.all(await parameters["7.weight"].numpy() == 7 + 0.5 * STEPS)


if __name__ == "__main__":
    at.run(main(sys.argv[1] if len(sys.argv) > 1 else "emulated"))
