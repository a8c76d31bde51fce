"""Pretrains a small GPT on two corpora, mixed by weight. It can stop, and go on with another number of ranks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/mixed_corpora.py run --steps 20
    torchrun --nproc-per-node 3 --master-addr 127.0.0.1 examples/mixed_corpora.py run --steps 40

Each step has the same windows however many ranks share it, so this ends where one run of 40 steps would.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import aiotensor as at

VOCABULARY, CONTEXT, WIDTH = 256, 32, 32
STEP_SIZE = 12  # windows a step, over all ranks
WEIGHTS = {"prose": 0.75, "sums": 0.25}


def write_corpora(folder: Path) -> None:
    """Stands for your tokenizer's output. Here a token is a byte."""
    random = np.random.default_rng(0)
    words = random.choice(["the", "cat", "dog", "sees", "feeds", "a", "bird", "and"], 2000)
    sums = (f"{a}+{b}={a + b};" for a, b in random.integers(0, 50, (100, 2)))
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"prose": " ".join(words), "sums": "".join(sums)}.items():
        np.array(list(text.encode()), np.uint16).tofile(folder / f"{name}.bin")


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(ids) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, ids.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def train(rt: at.Runtime, folder: Path, steps: int, rank: int, world_size: int) -> None:
    corpora = [at.Tokens(folder / f"{name}.bin", CONTEXT + 1, stride=CONTEXT) for name in WEIGHTS]
    loader = at.DataLoader(
        rt,
        at.Mix(corpora, list(WEIGHTS.values())),
        STEP_SIZE // world_size,
        shuffle=True,
        convert=at.Convert("int64"),
        framework="torch",
        rank=rank,
        world_size=world_size,
    )
    torch.manual_seed(0)
    model = GPT().to(rt.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    run = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, step = folder / "checkpoint.safetensors", 0
    if checkpoint.exists():
        step = at.load_blocking(rt, checkpoint, into=run)["step"]
    parallel = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    while step < steps:
        for windows in loader:
            loss = nn.functional.cross_entropy(parallel(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            report(step, rank, loss.item(), windows)
            if step == steps:
                break
    if rank == 0:  # every rank has the same state
        at.save(checkpoint, run | {"step": step}).wait()


def report(step: int, rank: int, loss: float, windows: torch.Tensor) -> None:
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss:.3f}, on {bytes(windows[0].tolist()).decode()!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on every rank that torchrun starts.")
    parser.add_argument("folder", type=Path, help="for the corpora and the checkpoint")
    parser.add_argument("--steps", type=int, default=40, help="stop after this step")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    options = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if STEP_SIZE % world_size:
        parser.error(f"the number of ranks must divide the {STEP_SIZE} windows of a step")

    if rank == 0:
        write_corpora(options.folder)
    with at.Runtime(options.device) as rt:
        if world_size > 1:
            dist.init_process_group("gloo" if rt.device == "cpu" else "nccl")
            dist.barrier()  # the corpora are written
        train(rt, options.folder, options.steps, rank, world_size)
        if world_size > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
