"""Serving text: the model of examples/embedding_server.py behind each batcher, and under overload.

Lengths are log-normal, with a median of 30 tokens and a sigma of 1, up to 512. The clients are tasks that
tokenise and call the batcher, with no HTTP. The model has one thread, and every batcher the same bound on
rows x longest. Under overload, work is counted in tokens, so that favouring short texts would gain nothing.
"""

import asyncio
import itertools
import random
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import aiotensor as at
from harness import OURS, Row, main, race

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from embedding_server import BATCH_TOKENS, MODEL, Embedder

FIRST_COME, BUCKETS = "a first-come batcher", "a batcher with buckets by powers of two"
AT_CAPACITY = "itself at capacity, with no deadlines"
CLIENTS, REQUESTS, ROUNDS = 64, 192, 3
TIMEOUT, WINDOW = 1.0, 3.0  # seconds

Embed = Callable[[list[list[int]]], Awaitable[list[Any]]]


class ByHand:
    """What servers write for themselves: the oldest request, and the next of its group that fit."""

    def __init__(self, fn: Embed, group: Callable[[int], int]) -> None:
        self._fn, self._group = fn, group
        self._queue: dict[asyncio.Future[Any], list[int]] = {}
        self._arrived = asyncio.Event()
        self.task = asyncio.create_task(self._serve())

    async def __call__(self, ids: list[int]) -> Any:
        self._queue[reply := asyncio.get_running_loop().create_future()] = ids
        self._arrived.set()
        return await reply

    async def _serve(self) -> None:
        while await self._arrived.wait():
            group, batch, longest = self._group(len(next(iter(self._queue.values())))), [], 0
            for reply, ids in self._queue.items():
                if self._group(len(ids)) == group:
                    if (len(batch) + 1) * (longest := max(longest, len(ids))) > BATCH_TOKENS:
                        break
                    batch.append(reply)
            answers = await self._fn([self._queue.pop(reply) for reply in batch])
            for reply, answer in zip(batch, answers, strict=True):
                reply.set_result(answer)
            await asyncio.sleep(0)  # the callers' next requests join
            if not self._queue:
                self._arrived.clear()


def make_texts(embedder: Embedder, count: int) -> list[str]:
    choose = random.Random(0)
    words = sorted(word for word in embedder.tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = [min(max(round(30 * choose.lognormvariate(0, 1)), 3), 512) for _ in range(count)]
    return [" ".join(choose.choices(words, k=length - 2)) for length in lengths]  # two tokens mark the ends


async def throughput(embedder: Embedder) -> list[Row]:
    texts = make_texts(embedder, REQUESTS)
    batches: dict[str, list[list[int]]] = {OURS: [], FIRST_COME: [], BUCKETS: []}
    answers: dict[str, dict[str, list[float]]] = {name: {} for name in batches}

    async def embed(name: str, batch: list[list[int]]) -> list[Any]:
        batches[name].append([len(ids) for ids in batch])
        return await embedder.embed(batch)

    async def trial(name: str) -> float:
        async def client() -> None:
            for text in remaining:
                answers[name][text] = await batchers[name](embedder.tokenize(text))

        remaining = iter(texts if batches[name] else texts[:8])  # the round that warms up is short
        batches[name].clear()
        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return (time.perf_counter() - began) / len(texts)

    def row(work: str, peer: str, target: float) -> Row:
        rates = " against ".join(f"{1 / timings[name].median:.0f}" for name in (OURS, peer))
        real = " against ".join(
            f"{sum(map(sum, each)) / sum(len(batch) * max(batch) for batch in each):.0%}"
            for each in (batches[OURS], batches[peer])
        )
        note = f"{rates} a second; real tokens: {real}"
        return Row(work, {name: timings[name] for name in (OURS, peer)}, target, note=note)

    peers = {
        FIRST_COME: ByHand(partial(embed, FIRST_COME), lambda _: 0),
        BUCKETS: ByHand(partial(embed, BUCKETS), lambda length: (length - 1).bit_length()),
    }
    async with at.Batcher(partial(embed, OURS), BATCH_TOKENS, length=len) as ours:
        batchers = {OURS: ours, **peers}
        timings = await race({name: partial(trial, name) for name in batchers}, ROUNDS)
    for name, peer in peers.items():
        peer.task.cancel()
        assert all(np.allclose(answers[name][text], answers[OURS][text], atol=1e-4) for text in texts)
    assert all(sum(batch) > 0.75 * len(batch) * max(batch) for batch in batches[OURS])
    return [
        row(f"A sentence embedding, with {CLIENTS} clients", FIRST_COME, 3),
        row("The same, against grouping by length", BUCKETS, 1),
    ]


async def overload(embedder: Embedder) -> Row:
    texts, choose = make_texts(embedder, 1000), random.Random(0)
    mean_tokens = sum(len(embedder.tokenize(text)) for text in texts) / len(texts)
    upcoming = itertools.cycle(texts)
    answered: list[tuple[float, int]] = []  # when, and how many tokens
    capacity: list[float] = []  # seconds for a request of the mean length
    pending: list[int] = []
    resident: list[int] = []

    async def ask(timeout: float | None) -> None:
        asked, ids = time.perf_counter(), embedder.tokenize(next(upcoming))
        with suppress(TimeoutError):
            await batcher(ids, timeout)
            if timeout is None or time.perf_counter() <= asked + timeout:
                answered.append((time.perf_counter(), len(ids)))

    async def steady(load: Callable[[asyncio.TaskGroup, float], Awaitable[None]]) -> float:
        """Seconds for a request, from the end of one batch to the end of another, once the queue is full."""
        answered.clear()
        start = time.perf_counter() + TIMEOUT
        async with asyncio.TaskGroup() as tasks:
            await load(tasks, start + WINDOW)
        first, *_, last = (when for when, _ in answered if start <= when <= start + WINDOW)
        tokens = sum(count for when, count in answered if first + 0.005 < when <= last)
        return (last - first) / tokens * mean_tokens

    async def clients(tasks: asyncio.TaskGroup, end: float) -> None:
        async def client() -> None:
            while time.perf_counter() < end:
                await ask(None)

        for _ in range(CLIENTS):
            tasks.create_task(client())

    async def flood(tasks: asyncio.TaskGroup, end: float) -> None:
        due = time.perf_counter()
        while (due := due + choose.expovariate(5 / min(capacity))) < end:
            await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(ask(TIMEOUT))
        pending.append(batcher.stats().pending)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20)

    async def at_capacity() -> float:
        capacity.append(await steady(clients))
        return capacity[-1]

    async with at.Batcher(embedder.embed, BATCH_TOKENS, length=len) as batcher:
        timings = await race({AT_CAPACITY: at_capacity, OURS: partial(steady, flood)}, ROUNDS)
    note = (
        f"after the first flood and the last: {pending[0]} and {pending[-1]} callers wait, "
        f"and the process has {resident[0]} and {resident[-1]} MiB, the model's memory included"
    )
    return Row(f"An answer within {TIMEOUT:g} s, at five times its capacity", timings, 0.9, note=note)


async def measure() -> list[Row]:
    torch.set_num_threads(1)  # the other core is the clients'
    async with at.Runtime("cpu") as rt:
        embedder = Embedder(rt, MODEL)
        return [*await throughput(embedder), await overload(embedder)]


if __name__ == "__main__":
    main(measure)
