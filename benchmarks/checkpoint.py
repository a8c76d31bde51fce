"""Loads GPT-2 (whole, into a model, by slice, mapped, from S3), and saves it from one rank and from two.

Files are in the page cache. The S3 row needs SeaweedFS's `weed` on PATH. Arguments pick rows by name.
"""

import asyncio
import contextlib
import functools
import inspect
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import aiotensor as at
import floors
from harness import OURS, Heartbeat, Row, Timing, Trial, duration, main, race, set_aside

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from benchmarks import checkpoint_ranks  # noqa: E402
from tests.files.ranks import launch  # noqa: E402
from tests.files.servers import s3_options, s3_server  # noqa: E402

MiB = 1 << 20
MOST_DELAY = 0.010
MOST_MEMORY = 1.1  # times the size of what is loaded
MOST_EXTRA_MEMORY = 64 * MiB
REQUEST_DELAY = 0.020
STEPS = 6  # that are timed after a save
FLOOR = "one pread on every core, into fresh memory"

# A process of its own, since the kernel keeps one high-water mark for each.
MEMORY_PROBE = """
import sys, numpy as np, aiotensor as at
stored = at.run(at.describe(sys.argv[1]))
options = {options}
with at.Runtime("cpu") as rt:
    print(open("/proc/self/status").read())
    at.load_blocking(rt, sys.argv[1], **options)
print(open("/proc/self/status").read())
"""
MAPPING_PROBE = """
import re, sys, aiotensor as at
with at.Runtime("cpu") as rt:
    at.run(at.describe(sys.argv[1]))
    print(1024 * int(re.findall(r"Pss_Anon: *(\\d+)", open("/proc/self/smaps_rollup").read())[0]), flush=True)
    weights = at.load_blocking(rt, sys.argv[1], mapped=True, framework="numpy")
    print(sum(weight.view("u1").max() > 0 for weight in weights.values()), flush=True)
    sys.stdin.read()
"""
INTO = "{'into': {name: np.ones(*info) for name, info in stored.items()}}"
QUARTERS = """dict(
    names=(names := [name for name, info in stored.items() if len(info.shape) == 2]),
    slices={name: np.s_[:, : stored[name].shape[1] // 4] for name in names},
)"""


def peak_memory(path: str, options: str = "{}") -> int:
    """By how many bytes resident memory rose, at its highest, during a load."""
    probe = MEMORY_PROBE.format(options=options)
    report = subprocess.check_output([sys.executable, "-c", probe, path], text=True)
    before = re.findall(r"VmRSS:\s*(\d+) kB", report)[0]
    highest = re.findall(r"VmHWM:\s*(\d+) kB", report)[-1]
    return (int(highest) - int(before)) * 1024


def proportional_memory(pid: int, path: str) -> int:
    """A process's own memory, and its share of the pages of `path` that it has mapped with others."""
    own = re.findall(r"Pss_Anon: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    pattern = rf"{re.escape(os.path.realpath(path))}\n.*?\nPss: *(\d+)"
    return 1024 * sum(map(int, own + re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.S)))


def wake_pages(nbytes: int) -> None:
    """Touch pages and free them. A hypervisor may take idle ones back, and whoever came next would pay."""
    np.ones(nbytes, np.uint8)


def verdict(met: bool) -> str:
    return "" if met else ", MISSED"


def check(tensors: dict[str, Any], expected: dict[str, np.ndarray]) -> None:
    assert tensors.keys() == expected.keys()
    assert all(np.array_equal(np.asarray(tensors[name]), expected[name]) for name in expected)


class Loads:
    """Trials of loads that must give `expected`. It notes how late each made the loop."""

    def __init__(self, expected: dict[str, np.ndarray], prepare: Callable[[], object] | None = None) -> None:
        self.nbytes = sum(array.nbytes for array in expected.values())
        self._expected = expected
        self._prepare = prepare or (lambda: wake_pages(2 * self.nbytes))
        self._delays: dict[str, list[float]] = {}

    def trial(self, name: str, load: Callable[..., Any]) -> dict[str, Trial]:
        """An async `load` is given a runtime. A plain one runs on a thread."""

        async def run() -> float:
            self._prepare()
            async with at.Runtime("cpu") as rt:  # a new one each round, so that no page comes from its cache
                async with Heartbeat() as heartbeat:
                    start = time.perf_counter()
                    tensors = await (
                        load(rt) if inspect.iscoroutinefunction(load) else asyncio.to_thread(load)
                    )
                    seconds = time.perf_counter() - start
                self._delays.setdefault(name, []).append(heartbeat.worst)
                check(tensors, self._expected)
            return seconds

        return {name: run}

    def lateness(self) -> list[str]:
        worst = {name: max(rounds[1:]) for name, rounds in self._delays.items()}  # the first round warms up
        ours = worst.pop(OURS)
        return [
            f"worst loop delay {duration(ours)} (target {duration(MOST_DELAY)}{verdict(ours <= MOST_DELAY)})",
            f"the best peer's {duration(min(worst.values()))}",
        ]


