"""Sentence embeddings on FastAPI. Texts of similar length share a batch, and overload is turned away early.

pip install fastapi uvicorn transformers torch
python examples/embedding_server.py --port 8080
curl 127.0.0.1:8080/embed --data-binary "A sentence to embed."
"""

import argparse
import asyncio
from contextlib import suppress
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from transformers import AutoModel, AutoTokenizer

import aiotensor as at

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_TOKENS = 4096  # rows x longest
MOST_BYTES = 16_384  # of a text, so that tokenising one never holds the loop for long


class Embedder:
    """A transformer whose embedding of a text is the mean over its tokens, scaled to length 1."""

    def __init__(self, rt: at.Runtime, name: str) -> None:
        # oneDNN keeps a kernel for each shape that it has met, and nearly every batch here has a new one.
        torch.backends.mkldnn.enabled = False
        self.rt = rt
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).to(rt.device).eval().requires_grad_(False)
        self.most_tokens = min(self.tokenizer.model_max_length, self.model.config.max_position_embeddings)
        self.pad = at.Pad(self.tokenizer.pad_token_id, mask="attention_mask", dtype="int64")

    def tokenize(self, text: str) -> list[int]:
        if not text.strip():
            raise ValueError("the text is empty")
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        if len(ids) > self.most_tokens:
            raise ValueError(f"the text has {len(ids)} tokens, and the model takes {self.most_tokens}")
        return ids

    async def embed(self, texts: list[list[int]]) -> list[list[float]]:
        samples = [{"input_ids": ids} for ids in texts]
        batch = self.rt.stack(samples, convert={"input_ids": self.pad}, on_device=True)
        return await self.rt.run(self.pool, batch, framework="torch")

    def pool(self, batch: dict[str, Any]) -> list[list[float]]:
        states = self.model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(2)
        return torch.nn.functional.normalize(states.sum(1)).tolist()


async def read_text(request: Request) -> str:
    body = b""
    async for part in request.stream():
        if len(body := body + part) > MOST_BYTES:
            raise ValueError(f"the text is longer than {MOST_BYTES} bytes")
    return body.decode("utf-8-sig")


def make_app(embedder: Embedder, batcher: at.Batcher[list[int]], timeout: float) -> FastAPI:
    app = FastAPI()

    @app.post("/embed")
    async def embed(request: Request) -> list[float]:
        try:
            ids = embedder.tokenize(await read_text(request))
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        try:
            return await batcher(ids, timeout=timeout)
        except (TimeoutError, asyncio.QueueFull):
            raise HTTPException(503, "the server is overloaded", {"Retry-After": "1"}) from None

    @app.get("/stats")
    async def stats() -> at.BatcherStats:
        return batcher.stats()

    return app


async def main(options: argparse.Namespace) -> None:
    async with at.Runtime(options.device) as rt:
        embedder = Embedder(rt, options.model)
        async with at.Batcher(embedder.embed, BATCH_TOKENS, length=len, max_pending=1024) as batcher:
            app = make_app(embedder, batcher, options.timeout)
            await uvicorn.Server(uvicorn.Config(app, "127.0.0.1", options.port)).serve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve sentence embeddings on 127.0.0.1.")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--timeout", type=float, default=2, help="seconds in which to answer, or send 503")
    with suppress(KeyboardInterrupt):
        at.run(main(parser.parse_args()))
