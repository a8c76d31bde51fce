"""examples/embedding_server.py, driven over loopback by a real client."""

import asyncio
import runpy
import signal
import socket
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
import torch
import uvicorn
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, BertTokenizer

import aiotensor as at
from tests.examples.test_example_server import EXAMPLES, launched, until

example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "embedding_server.py")))


@pytest.fixture
def device():
    return "cpu"  # where the model is


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small BERT that takes 32 tokens."""
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **sizes)).save_pretrained(folder)
    return folder


def expected(name, texts):
    """Each text alone, and so with no padding."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    return [(200, pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)) for mean in means]


async def embed(client, body):
    async with client.post("/embed", data=body) as response:
        return response.status, await response.json()


@asynccontextmanager
async def serving(rt, folder, timeout=60, max_pending=None):
    """The app, whose model notes the shape of each batch and then waits for `gate`."""

    def note(_, __, inputs):
        server.shapes.append(tuple(inputs["input_ids"].shape))
        assert server.gate.wait(30)

    embedder = example.Embedder(rt, folder)
    embedder.model.register_forward_pre_hook(note, with_kwargs=True)
    batcher = at.Batcher(embedder.embed, 64, length=len, max_pending=max_pending)
    server = SimpleNamespace(batcher=batcher, shapes=[], gate=threading.Event())
    app = example.make_app(embedder, batcher, timeout)
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(web.serve([listener]))
        try:
            async with batcher, aiohttp.ClientSession(address) as server.client:
                try:
                    yield server
                finally:
                    server.gate.set()
        finally:
            web.should_exit = True
            await task


async def test_texts_of_similar_length_share_a_batch_and_padding_changes_no_answer(rt, folder):
    texts, tasks = ["a", "b c d", "e " * 30, "f [PAD] a b", "c " * 28], []
    async with serving(rt, folder) as server:
        for text in texts:
            tasks.append(asyncio.create_task(embed(server.client, text)))
            await until(lambda: server.shapes and server.batcher.stats().pending == len(tasks))
        server.gate.set()
        assert await asyncio.gather(*tasks) == expected(folder, texts)
    assert server.shapes == [(1, 3), (2, 6), (2, 32)]


async def test_bad_input_gives_400_with_the_cause(rt, folder):
    causes = {b" \n": "empty", b"\xff\xfe": "utf-8", b"a " * 31: "33 tokens", b"a" * 20_000: "16384 bytes"}
    async with serving(rt, folder) as server:
        for body, cause in causes.items():
            status, answer = await embed(server.client, body)
            assert status == 400 and cause in answer["detail"]
    assert not server.shapes


async def test_a_full_queue_gives_503(rt, folder):
    async with serving(rt, folder, max_pending=1) as server:
        first = asyncio.create_task(embed(server.client, "a"))
        await until(lambda: server.shapes)
        assert (await embed(server.client, "b"))[0] == 503
        server.gate.set()
        assert (await first)[0] == 200


async def test_a_missed_deadline_gives_503(rt, folder):
    async with serving(rt, folder, timeout=0.01) as server:
        assert (await embed(server.client, "a"))[0] == 503
        async with server.client.get("/stats") as response:
            assert (await response.json())["timed_out"] == 1


@pytest.mark.slow
def test_one_command_serves_minilm():
    texts = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Rates rose in März. " * 20]

    async def drive():
        async with launched("embedding_server.py", "--timeout=60") as (process, client):
            answers = await asyncio.gather(*(embed(client, text) for text in texts))
            assert answers == expected(example.MODEL, texts)
            cat, kitten, rates = (np.array(vector) for _, vector in answers)
            assert cat @ kitten > 0.5 > cat @ rates
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in await process.stderr.read() and await process.wait() == 0

    asyncio.run(drive())
