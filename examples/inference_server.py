"""A model server with dynamic batching. One bad, late or vanished request harms no other.

python examples/inference_server.py --port 8080
curl 127.0.0.1:8080/classify -d '{"tokens": [5, 17, 3]}'
"""

import argparse
import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from aiohttp import web

import aiotensor as at

VOCABULARY, PADDING, LONGEST = 1000, 0, 512

Model = Callable[[torch.Tensor], torch.Tensor]


class Classifier(torch.nn.Module):
    """A small transformer with random weights. Padding does not change its answers."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, 32)
        self.encode = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.classify = torch.nn.Linear(32, 4)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        padded = tokens == PADDING
        states = self.encode(self.embed(tokens), src_key_padding_mask=padded)
        return self.classify(states.masked_fill(padded[..., None], 0).sum(1) / (~padded).sum(1, keepdim=True))


@dataclass
class Request:
    tokens: np.ndarray
    reply: asyncio.Future[list[float]]  # cancelled once its client has given up


class Batcher:
    """Gathers requests into padded batches, and runs the model on one while it uploads the next."""

    def __init__(self, rt: at.Runtime, model: Model, batch_size: int = 32, backlog: int = 1024) -> None:
        self._rt = rt
        self._model = model
        self._queue: asyncio.Queue[Request] = asyncio.Queue(backlog)
        self._model_is_free = asyncio.Lock()
        self.pipeline = at.Pipeline(self._incoming()).batch(batch_size, max_wait=0.002).map(self._answer, 2)

    def submit(self, tokens: np.ndarray) -> asyncio.Future[list[float]]:
        """Raises QueueFull when the server is too far behind."""
        reply = asyncio.get_running_loop().create_future()
        self._queue.put_nowait(Request(tokens, reply))
        return reply

    async def run(self) -> None:
        async for _ in self.pipeline:
            pass

    async def _incoming(self) -> AsyncIterator[Request]:
        while True:
            yield await self._queue.get()

    async def _answer(self, batch: list[Request]) -> None:
        if not (batch := [request for request in batch if not request.reply.done()]):
            return
        try:
            scores = await self._score([request.tokens for request in batch])
        except Exception as error:
            if len(batch) == 1:
                if not batch[0].reply.done():
                    batch[0].reply.set_exception(error)
                return
        else:
            for request, row in zip(batch, scores.tolist(), strict=True):
                if not request.reply.done():
                    request.reply.set_result(row)
            return
        # The batch was too large for the limit, or one request broke the model. Halving narrows it down.
        await self._answer(batch[: len(batch) // 2])
        await self._answer(batch[len(batch) // 2 :])

    async def _score(self, sequences: list[np.ndarray]) -> np.ndarray:
        tokens = self._rt.stack(sequences, pad_value=PADDING, on_device=True)
        try:
            await tokens
            async with self._model_is_free:
                scores = await asyncio.to_thread(self._forward, tokens)
            return await self._rt.wrap(scores).numpy()
        finally:
            tokens.free()

    def _forward(self, tokens: at.Tensor) -> torch.Tensor:
        try:
            with torch.no_grad():
                return self._model(torch.from_dlpack(tokens))
        except Exception as error:
            failure = RuntimeError(f"the model failed: {error!r}")
        raise failure  # without the model's frames, which hold the batch's memory


def read_tokens(body: object) -> np.ndarray:
    tokens = body.get("tokens") if isinstance(body, dict) else None
    if not isinstance(tokens, list) or not 0 < len(tokens) <= LONGEST:
        raise ValueError(f'the body must be {{"tokens": [...]}}, with 1 to {LONGEST} tokens')
    if not all(type(token) is int and PADDING < token < VOCABULARY for token in tokens):
        raise ValueError(f"each token must be an integer from 1 to {VOCABULARY - 1}")
    return np.array(tokens, np.int64)


def make_app(batcher: Batcher, timeout: float) -> web.Application:
    def refuse(status: int, reason: object) -> web.Response:
        return web.json_response({"error": str(reason)}, status=status)

    async def classify(request: web.Request) -> web.Response:
        try:
            tokens = read_tokens(await request.json())
        except ValueError as error:
            return refuse(400, error)
        try:
            return web.json_response({"scores": await asyncio.wait_for(batcher.submit(tokens), timeout)})
        except TimeoutError:
            return refuse(504, f"no answer within {timeout} s")
        except (asyncio.QueueFull, at.OutOfMemoryError):
            return refuse(503, "the server has no room for this request")
        except RuntimeError as error:
            return refuse(500, error)

    async def stats(request: web.Request) -> web.Response:
        return web.Response(text=f"{batcher.pipeline.stats()}\n")

    app = web.Application()
    app.add_routes([web.post("/classify", classify), web.get("/stats", stats)])
    return app


@asynccontextmanager
async def serving(batcher: Batcher, port: int = 0, timeout: float = 10) -> AsyncIterator[str]:
    """Serve on loopback during the block, and give the address. Leaving answers what is under way."""
    # With handler_cancellation, a client that disconnects cancels its reply, and the model is spared it.
    runner = web.AppRunner(make_app(batcher, timeout), handler_cancellation=True)
    async with asyncio.TaskGroup() as tasks, batcher.pipeline:
        tasks.create_task(batcher.run())
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()


async def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a small PyTorch model on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    parser.add_argument("--memory", default="1MiB", help="the limit for batches, on each side")
    options = parser.parse_args()
    async with at.Runtime(options.device, host_limit=options.memory, device_limit=options.memory) as rt:
        torch.manual_seed(0)
        async with serving(Batcher(rt, Classifier().to(rt.device).eval()), options.port) as address:
            print(f"serving on {address}", flush=True)
            await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        at.run(main())
