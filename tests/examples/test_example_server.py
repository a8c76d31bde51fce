"""examples/inference_server.py and examples/model_process.py, driven over loopback by a real client."""

import asyncio
import io
import os
import re
import runpy
import signal
import socket
import sys
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest
import torch
import uvicorn

import aiotensor as at
from tests.images.pictures import centre, encode, noise, opened, resized

EXAMPLES = Path(__file__).parents[2] / "examples"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "inference_server.py")))

JPEGS = [encode(noise(40, 60, seed) // 4 + np.uint8([30 * seed, 90, 180 - 30 * seed])) for seed in range(6)]


@pytest.fixture
def device():
    return "cpu"  # where the model is


def expected(model, jpeg, tolerance=2e-3):
    """The model's five best classes, for an image that Pillow prepares."""
    pixels = np.asarray(centre(resized(opened(jpeg), 256), 224, 224)) / 255
    pixels = torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), dtype=torch.float32)
    with torch.no_grad():
        scores, classes = model(pixels.permute(2, 0, 1)[None]).logits[0].softmax(0).topk(5)
    names = [model.config.id2label[number] for number in classes.tolist()]
    return 200, pytest.approx(dict(zip(names, scores.tolist(), strict=True)), abs=tolerance)


class Model(torch.nn.Module):
    """Has the interface of transformers' classifiers. It notes its batches, and pauses between its layers."""

    config = SimpleNamespace(id2label=dict(enumerate("abcde")))

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = torch.nn.Linear(3, 8), torch.nn.Linear(8, 5)
        self.sizes, self.gate = [], threading.Event()
        self.gate.set()

    def forward(self, pixels):
        hidden = self.first(pixels.mean((2, 3)))
        self.sizes.append(len(pixels))
        assert self.gate.wait(30)
        return SimpleNamespace(logits=self.second(hidden))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def classify(client, body):
    async with client.post("/classify", data=io.BytesIO(body)) as response:
        return response.status, await response.json()


class Server:
    def __init__(self, rt):
        self.model = Model(0)
        self.classifier = example.Classifier(rt, self.model)
        self.batcher = at.Batcher(self.classifier.infer, 32, max_pending=8)

    async def send(self, *bodies):
        """Tasks for the answers, once the batcher has all the requests."""
        pending = self.batcher.stats().pending + len(bodies)
        tasks = [asyncio.create_task(classify(self.client, body)) for body in bodies]
        await until(lambda: self.batcher.stats().pending == pending)
        return tasks

    async def occupy(self):
        """Hold the model in the middle of a batch of the first image, until its gate is set."""
        self.model.gate.clear()
        (task,) = await self.send(JPEGS[0])
        await until(lambda: self.model.sizes)
        return task

    async def swap(self, checkpoint):
        async with self.client.put("/weights", data=checkpoint) as response:
            return response.status


@asynccontextmanager
async def serving(rt):
    server = Server(rt)
    example.allow_swaps(app := example.make_app(server.batcher), server.classifier)
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(web.serve([listener]))
        try:
            async with server.batcher, aiohttp.ClientSession(address) as server.client:
                try:
                    yield server
                finally:
                    server.model.gate.set()
        finally:
            web.should_exit = True
            await task


async def test_requests_share_a_batch_and_each_gets_its_own_answer(rt):
    async with serving(rt) as server:
        tasks = [await server.occupy(), *await server.send(*JPEGS[1:])]
        server.model.gate.set()
        assert await asyncio.gather(*tasks) == [expected(Model(0), jpeg) for jpeg in JPEGS]
        async with server.client.get("/stats") as response:
            assert (await response.json())["batch_size"]["max"] == 5
    assert server.model.sizes == [1, 5]


async def test_a_bad_image_fails_only_its_own_request(rt):
    async with serving(rt) as server:
        first = await server.occupy()
        good, *bad = await server.send(JPEGS[1], b"", b"no image", JPEGS[2][:700])
        server.model.gate.set()
        assert [status for status, _ in await asyncio.gather(*bad)] == [400] * 3
        assert [await first, await good] == [expected(Model(0), jpeg) for jpeg in JPEGS[:2]]