def loading(path: str, **options: Any) -> Callable[[at.Runtime], Awaitable[Any]]:
    async def load(rt: at.Runtime) -> Any:
        return await at.load(rt, path, **options)

    return load


async def fresh(path: str, expected: dict[str, np.ndarray]) -> Row:
    loads, size = Loads(expected), os.path.getsize(path)

    def torch_and_clone() -> dict[str, Any]:
        # Without the clone its tensors are a mapping of the file, and nothing has been read.
        return {name: tensor.clone() for name, tensor in load_file(path).items()}

    def floor() -> float:
        wake_pages(2 * size)
        target = floors.fresh(size)
        seconds = floors.read(path, target)
        assert np.array_equal(target, np.memmap(path, mode="r"))
        return seconds

    trials = {
        **loads.trial(OURS, loading(path)),
        **loads.trial("safetensors.numpy.load_file", lambda: safetensors.numpy.load_file(path)),
        **loads.trial("safetensors.torch.load_file + clone", torch_and_clone),
        FLOOR: floor,
    }
    timings = await race(trials, rounds=9)
    memory = peak_memory(path) / size
    notes = [
        f"{size / timings[OURS].median / 1e9:.1f} GB/s; the peers run on a thread",
        f"peak memory {memory:.3f}x the file (target {MOST_MEMORY}x{verdict(memory <= MOST_MEMORY)})",
        *loads.lateness(),
    ]
    return Row(
        f"load GPT-2 ({size / 1e6:.0f} MB)", timings, 2, set_aside(timings, FLOOR), "\n    ".join(notes)
    )


async def into(path: str, expected: dict[str, np.ndarray]) -> Row:
    model = {name: torch.zeros(array.shape) for name, array in expected.items()}
    loads = Loads(expected, lambda: [weight.zero_() for weight in model.values()])

    def load_and_copy() -> dict[str, Any]:
        return {name: model[name].copy_(tensor) for name, tensor in load_file(path).items()}

    trials = loads.trial(OURS, loading(path, into=model))
    timings = await race(trials | loads.trial("safetensors.torch.load_file + copy_", load_and_copy), rounds=9)
    extra = peak_memory(path, INTO)
    target = f"target {MOST_EXTRA_MEMORY // MiB} MiB{verdict(extra < MOST_EXTRA_MEMORY)}"
    notes = [f"{extra / MiB:.0f} MiB of extra memory ({target})", *loads.lateness()]
    return Row("load it into a live model", timings, 1.2, note="\n    ".join(notes))


