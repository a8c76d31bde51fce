"""Whole jobs on a GPU, which `make gpu-check` runs. Elsewhere they are dry-run on the stand-in."""

import contextlib
import importlib
import io
import os
import subprocess
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch

import aiotensor as at
from tests.conftest import DEVICES
from tests.devices import dry_run

ROOT = Path(__file__).parents[2]
CYCLES = 20_000_000  # about 10 ms, by which the card lags behind the host
PIXELS = np.random.default_rng(0).integers(256, size=(512, 3, 32, 32), dtype=np.uint8)
BATCH_BYTES = 32 * PIXELS[0].size * 4


@pytest.fixture(params=["cuda:0", "dry-run"])
def device(request):
    if request.param == "dry-run":
        request.getfixturevalue("stand_in")
    elif request.param not in DEVICES:
        pytest.skip("it needs a GPU; run `make gpu-check`")
    with dry_run.pretending() if request.param == "dry-run" else contextlib.nullcontext():
        yield "cuda:0"


def loader_of(rt, framework):
    return at.DataLoader(rt, PIXELS, 32, convert=at.Convert(scale=0.5), framework=framework)


@contextlib.contextmanager
def loading_meanwhile(rt):
    """Gives a function that returns once a loader, on another thread, has released two more epochs."""
    stopped, epochs = threading.Event(), threading.Semaphore(0)

    def load():
        while not stopped.is_set():
            for _ in loader_of(rt, "torch"):
                pass
            epochs.release()

    def wait_for_releases():
        while epochs.acquire(blocking=False):
            pass
        assert epochs.acquire(timeout=60) and epochs.acquire(timeout=60)

    thread = threading.Thread(target=load)
    thread.start()
    try:
        yield wait_for_releases
    finally:
        stopped.set()
        thread.join()


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_batches_are_not_reused_under_pytorchs_queued_kernels(limited, on_side_stream):
    rt, copies = limited(3 * BATCH_BYTES), []
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        for batch in loader_of(rt, "torch"):
            assert batch.device == torch.empty(0, device="cuda:0").device
            torch.cuda._sleep(CYCLES)
            copies.append(batch * 2)
    torch.cuda.synchronize()
    assert (torch.cat(copies).cpu().numpy() == PIXELS).all()


def test_batches_are_not_reused_under_jitted_jax(limited):
    jax = pytest.importorskip("jax")

    @jax.jit
    def slowly_double(batch, matrix):
        one = jax.lax.fori_loop(0, 20, lambda _, product: product @ matrix, matrix)[0, 0]
        return batch * (one + 1)

    matrix = jax.numpy.eye(2048 if jax.default_backend() == "gpu" else 8)
    copies = [slowly_double(batch, matrix) for batch in loader_of(limited(3 * BATCH_BYTES), "jax")]
    assert (np.concatenate(copies) == PIXELS).all()


def test_jax_takes_a_view_that_is_not_aligned(rt):
    pytest.importorskip("jax")
    tensor = rt.tensor(np.arange(100, dtype=np.float32), on_device=True)
    assert rt.run(lambda array: array.sum(), tensor[1:], framework="jax").wait() == 4950


def test_a_graph_is_captured_while_a_loader_releases_batches(rt):
    source, graph = torch.ones(1024, device="cuda:0"), torch.cuda.CUDAGraph()
    source * 3  # its first use loads the kernel
    with loading_meanwhile(rt) as wait_for_releases, torch.cuda.graph(graph):
        tripled = source * 3
        wait_for_releases()
    graph.replay()
    assert tripled.sum().item() == 3 * 1024


@pytest.mark.filterwarnings("ignore")  # the compiler's advice
def test_a_model_is_compiled_to_graphs_beside_a_loader(rt):
    double = torch.compile(lambda batch: batch * 2, mode="reduce-overhead")
    with loading_meanwhile(rt):
        copies = [double(batch).clone() for batch in loader_of(rt, "torch")]
    assert (torch.cat(copies).cpu().numpy() == PIXELS).all()


async def test_a_function_ends_after_its_kernels(rt):
    def add(array):
        torch.cuda._sleep(CYCLES)
        array += 2

    tensor = rt.full(1 << 18, 1, on_device=True)
    rt.run(add, tensor, writes=tensor, framework="torch")
    assert (await tensor.numpy() == 3).all()


