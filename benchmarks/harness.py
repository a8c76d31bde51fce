"""Measures contenders in turns, so that whatever else the machine is doing hits them all alike.

A benchmark is a module with `async def measure() -> list[Row]`, and `main(measure)` at its foot.
"""

import asyncio
import gc
import inspect
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import aiotensor as at

OURS = "aiotensor"

# One round of work, which checks its own result. It returns the seconds that count.
Trial = Callable[[], float | Awaitable[float]]


@dataclass(frozen=True)
class Timing:
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return f"{duration(self.median)} ±{50 * (high - low) / self.median:.0f}%"


@dataclass(frozen=True)
class Row:
    """`timings` has OURS and the peers; the ratio is against the best peer. `floors` are only shown."""

    work: str
    timings: dict[str, Timing]
    target: float | None = None
    floors: dict[str, Timing] = field(default_factory=dict)
    note: str = ""

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.timings if name != OURS]
        return min(peers, key=lambda name: self.timings[name].median, default=None)

    @property
    def ratio(self) -> float | None:
        peer = self.best_peer
        return None if peer is None else self.timings[peer].median / self.timings[OURS].median

    def __str__(self) -> str:
        lines = [self.work]
        if self.ratio is not None:
            lines[0] += f": {self.ratio:.2f}x {self.best_peer}"
        if self.ratio is not None and self.target is not None:
            lines[0] += f" (target {self.target:g}x{'' if self.ratio >= self.target else ', MISSED'})"
        lines += [f"    {name:<48} {timing}" for name, timing in (self.timings | self.floors).items()]
        return "\n".join([*lines, f"    {self.note}"] if self.note else lines)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


async def race(trials: Mapping[str, Trial], rounds: int = 9) -> dict[str, Timing]:
    """Run each trial once to warm up, then `rounds` times in turn, starting with another each round."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    names = list(trials)
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            await asyncio.sleep(0.02)  # lets the last contender's threads go to sleep
            result = trials[name]()
            samples[name].append(await result if inspect.isawaitable(result) else result)
    return {name: Timing(seconds[1:]) for name, seconds in samples.items()}


def set_aside(timings: dict[str, Timing], *floors: str) -> dict[str, Timing]:
    """Take the floors out of a race's timings, so that they do not count as peers."""
    return {name: timings.pop(name) for name in floors}


class Heartbeat:
    """While it is entered, a task asks to be woken every millisecond and notes how late it was."""

    def __init__(self) -> None:
        self.delays: list[float] = []

    async def _beat(self) -> None:
        while self._running:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            self.delays.append(max(time.perf_counter() - due, 0))

    async def __aenter__(self) -> Self:
        self._running = True
        self._task = asyncio.create_task(self._beat())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._running = False
        await self._task  # its last beat counts: a loop that was blocked throughout has no other

    @property
    def worst(self) -> float:
        return max(self.delays)

    @property
    def p99(self) -> float:
        return sorted(self.delays)[len(self.delays) * 99 // 100]


def main(measure: Callable[[], Coroutine[Any, Any, list[Row]]]) -> None:
    for row in at.run(measure()):
        print(row)
