"""A trace tells what ran, where, and what it waited for."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import aiotensor as at


class Timeline:
    def __init__(self, path):
        self.document = json.loads(path.read_text())
        self.events = self.document["traceEvents"]
        self.tracks = {e["tid"]: e["args"]["name"] for e in self.events if e["name"] == "thread_name"}
        self.slices = [{**e, "track": self.tracks[e["tid"]]} for e in self.events if e["ph"] == "X"]

    def all(self, category, name=None):
        return [s for s in self.slices if s["cat"] == category and name in (None, s["name"])]

    def one(self, category, name=None):
        (found,) = self.all(category, name)
        return found

    def around(self, point):
        (found,) = [s for s in self.slices if s["tid"] == point["tid"] and start(s) <= start(point) < stop(s)]
        return found["name"]

    def arrows(self):
        tails = {e["id"]: e for e in self.events if e["ph"] == "s"}
        heads = [e for e in self.events if e["ph"] == "f"]
        assert len(heads) == len(tails) and all(start(tails[e["id"]]) <= start(e) for e in heads)
        return sorted((self.around(tails[e["id"]]), self.around(e)) for e in heads)

    def counter(self, name, key):
        return [e["args"][key] for e in self.events if e["ph"] == "C" and e["name"] == name]


def start(event):
    return round(event["ts"] * 1000)


def stop(event):
    return start(event) + round(event["dur"] * 1000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


async def test_each_operation_is_one_slice_on_its_lane_and_shows_on_its_workers(path):
    with at.Runtime("emulated", workers=2) as rt, rt.trace(path):
        tensor = rt.full(20 << 20, 1, "uint8")
        tensor.to_device()
        tensor.clear()
        await tensor[:1000].to_host()
    timeline = Timeline(path)
    operations = timeline.all("operation")
    assert [(s["name"], s["track"], s["args"]["bytes"]) for s in operations] == [
        ("full", "host lane", 20 << 20),
        ("to_device", "upload lane", 20 << 20),
        ("clear", "device lane", 20 << 20),
        ("to_host", "download lane", 1000),
    ]
    assert all(stop(a) <= start(b) for a, b in itertools.pairwise(operations))
    for operation in operations:
        assert operation["args"]["tensor"] == tensor.id
        parts = timeline.all("worker", operation["name"])
        lane = operation["track"].removesuffix(" lane")
        assert {part["track"] for part in parts} <= {f"{lane} worker 1", f"{lane} worker 2"}
        assert min(map(start, parts)) == start(operation) and max(map(stop, parts)) <= stop(operation)


def test_work_inside_the_call_has_its_own_track(path):
    with at.Runtime("cpu") as rt, rt.trace(path):
        rt.full(1024, 1.5).to_device()
    found = [(s["name"], s["track"], s["args"]["bytes"]) for s in Timeline(path).slices]
    assert found == [("full", "in the call", 4096), ("to_device", "no work", 0)]


async def test_arrows_and_waiting_time_follow_the_dependencies(rt, path):
    tensor = await rt.zeros(16)
    async with rt.trace(path):
        gate = rt.event()
        tensor.fill(1, after=gate)
        values = tensor.numpy()
        gate.set_result()
        await values
    timeline = Timeline(path)
    assert timeline.arrows() == [("event", "fill"), ("fill", "numpy")]
    event, read = timeline.one("wait", "event"), timeline.one("operation", "numpy")
    submitted = start(read) - round(read["args"]["waited_us"] * 1000)
    dispatched = start(read) - round(read["args"]["queued_us"] * 1000)
    assert start(event) < submitted < stop(event) <= stop(timeline.one("operation", "fill")) <= dispatched


async def test_a_lease_spans_its_block_and_arrows_reach_it_through_its_gates(rt, path):
    tensor, other = await rt.zeros(16), await rt.zeros(16)
    async with rt.trace(path):
        gate = rt.event()
        asyncio.get_running_loop().call_soon(gate.set_result)
        async with tensor.on_host(write=True, after=gate):
            await other.fill(2)
    timeline = Timeline(path)
    lease, inside = timeline.one("lease"), timeline.one("operation", "fill")
    assert (lease["name"], lease["track"], lease["args"]["bytes"]) == ("on_host", "leases", 64)
    assert start(lease) <= start(inside) and stop(inside) <= stop(lease)
    assert timeline.arrows() == [("event", "on_host")]


async def test_slices_that_overlap_get_rows_of_their_own(rt, path):
    tensor = await rt.zeros(16)
    async with rt.trace(path):
        async with tensor.on_host(), tensor.on_host():
            pass
        async with tensor.on_host():
            pass
    first, second, third = sorted(Timeline(path).all("lease"), key=start)
    assert first["tid"] == third["tid"] != second["tid"]


async def test_counters_and_memory_waits_follow_the_pool(limited, path):
    rt = limited(4096)
    async with rt.trace(path):
        first = await rt.zeros(4096, "uint8")
        second = rt.full(3000, 1, "uint8")
        first.free()
        await second
        await second.free()
    timeline = Timeline(path)
    in_use = [value for value, _ in itertools.groupby(timeline.counter("host pool", "in_use"))]
    assert in_use == [0, 4096, 0, 3000, 0]
    assert max(timeline.counter("host pool", "waiting")) == 1
    assert timeline.all("wait", "memory")[-1]["args"]["bytes"] == 3000
    assert ("memory", "full") in timeline.arrows()


@pytest.mark.parametrize("blocking", [False, True])
async def test_each_batch_shows_how_long_it_was_waited_for(rt, path, blocking):
    async with at.DataLoader(rt, {"x": np.arange(12)}, batch_size=4) as loader, rt.trace(path):
        count = len(list(loader) if blocking else [batch async for batch in loader])
    waits = Timeline(path).all("loader")
    assert [wait["args"]["batch"] for wait in waits] == [0, 1, 2] and count == 3
    assert all(stop(a) <= start(b) for a, b in itertools.pairwise(waits))


async def test_work_may_begin_before_the_trace_and_end_after_it(rt, path):
    tensor, other = await rt.zeros(16), await rt.zeros(16)
    gate = rt.event()
    async with tensor.on_host(), rt.trace(path):
        other.fill(1, after=gate)
    gate.set_result()
    await other
    timeline = Timeline(path)
    assert {s["name"] for s in timeline.slices if s["args"]["unfinished"]} == {"on_host", "fill", "event"}
    assert start(timeline.one("lease")) == 0


async def test_the_file_is_written_when_the_block_raises(rt, path):
    tensor = await rt.zeros(4)
    with pytest.raises(at.DependencyError):
        async with rt.trace(path):
            gate = rt.event()
            gate.set_exception(KeyError)
            await tensor.fill(1, after=gate)
    assert Timeline(path).one("operation", "fill")["args"]["failed"]
    with pytest.raises(ZeroDivisionError), rt.trace(path):
        raise ZeroDivisionError(await tensor.clear())
    assert [s["name"] for s in Timeline(path).all("operation")] == ["clear"]


@pytest.mark.parametrize("most", [1, 7, 60])
async def test_a_full_trace_keeps_the_start_and_says_what_it_dropped(rt, path, most):
    tensor = await rt.zeros(4)
    async with rt.trace(path, max_records=most):
        gate = rt.event()
        for value in range(100):
            tensor.fill(value, after=gate)
        gate.set_result()
        await tensor
    timeline = Timeline(path)
    kept = len(timeline.slices) + len(timeline.arrows()) + sum(e["ph"] == "C" for e in timeline.events)
    dropped = timeline.document["otherData"]["dropped_records"]
    assert 0 < kept <= most and kept + dropped >= 100 + 199
    assert [e for e in timeline.events if e["ph"] == "i" and f"{dropped} later records" in e["name"]]


def test_mistakes_are_refused_at_entry_and_leave_tracing_usable(rt, path):
    with pytest.raises(FileNotFoundError), rt.trace(path / "nowhere.json"):
        pytest.fail("entered")
    with pytest.raises(IsADirectoryError), rt.trace(path.parent):
        pytest.fail("entered")
    with pytest.raises(TypeError, match="trace: needs the path"):
        rt.trace(3)
    with pytest.raises(ValueError, match="max_records"):
        rt.trace(path, max_records=0)
    inner = path.with_name("inner.json")
    with rt.trace(path):
        with pytest.raises(RuntimeError, match="do not nest"), rt.trace(inner):
            pytest.fail("entered")
        rt.zeros(4).wait()
    timeline = Timeline(path)
    assert timeline.one("operation")["name"] == "zeros" and not inner.exists()
    assert timeline.document["otherData"]["dropped_records"] == 0


def test_a_runtime_may_close_inside_its_trace_and_others_stay_out_of_it(rt, make_runtime, path):
    with rt.trace(path):
        rt.zeros(4)
        make_runtime().full(4, 1).wait()
        rt.close()
    assert Timeline(path).one("operation")["name"] == "zeros"
    with pytest.raises(at.ClosedError), rt.trace(path):
        pytest.fail("entered")


def test_a_forked_child_leaves_the_file_to_its_parent(path):
    script = """if True:
        import os, sys, aiotensor as at
        rt = at.Runtime("cpu")
        gate = rt.event()
        with rt.trace(sys.argv[1]):
            if os.fork() == 0:
                sys.exit(repr(gate) != "<WaitEvent event pending at a fork>")
            assert os.wait()[1] == 0 and os.path.getsize(sys.argv[1]) == 0
            rt.zeros(4)
    """
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=60)
    assert Timeline(path).one("operation")["name"] == "zeros"


async def test_the_loop_runs_while_the_file_is_written_and_cancelling_does_not_cut_it_short(rt, path):
    os.mkfifo(path)
    reader = os.open(path, os.O_RDWR)  # the writer is held once the pipe is full
    tensor = await rt.zeros(4)
    left_block = threading.Event()

    async def traced():
        async with rt.trace(path):
            for value in range(2000):
                tensor.fill(value)
            await tensor
            left_block.set()

    def read_to_the_end():
        text = b""
        while not text.endswith(b"]}\n"):
            text += os.read(reader, 1 << 20)
        os.close(reader)
        return json.loads(text)

    task = asyncio.create_task(traced())
    await asyncio.to_thread(left_block.wait)
    assert task.cancel()
    document = await asyncio.to_thread(read_to_the_end)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sum(event.get("cat") == "operation" for event in document["traceEvents"]) == 2000


def test_the_example_draws_both_loops(tmp_path):
    pytest.importorskip("matplotlib")
    example = Path(__file__).parents[2] / "examples" / "draw_trace.py"
    picture = tmp_path / "overlap.png"
    subprocess.run([sys.executable, example, picture, "--mebibytes", "1", "--keep"], check=True, timeout=100)
    assert picture.read_bytes().startswith(b"\x89PNG")
    for name in ("in_turn.json", "overlapped.json"):
        timeline = Timeline(tmp_path / name)
        assert len(timeline.all("operation", "copy_from")) == len(timeline.all("lease")) == 6


async def test_an_operation_on_no_elements_is_not_drawn_as_a_function(rt, path):
    with rt.trace(path):
        await rt.empty(0).fill(1)
        await at.TensorArray(rt, (2,), "int32").clear()
        await rt.zeros(4)
    tracks = {s["track"] for s in Timeline(path).slices}
    assert tracks and "functions" not in tracks