async def quarter(path: str, expected: dict[str, np.ndarray]) -> Row:
    slices = {name: np.s_[:, : array.shape[1] // 4] for name, array in expected.items() if array.ndim == 2}
    loads = Loads({name: expected[name][key] for name, key in slices.items()})

    def get_slices() -> dict[str, Any]:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_slice(name)[key].contiguous() for name, key in slices.items()}

    trials = loads.trial(OURS, loading(path, names=slices, slices=slices))
    timings = await race(trials | loads.trial("safetensors get_slice + contiguous", get_slices), rounds=9)
    with at.Runtime("cpu") as rt:
        await at.load(rt, path, names=slices, slices=slices)
        whole = sum(expected[name].nbytes for name in slices)
        share = rt.stats().host.peak / whole
    note = (
        f"the pool's peak is {share:.3f}x the whole matrices (target 0.25x{verdict(share <= 0.25)}), "
        f"and resident memory rises by {peak_memory(path, QUARTERS) / whole:.3f}x"
    )
    return Row("load a quarter of the columns of every matrix", timings, 1, note=note)


async def save(path: str, expected: dict[str, np.ndarray]) -> Row:
    from torch.distributed import checkpoint

    warnings.filterwarnings("ignore", module="torch.distributed")  # about there being one process
    state = {name: torch.tensor(array) for name, array in expected.items()}
    layers = [(state[f"h.{n}.mlp.c_fc.weight"], state[f"h.{n}.mlp.c_proj.weight"]) for n in range(12)]
    following: dict[str, list[float]] = {}

    def steps() -> float:
        """In place of training: GPT-2's feed-forward layers on 64 tokens, and an update of every weight."""
        start = time.perf_counter()
        for _ in range(STEPS):
            for up, down in layers:
                torch.ones(64, 768) @ up @ down
            for weight in state.values():
                weight.neg_()
        return time.perf_counter() - start

    def saving(name: str, begin: Callable[[str], Callable[[], object]]) -> dict[str, Trial]:
        def trial() -> float:
            with tempfile.TemporaryDirectory() as folder:
                wake_pages(2 * os.path.getsize(path))
                start = time.perf_counter()
                wait = begin(folder)
                blocked = time.perf_counter() - start
                following.setdefault(name, []).append(steps())
                wait()
                if name == OURS:
                    check(load_file(f"{folder}/a.safetensors"), expected)  # an even number of negations
            return blocked

        return {name: trial}

    with at.Runtime("cpu") as rt:
        trials = saving(OURS, lambda folder: at.save(f"{folder}/a.safetensors", state, rt=rt).wait)
        trials |= saving(
            "torch.distributed.checkpoint.async_save",
            lambda folder: checkpoint.async_save(state, checkpoint_id=folder, no_dist=True).result,
        )
        timings = await race(trials, rounds=5)
    alone = min(steps(), steps())
    notes = [f"the next {STEPS} steps take {duration(alone)} with no save"] + [
        f"and {statistics.median(seconds[1:]) / alone:.2f}x that after {name}"
        for name, seconds in following.items()
    ]
    return Row("the time for which a save blocks training", timings, 2, note="\n    ".join(notes))


async def ranks(path: str, expected: dict[str, np.ndarray]) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        launch((checkpoint_ranks.save, 2, path, folder), (checkpoint_ranks.load, 3, path, folder))
        blocked, (loading, share) = (
            json.loads(Path(folder, f"{job}.json").read_text()) for job in ("save", "load")
        )
    saves, loads = ({name: Timing(seconds) for name, seconds in row.items()} for row in (blocked, loading))
    note = f"a rank reads at most {share:.3f}x its own part (target 1.1x{verdict(share <= 1.1)})"
    return [
        Row("the time for which a save of DTensors blocks the slower of 2 ranks", saves, 2),
        Row("load that on 3 ranks", loads, 1.5, note=note),
    ]


async def mapped(path: str, expected: dict[str, np.ndarray]) -> Row:
    command = [sys.executable, "-c", MAPPING_PROBE, path]
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        probes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        before = sum(int(probe.stdout.readline()) for probe in probes)
        for probe in probes:
            probe.stdout.readline()  # it has touched every page
        after = sum(proportional_memory(probe.pid, path) for probe in probes)
    share = (after - before) / os.path.getsize(path)
    note = f"together they hold {share:.2f}x the file (target {MOST_MEMORY}x{verdict(share <= MOST_MEMORY)})"
    return Row("four processes map it, and read all of it", {}, note=note)


@contextlib.contextmanager
def local_store() -> Iterator[int | None]:
    """The port of an S3 server on loopback, or None if there is none to start."""
    if shutil.which("weed") is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as port:
        yield port


@contextlib.contextmanager
def delayed(port: int) -> Iterator[int]:
    command = [sys.executable, HERE / "delay_proxy.py", str(port), str(REQUEST_DELAY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            yield int(proxy.stdout.readline())
        finally:
            proxy.kill()


async def s3(path: str, expected: dict[str, np.ndarray], port: int | None) -> Row:
    work = f"load it from an S3 server on the same cores, with {duration(REQUEST_DELAY)} of delay a request"
    if port is None:
        return Row(work, {}, note="not measured: SeaweedFS's `weed` is not on PATH")
    from obstore.store import from_url

    plain_http = {"client_options": {"allow_http": True}}
    from_url("s3://models", **s3_options(port, **plain_http)).put("a.safetensors", Path(path))
    with tempfile.TemporaryDirectory() as folder, delayed(port) as delayed_port:
        options = s3_options(delayed_port, **plain_http)
        copy = Path(folder, "a.safetensors")
        loads = Loads(expected, lambda: (copy.unlink(missing_ok=True), wake_pages(2 * os.path.getsize(path))))

        def parts() -> Any:
            return from_url("s3://models", **options).get("a.safetensors").stream(MiB)

        def download() -> None:
            with open(copy, "wb") as file:
                file.writelines(parts())

        async def download_and_load(rt: at.Runtime) -> Any:
            await asyncio.to_thread(download)
            return await at.load(rt, copy)

        def floor() -> float:
            start = time.perf_counter()
            assert sum(map(len, parts())) == os.path.getsize(path)
            return time.perf_counter() - start

        discarding = "one request whose bytes are thrown away"
        trials = {
            **loads.trial(OURS, loading("s3://models/a.safetensors", storage_options=options)),
            **loads.trial("obstore's download to a file + at.load", download_and_load),
            discarding: floor,
        }
        timings = await race(trials, rounds=2)
    return Row(work, timings, 2, set_aside(timings, discarding))


async def measure(names: list[str] | None = None) -> list[Row]:
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    expected = safetensors.numpy.load_file(path)
    rows = {row.__name__: row for row in (fresh, into, quarter, mapped, save, ranks, s3)}
    results = []
    with contextlib.ExitStack() as stack:
        if "s3" in (names or rows):  # started first, since it takes a while to accept large objects
            rows["s3"] = functools.partial(s3, port=stack.enter_context(local_store()))
        for name in names or rows:
            measured = await rows[name](path, expected)
            results += measured if isinstance(measured, list) else [measured]
    return results


if __name__ == "__main__":
    main(lambda: measure(sys.argv[1:]))