async def test_a_snapshot_follows_queued_kernels_and_loads_into_a_model(rt, tmp_path):
    model, other = (torch.nn.Linear(512, 512, device="cuda:0").requires_grad_(False) for _ in range(2))
    torch.cuda._sleep(CYCLES)
    model.weight.fill_(5)
    snapshot = await rt.snapshot(model.state_dict())
    saved = at.save(tmp_path / "model.safetensors", model.state_dict(), rt=rt)
    model.weight.fill_(6)
    await saved
    await at.load(rt, tmp_path / "model.safetensors", into=other.half().state_dict())
    assert (await snapshot["weight"].numpy() == 5).all() and (other.weight == 5).all()
    assert torch.equal(other.bias, model.bias.half())


def test_a_tensor_on_another_card_than_the_current_one_is_taken(make_runtime):
    if sum(card.name.startswith("cuda") for card in at.devices()) < 2:
        pytest.skip("it needs two cards")
    rt, array = make_runtime("cuda:1"), torch.arange(8, device="cuda:1")
    assert (
        rt.tensor(array).numpy().wait().tolist() == rt.wrap(array).numpy().wait().tolist() == list(range(8))
    )


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("device", ["dry-run"], indirect=True)
def test_the_gpu_benchmark_runs_through(device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    gpu, harness = importlib.import_module("gpu"), importlib.import_module("harness")
    sizes = {"LARGE": 16 << 20, "SIDE": 16, "IMAGES": 8, "BATCH_SIZE": 4, "LOADER_WORKERS": 0, "REPEATS": 2}
    changes = sizes | {"DEVICE": "cpu", "race": lambda trials, rounds=2: harness.race(trials, 2)}
    for name, value in changes.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr("harness.gc", mock.Mock())  # its collections would take most of the time

    async def measure():
        async with at.Runtime("emulated") as rt:  # PyTorch's CPU build cannot reach the stand-in's memory
            return [str(row) async for row in gpu.measure_on(rt)]

    assert len(at.run(measure())) == 9


@pytest.mark.filterwarnings("ignore:'pin_memory' argument", "ignore:.*CUDA is not available")
@pytest.mark.parametrize("device", ["dry-run"], indirect=True)
@pytest.mark.slowest
def test_the_gpu_jobs_run_through(device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    jobs, jpeg = importlib.import_module("gpu_jobs"), io.BytesIO()
    PIL.Image.new("RGB", (64, 48), "teal").save(jpeg, "JPEG")
    sizes = {"IMAGES": 2, "BATCH_SIZE": 2, "LOADER_WORKERS": 0, "CHANNELS": 16, "CHECKPOINT_BYTES": 1 << 20}
    sizes |= {"DEPTH": 4, "WIDTH": 64, "PREFILL": (1, 4)}
    for name, value in (sizes | {"DEVICE": "cpu"}).items():
        monkeypatch.setattr(jobs, name, value)
    monkeypatch.setattr("harness.gc", mock.Mock())  # its collections would take most of the time
    monkeypatch.setattr(jobs, "find_jpegs", lambda: ([jpeg.getvalue()], "one JPEG"))

    async def measure():
        async with at.Runtime("emulated") as rt:
            return [str(row) async for row in jobs.measure_on(rt)]

    assert len(at.run(measure())) == 6


@pytest.mark.parametrize(
    ("started_at", "failing", "outcomes"),
    [
        (0, "nothing", ["passed"] * 5),
        (0, "tests/devices tests/offload", ["passed", "FAILED", "passed", "passed", "passed"]),
        (340, "nothing", ["passed", "OUT", "OUT", "passed", "passed"]),
        (0, "setup.py", ["FAILED"]),
    ],
)
def test_gpu_check_goes_on_after_any_stage_but_the_build(tmp_path, started_at, failing, outcomes):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$*" in *"{failing}"*) exit 1;; esac\n')
    python.chmod(0o755)
    clock = os.environ | {"SECONDS": str(started_at)}
    done = subprocess.run([ROOT / ".ci/gpu-check", python], capture_output=True, text=True, env=clock)
    assert [line.split()[0] for line in done.stdout.rpartition("\n\n")[2].splitlines()] == outcomes
    assert done.returncode == (set(outcomes) != {"passed"})
