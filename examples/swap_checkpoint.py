"""A service that swaps in a new checkpoint while it goes on answering, with a client that keeps asking.

Usage: python examples/swap_checkpoint.py [checkpoint [device]]

The checkpoint is a file, a folder, or a model's name on Hugging Face (default: timm/resnet18.a1_in1k; try
openai-community/gpt2). It needs tqdm, and huggingface_hub to download.
"""

import asyncio
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

import aiotensor as at


@dataclass(frozen=True)
class Model:
    """Stands in for a real one: it answers a number with the length of that row of its largest matrix."""

    name: str
    weights: dict[str, at.Tensor]
    table: at.Tensor

    async def answer(self, request: int) -> float:
        row = await self.table[request % len(self.table)].numpy()
        return float(np.linalg.norm(row.astype("float32")))


class Service:
    def __init__(self, rt: at.Runtime) -> None:
        self.rt = rt
        self.model = Model("blank", {}, rt.zeros((1, 8), on_device=True))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for line in reader:
            model = self.model  # a request ends on the model that it began with
            writer.write(f"{model.name} {await model.answer(int(line)):.4f}\n".encode())
            await writer.drain()
        writer.close()

    async def swap(self, path: str) -> None:
        """If the load fails or is cancelled, the old model stays. Its memory goes with its last request."""
        with tqdm(desc="loading", unit="B", unit_scale=True) as bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            loaded = await at.load(self.rt, path, on_device=True, progress=show)
        weights = loaded if isinstance(loaded, dict) else {"table": loaded}
        table = max(weights.values(), key=lambda tensor: (tensor.ndim == 2, tensor.size))
        self.model = Model("new", weights, table)


async def ask_until_swapped(address: tuple[str, int]) -> None:
    reader, writer = await asyncio.open_connection(*address)
    answers: Counter[str] = Counter()
    slowest = 0.0
    while not answers["new"]:
        start = time.perf_counter()
        writer.write(b"7\n")
        name, value = (await reader.readline()).decode().split()
        slowest = max(slowest, time.perf_counter() - start)
        answers[name] += 1
        await asyncio.sleep(0.001)
    writer.close()
    await writer.wait_closed()
    print(
        f"The old model gave {answers['blank']} answers meanwhile; the slowest took {slowest * 1e3:.1f} ms."
    )
    print(f"The new model answers {value}.")


def locate(checkpoint: str) -> str:
    if os.path.exists(checkpoint):
        return checkpoint
    from huggingface_hub import hf_hub_download

    return hf_hub_download(checkpoint, "model.safetensors")


async def main(checkpoint: str = "timm/resnet18.a1_in1k", device: str = "auto") -> None:
    path = await asyncio.to_thread(locate, checkpoint)
    async with at.Runtime(device) as rt:
        service = Service(rt)
        async with await asyncio.start_server(service.serve, "127.0.0.1", 0) as server:
            client = asyncio.create_task(ask_until_swapped(server.sockets[0].getsockname()))
            await service.swap(path)
            await client
        print(f"{len(service.model.weights)} tensors are on {rt.device}.\n{rt.stats()}")


if __name__ == "__main__":
    at.run(main(*sys.argv[1:]))