async def test_overload_gives_503_at_once(rt):
    async with serving(rt) as server:
        tasks = [await server.occupy(), *await server.send(*[JPEGS[0]] * 7)]
        assert (await classify(server.client, JPEGS[0]))[0] == 503
        server.model.gate.set()
        assert await asyncio.gather(*tasks) == [expected(Model(0), JPEGS[0])] * 8


async def test_a_client_that_leaves_costs_no_compute_and_harms_no_other(rt, caplog):
    async with serving(rt) as server:
        in_the_model = await server.occupy()
        waiting, staying = await server.send(*JPEGS[1:3])
        in_the_model.cancel()
        waiting.cancel()
        await until(lambda: server.batcher.stats().cancelled == 2)
        server.model.gate.set()
        assert await staying == expected(Model(0), JPEGS[2])
    assert server.model.sizes == [1, 1] and not caplog.records


async def test_weights_are_swapped_in_place_between_two_batches(rt):
    async with serving(rt) as server:
        address, checkpoint = server.model.second.weight.data_ptr(), await at.dumps(Model(1).state_dict())
        before = await server.occupy()
        swapped = asyncio.create_task(server.swap(checkpoint))
        await until(lambda: not server.classifier.weights["second.bias"].ready)
        (after,) = await server.send(JPEGS[0])
        server.model.gate.set()
        assert await before == expected(Model(0), JPEGS[0]) and await swapped == 204
        assert await after == expected(Model(1), JPEGS[0]) != await before
    assert server.model.second.weight.data_ptr() == address


async def test_a_bad_checkpoint_changes_nothing(rt):
    new = Model(1).state_dict()
    misshapen, lacking = new | {"second.bias": torch.zeros(6)}, {"first.weight": new["first.weight"]}
    async with serving(rt) as server:
        for checkpoint in (await at.dumps(new))[:-1], await at.dumps(misshapen), await at.dumps(lacking):
            assert await server.swap(checkpoint) == 400
        assert await classify(server.client, JPEGS[0]) == expected(Model(0), JPEGS[0])


@asynccontextmanager
async def launched(script, *arguments):
    """The example as a user starts it, and a client of it."""
    command = [sys.executable, EXAMPLES / script, "--port=0", "--device=cpu", *arguments]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        log = ""
        while not (address := re.search(r"http://127\.0\.0\.1:\d+(?= )", log)):
            more = await process.stderr.read(4096)
            assert more, log
            log += more.decode(errors="replace")
        async with aiohttp.ClientSession(address[0]) as client:
            yield process, client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


@pytest.mark.slow
def test_the_model_in_a_process_of_its_own_answers_and_its_death_is_reported(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)
    (model := ResNetForImageClassification(config).eval()).save_pretrained(tmp_path)

    async def drive():
        async with launched("model_process.py", f"--model={tmp_path}") as (process, client):
            *good, bad = await asyncio.gather(*(classify(client, body) for body in [*JPEGS, b"no image"]))
            assert good == [expected(model, jpeg) for jpeg in JPEGS] and bad[0] == 400
            front_end = Path(f"/proc/{process.pid}")
            assert "libtorch" not in (front_end / "maps").read_text()
            children = (front_end / f"task/{process.pid}/children").read_text().split()
            (child,) = [pid for pid in children if "libtorch" in Path(f"/proc/{pid}/maps").read_text()]
            os.kill(int(child), signal.SIGKILL)
            assert await classify(client, JPEGS[0]) == (503, {"detail": "the model's process has ended"})
            assert b"ended with status -9" in await process.stderr.read() and await process.wait() == 1

    asyncio.run(drive())


@pytest.mark.slow
def test_resnet_50_answers_as_with_pillow_and_takes_new_weights():
    from sklearn.datasets import load_sample_image

    model, flower = example.load_model("microsoft/resnet-50"), encode(load_sample_image("flower.jpg"))

    async def drive():
        async with launched("inference_server.py") as (process, client):
            assert await classify(client, flower) == expected(model, flower, tolerance=0.02)
            (weights := model.state_dict())["classifier.1.bias"][1] += 100
            async with client.put("/weights", data=io.BytesIO(await at.dumps(weights))) as response:
                assert response.status == 204, await response.text()
            _, answer = await classify(client, flower)
            assert answer["goldfish, Carassius auratus"] > 0.99
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in await process.stderr.read() and await process.wait() == 0

    asyncio.run(drive())
