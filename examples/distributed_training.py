"""Data-parallel training: each rank loads its share, and all gradients cross in one all-reduce a step.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed_training.py

Run without torchrun, it trains alone and reaches the same weights.
"""

import argparse
import asyncio
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import aiotensor as at

FEATURES, CLASSES = 16, 4
STEP_SIZE = 64  # samples a step, over all ranks


def make_data(count: int = 2000) -> dict[str, np.ndarray]:
    """Points around one centre for each class. Real data would be paths of .npy files."""
    random = np.random.default_rng(0)
    labels = random.integers(0, CLASSES, count)
    points = random.normal(size=(CLASSES, FEATURES))[labels] + random.normal(size=(count, FEATURES))
    return {"point": points.astype(np.float32), "label": labels}


async def pack_gradients(rt: at.Runtime, model: torch.nn.Module) -> torch.Tensor:
    """Point every parameter's `.grad` into one block, which `backward` then adds to in place."""
    gradients = [
        rt.zeros(parameter.shape, parameter.dtype, on_device=True) for parameter in model.parameters()
    ]
    block = await at.combine_tensor_list_contiguous(gradients)
    # PyTorch writes through these exports. To read the block through aiotensor, call mark_written first.
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = torch.from_dlpack(gradient)
    return torch.from_dlpack(block.tensor)


async def all_reduce(tensor: torch.Tensor) -> None:
    """Sum over the ranks. The loop is free meanwhile."""
    work = dist.all_reduce(tensor, async_op=True)
    await asyncio.to_thread(work.wait)


async def train(rt: at.Runtime, epochs: int, rank: int, world_size: int) -> torch.nn.Module:
    torch.manual_seed(0)  # every rank starts from the same weights
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, CLASSES))
    model.to(rt.device)
    gradients = await pack_gradients(rt, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    shard = {"rank": rank, "world_size": world_size}
    async with at.DataLoader(rt, make_data(), STEP_SIZE // world_size, shuffle=True, **shard) as loader:
        for epoch in range(epochs):
            loader.set_epoch(epoch)
            async for batch in loader:
                scores = model(torch.from_dlpack(batch["point"]))
                loss = torch.nn.functional.cross_entropy(scores, torch.from_dlpack(batch["label"]))
                gradients.zero_()  # not zero_grad(), which would let go of the block
                (loss / world_size).backward()
                if world_size > 1:
                    await all_reduce(gradients)
                optimizer.step()
            if rank == 0:
                print(f"epoch {epoch}: loss {loss.item():.4f}")
    return model


async def main() -> None:
    parser = argparse.ArgumentParser(
        description="Train a small classifier on every rank that torchrun starts."
    )
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save", type=Path, help="a folder for each rank's final weights")
    options = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    async with at.Runtime(options.device) as rt:
        if world_size > 1:
            dist.init_process_group("gloo" if rt.device == "cpu" else "nccl")
        try:
            model = await train(rt, options.epochs, rank, world_size)
        finally:
            if world_size > 1:
                dist.destroy_process_group()
        if options.save:
            torch.save(model.state_dict(), options.save / f"rank{rank}of{world_size}.pt")


if __name__ == "__main__":
    at.run(main())
