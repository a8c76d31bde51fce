"""Serving: tensors between processes, the cost of batching a request, and a whole image server.

A crossing is timed from before the send until the sender has the reply, a number on a plain socket.
Each tensor is new, as a request's would be. The image servers run in processes of their own, and share the
machine with the clients. AIOTENSOR_BENCH_JPEGS names the JPEGs to send, as for images.py.
"""

import asyncio
import io
import json
import multiprocessing
import pickle
import re
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.multiprocessing
import uvicorn
from PIL import Image

import aiotensor as at
from harness import OURS, Heartbeat, Row, Timing, main, race, set_aside
from images import MEAN, STD, find_jpegs

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from inference_server import Classifier, make_app

QUEUE, PICKLE, COPY = "a torch.multiprocessing queue", "pickling over a socket", "one copy"
BY_HAND, PILLOW = "a queue and futures", "Pillow and to_thread"
CLIENTS, REQUESTS, ROUNDS = 32, 320, 5


@contextmanager
def process(target: Callable[..., None], *arguments: Any) -> Iterator[None]:
    child = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


# Tensors between processes


def ends(tensor: torch.Tensor) -> float:
    values = tensor.numpy()
    return float(values[0] + values[-1])


def write_pickle(sock: socket.socket, value: Any) -> None:
    data = pickle.dumps(value, protocol=5)
    sock.sendmsg([len(data).to_bytes(8), data])  # a blocking socket takes all of it


def read_pickle(sock: socket.socket) -> Any:
    return pickle.loads(sock.recv(int.from_bytes(sock.recv(8, socket.MSG_WAITALL)), socket.MSG_WAITALL))


def receive_tensors(channel_end: socket.socket, queue: Any, sock: socket.socket) -> None:
    """A thread for each contender. Only one has work at a time."""

    def from_queue() -> None:
        while True:
            write_pickle(sock, ends(queue.get()))

    def from_socket() -> None:
        while True:
            write_pickle(sock, ends(torch.from_numpy(read_pickle(sock))))

    async def from_channel() -> None:
        async with at.Runtime("cpu") as rt, at.Channel(rt, channel_end) as channel:
            while True:
                write_pickle(sock, ends(await channel.receive(framework="torch")))

    for receive in from_queue, from_socket:
        threading.Thread(target=receive, daemon=True).start()
    with suppress(EOFError):
        at.run(from_channel())


