"""A model in a third of its size, beside the same model resident and under Accelerate's offloading.

On "emulated", one core computes and one copies. Accelerate copies nothing when it computes on a CPU, so here
it offloads to files in the page cache. gpu_jobs.py runs the same model on a card.
"""

import copy
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import torch
from torch import nn
from torch.nn import functional

import aiotensor as at
from aiotensor.torch import Offload
from harness import OURS, Row, Trial, main, race, set_aside

DEPTH, WIDTH, HEAD = 12, 768, 64
RESIDENT, ACCELERATE = "the resident model", "Accelerate's disk_offload"
IN_TURN = "copying each block, then computing"


class Block(nn.Module):
    """One of Llama's, without the rotation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width * 8 // 3 // HEAD * HEAD
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.attention_norm(x)
        heads = (
            part(y).unflatten(2, (-1, HEAD)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = x + self.out(
            functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        )
        y = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


def decoder(depth: int, width: int) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(depth))).eval()


def size_of(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def calling(model: nn.Module, x: torch.Tensor, expected: torch.Tensor, calls: int) -> Trial:
    """Calls in a row, after one that is not timed, so that each has as many uploads as in a long run."""

    @torch.no_grad()
    def trial() -> float:
        assert torch.equal(model(x), expected)
        started = perf_counter()
        for _ in range(calls):
            result = model(x)
        assert torch.equal(result, expected)  # which waits for a card
        return (perf_counter() - started) / calls

    return trial


class InTurn(nn.Module):
    """Offloading with no overlap: one block's room, which each block is copied into before it computes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.room = model, copy.deepcopy(model[0])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.model:
            for target, source in zip(self.room.parameters(), block.parameters(), strict=True):
                target.copy_(source)
            x = self.room(x)
        return x


def host_memory() -> tuple[float, float]:
    """The process's memory for the weights once they are added, and at most, over their size."""

    def status(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    with at.Runtime("emulated") as rt, Offload(rt, "1MiB") as device:
        device.add(decoder(1, HEAD))  # which loads the code that adding needs
    before = status("VmRSS")
    model = decoder(DEPTH, WIDTH)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    with at.Runtime("emulated") as rt, Offload(rt, size_of(model) // 3) as device:
        device.add(model)
        return (status("VmRSS") - before) / size_of(model), (status("VmHWM") - before) / size_of(model)


async def measure() -> list[Row]:
    import accelerate

    torch.set_num_threads(1)
    resident, rows = decoder(DEPTH, WIDTH), []
    size = size_of(resident)
    with (
        tempfile.TemporaryDirectory() as folder,
        at.Runtime("emulated", workers=1) as rt,
        Offload(rt, size // 3) as device,
    ):
        models = {
            OURS: device.add(copy.deepcopy(resident)),
            RESIDENT: resident,
            ACCELERATE: accelerate.disk_offload(copy.deepcopy(resident), folder, "cpu"),
            IN_TURN: InTurn(resident),
        }
        # With 16 tokens, copying the weights takes about a third as long as computing with them.
        for tokens, target in (16, 0.85), (1, None):
            x = torch.randn(1, tokens, WIDTH)
            with torch.no_grad():
                expected = resident(x)
            timings = await race({name: calling(model, x, expected, 3) for name, model in models.items()}, 7)
            theirs, floors = set_aside(timings, ACCELERATE), set_aside(timings, IN_TURN)
            work = f"{size / 1e6:.0f} MB of weights in a third of that, {tokens} token{'s' * (tokens > 1)}"
            rows.append(Row(work, timings, target, floors))
            rows.append(Row(f"{work}, against Accelerate", {OURS: timings[OURS]} | theirs))
        assert rt.stats().device.peak <= size // 3
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        held, peak = process.submit(host_memory).result()
    note = f"{held:.3f}x the weights (goal 1.05{'' if held <= 1.05 else ', missed'}), and {peak:.3f}x at most"
    return [*rows, Row("The process's memory for an added model", {}, note=note)]


if __name__ == "__main__":
    main(measure)