async def crossings() -> list[Row]:
    async def by_channel(tensor: torch.Tensor) -> float:
        await channel.send(tensor)
        return read_pickle(sock)

    async def by_queue(tensor: torch.Tensor) -> float:
        queue.put(tensor)
        return read_pickle(sock)

    async def by_pickle(tensor: torch.Tensor) -> float:
        write_pickle(sock, tensor.numpy())  # which pickles several times as fast as the tensor
        return read_pickle(sock)

    async def by_copy(tensor: torch.Tensor) -> float:
        np.copyto(target[: len(tensor)].numpy(), tensor.numpy())
        return ends(target[: len(tensor)])

    async def trial(cross: Callable[[torch.Tensor], Awaitable[float]], nbytes: int, count: int) -> float:
        tensors = [torch.from_numpy(np.full(nbytes // 4, number, np.float32)) for number in range(count)]
        began = time.perf_counter()
        replies = [await cross(tensor) for tensor in tensors]
        seconds = time.perf_counter() - began
        assert replies == [2 * number for number in range(count)]
        return seconds / count

    async def timings(nbytes: int, count: int) -> dict[str, Timing]:
        ways = {OURS: by_channel, QUEUE: by_queue, PICKLE: by_pickle, COPY: by_copy}
        return await race({name: partial(trial, way, nbytes, count) for name, way in ways.items()})

    (ours, channel_end), (sock, pickle_end) = socket.socketpair(), socket.socketpair()
    queue, target = torch.multiprocessing.get_context("spawn").Queue(), torch.zeros(8 << 20)
    with sock, channel_end, pickle_end, process(receive_tensors, channel_end, queue, pickle_end):
        async with at.Runtime("cpu") as rt, at.Channel(rt, ours) as channel:
            large, small = await timings(32 << 20, 4), await timings(64 << 10, 200)
    floor, beside = set_aside(large, COPY), set_aside(small, PICKLE, COPY)
    speed = f"{(32 << 20) / large[OURS].median / 1e9:.1f} GB/s"
    return [
        Row("32 MiB to another process", {OURS: large[OURS], QUEUE: large[QUEUE]}, 5, floor, speed),
        Row("32 MiB to another process, against pickle", {OURS: large[OURS], PICKLE: large[PICKLE]}, 3),
        Row("64 KiB to another process", small, 10, beside),
    ]


# Batching


class QueueBatcher:
    """What servers write for themselves, without a deadline, statistics or a way to close."""

    def __init__(self, fn: Callable[[list[Any]], Awaitable[list[Any]]], max_size: int) -> None:
        self._fn, self._max_size = fn, max_size
        self._queue: asyncio.Queue[tuple[Any, asyncio.Future[Any]]] = asyncio.Queue(256)
        self.task = asyncio.create_task(self._serve())

    async def __call__(self, item: Any) -> Any:
        reply = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((item, reply))
        return await reply

    async def _serve(self) -> None:
        while True:
            batch = [await self._queue.get()]
            while len(batch) < self._max_size and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            batch = [(item, reply) for item, reply in batch if not reply.done()]
            try:
                answers = await self._fn([item for item, _ in batch])
            except Exception as error:
                for _, reply in batch:
                    if not reply.done():
                        reply.set_exception(error)
            else:
                for (_, reply), answer in zip(batch, answers, strict=True):
                    if not reply.done():
                        reply.set_result(answer)


async def batching(callers: int) -> Row:
    each = 20_000 // callers

    async def double(items: list[int]) -> list[int]:
        return [2 * item for item in items]

    async def call(batcher: Callable[[int], Awaitable[int]]) -> None:
        for number in range(each):
            assert await batcher(number) == 2 * number

    async def trial(batcher: Callable[[int], Awaitable[int]]) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(call(batcher) for _ in range(callers)))
        return (time.perf_counter() - began) / (callers * each)

    by_hand = QueueBatcher(double, 32)
    async with at.Batcher(double, 32, max_pending=256) as ours:
        timings = await race({OURS: partial(trial, ours), BY_HAND: partial(trial, by_hand)}, 15)
    by_hand.task.cancel()
    return Row(f"Batching one request, {callers} at a time", timings, 1)


# The image server


class SmallModel(torch.nn.Module):
    """Has the interface of transformers' classifiers, and costs less than preparing its input."""

    config = SimpleNamespace(id2label={number: f"class {number}" for number in range(10)})

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.head = torch.nn.Conv2d(3, 16, 8, stride=8), torch.nn.Linear(16, 10)

    def forward(self, pixels: torch.Tensor) -> SimpleNamespace:
        return SimpleNamespace(logits=self.head(self.patches(pixels).relu().mean((2, 3))))


def prepare_with_pillow(jpeg: bytes) -> torch.Tensor:
    """torchvision's Resize(256), CenterCrop(224), ToTensor and Normalize."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    width, height = (int(256 * side / min(image.size)) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    image = image.resize((width, height), Image.BILINEAR).crop((left, top, left + 224, top + 224))
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().to(torch.float32).div(255)
    return tensor.sub_(torch.tensor(MEAN).view(3, 1, 1)).div_(torch.tensor(STD).view(3, 1, 1))


def serve_images(contender: str, listener: socket.socket) -> None:
    """examples/inference_server.py. The peer differs only in the function that answers a batch."""

    async def with_pillow(jpegs: list[bytes]) -> list[dict[str, float]]:
        images = await asyncio.gather(*(asyncio.to_thread(prepare_with_pillow, jpeg) for jpeg in jpegs))
        return await asyncio.to_thread(lambda: classifier.top_five(torch.stack(images)))

    async def lateness() -> float:
        """The p99 since the last call."""
        p99, heartbeat.delays = heartbeat.p99, []
        return p99

    async def serve() -> None:
        infer = classifier.infer if contender == OURS else with_pillow
        async with at.Batcher(infer, 32, max_wait=0.002, max_pending=256) as batcher, heartbeat:
            (app := make_app(batcher)).post("/lateness")(lateness)
            await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])

    torch.set_num_threads(1)  # its idle threads spin, on the cores that prepare the next batch
    with at.Runtime("cpu") as rt:
        classifier, heartbeat = Classifier(rt, SmallModel()), Heartbeat()
        at.run(serve())


class Connection:
    """The least that is an HTTP client, so that the cores go to the server."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer

    async def post(self, path: bytes, body: bytes = b"") -> Any:
        head = b"POST %s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % (path, len(body))
        self.writer.writelines([head, body])
        reply = await self._reader.readuntil(b"\r\n\r\n")
        length = re.match(rb"HTTP/1.1 200 .*content-length: (\d+)", reply, re.S)
        assert length, reply
        return json.loads(await self._reader.readexactly(int(length[1])))


async def image_server() -> list[Row]:
    jpegs, note = find_jpegs()
    latency: dict[str, list[float]] = {OURS: [], PILLOW: []}
    lateness: dict[str, list[float]] = {OURS: [], PILLOW: []}
    best: dict[str, dict[int, float]] = {OURS: {}, PILLOW: {}}

    async def trial(name: str, listener: socket.socket) -> float:
        async def ask(connection: Connection) -> None:
            for number in remaining:
                asked = time.perf_counter()
                best[name][number] = max((await connection.post(b"/classify", jpegs[number])).values())
                waits.append(time.perf_counter() - asked)

        clients = [
            Connection(*await asyncio.open_connection(*listener.getsockname())) for _ in range(CLIENTS)
        ]
        remaining, waits = iter(range(REQUESTS)), []
        await clients[0].post(b"/classify", jpegs[0])
        await clients[0].post(b"/lateness")
        began = time.perf_counter()
        await asyncio.gather(*map(ask, clients))
        seconds = time.perf_counter() - began
        lateness[name].append(await clients[0].post(b"/lateness"))
        latency[name].append(sorted(waits)[len(waits) * 99 // 100])
        for client in clients:
            client.writer.close()
        return seconds / REQUESTS

    with (
        socket.create_server(("127.0.0.1", 0)) as ours,
        socket.create_server(("127.0.0.1", 0)) as theirs,
        process(serve_images, OURS, ours),
        process(serve_images, PILLOW, theirs),
    ):
        timings = await race(
            {OURS: partial(trial, OURS, ours), PILLOW: partial(trial, PILLOW, theirs)}, ROUNDS
        )
    assert all(abs(best[OURS][number] - best[PILLOW][number]) < 1e-3 for number in range(REQUESTS))
    rates = " against ".join(f"{1 / timing.median:.0f}" for timing in timings.values())
    return [
        Row(
            f"An image server with {CLIENTS} clients, a request", timings, 2, note=f"{rates} a second; {note}"
        ),
        Row("p99 latency of that server", {name: Timing(each[1:]) for name, each in latency.items()}),
        Row("p99 lateness of its loop", {name: Timing(each[1:]) for name, each in lateness.items()}),
    ]


async def measure() -> list[Row]:
    return [*await crossings(), await batching(64), await batching(1), *await image_server()]


if __name__ == "__main__":
    main(measure)
