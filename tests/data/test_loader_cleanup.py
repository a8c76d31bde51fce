"""The loader over Python sources: memory limits, and what stopping leaves behind."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import aiotensor as at

ROW = 64
BATCH = 2 * ROW


class Rows:
    """Calls `hook` before each sample."""

    def __init__(self, count=1000, hook=lambda index: None):
        self.count, self.hook = count, hook

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.hook(index)
        return np.full(ROW, index % 256, np.uint8)


class AsyncRows(Rows):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return super().__getitem__(index)


class Stream:
    def __init__(self, *arguments):
        self.rows, self.open = Rows(*arguments), 0

    def __iter__(self):
        self.open += 1
        try:
            yield from map(self.rows.__getitem__, range(len(self.rows)))
        finally:
            self.open -= 1


class AsyncStream(Stream):
    async def __aiter__(self):
        for row in self:
            yield row


SOURCES = [Rows, AsyncRows, Stream, AsyncStream]


def descriptors():
    return len(os.listdir("/dev/fd"))


def workers():
    tasks = asyncio.all_tasks() if asyncio._get_running_loop() else []
    names = [thread.name for thread in threading.enumerate()] + [task.get_name() for task in tasks]
    shared = [f"aiotensor {name}" for name in ("helper", "files", "download", "fetch", "jax fence")]
    return [name for name in names if name.startswith("aiotensor ") and name not in shared]


def held(rt):
    stats = rt.stats()
    return stats.host.in_use + stats.device.in_use + stats.pending


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def until_clean(rt):
    await until(lambda: not workers() and not held(rt))


# Memory


@pytest.mark.parametrize("kind", SOURCES)
async def test_one_batch_of_room_is_enough_if_each_is_dropped(limited, kind):
    seen = []
    async for batch in at.DataLoader(limited(BATCH, memory_timeout=20), kind(20), 2, concurrency=3):
        seen += (await batch.numpy())[:, 0].tolist()
        del batch
    assert seen == list(range(20))


@pytest.mark.parametrize("kind", SOURCES)
async def test_samples_that_are_tensors_do_not_wait_in_the_pool(limited, kind, monkeypatch):
    rt, seen = limited(2 * BATCH, memory_timeout=20), []
    monkeypatch.setattr(Rows, "__getitem__", lambda _, index: {"x": (rt.full(ROW, index, "uint8"),)})
    async for batch in at.DataLoader(rt, kind(40), 2, concurrency=8):
        seen += (await batch["x"][0].numpy())[:, 0].tolist()
        del batch
    assert seen == list(range(40))


@pytest.mark.parametrize("kind", SOURCES)
async def test_nor_do_those_after_a_sample_that_is_an_array(limited, kind, monkeypatch):
    rt, seen = limited(2 * BATCH, memory_timeout=20), []
    monkeypatch.setattr(Rows, "__getitem__", lambda _, i: (np if i == 9 else rt).full(ROW, i, "uint8"))
    async for batch in at.DataLoader(rt, kind(60), 2):
        seen += (await batch.numpy())[:, 0].tolist()
        del batch
    assert seen == list(range(60))


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("room", [2, 4])
def test_prefetch_gives_way_to_the_consumer(limited, kind, room):
    rt = limited(room * BATCH, memory_timeout=20)
    seen = [batch.clone().numpy().wait()[0, 0] for batch in at.DataLoader(rt, kind(60), 2, prefetch=8)]
    assert seen == list(range(0, 60, 2))


def test_plain_for_holds_no_batch_that_the_consumer_has_dropped(limited):
    rt = limited(BATCH, memory_timeout=20)
    for batch in at.DataLoader(rt, Rows(6), 2):
        del batch
        assert not rt.zeros(BATCH, "uint8", on_device=True).numpy().wait().any()


@pytest.mark.parametrize(
    "source", [Rows(40), AsyncRows(40), Stream(40), np.array(list(Stream(40)))], ids=type
)
@pytest.mark.parametrize("on_device", [False, True])
async def test_a_collate_that_stacks_in_the_pool_needs_room_for_one_batch(limited, source, on_device):
    rt, seen = limited(BATCH, memory_timeout=20), []
    loader = at.DataLoader(
        rt, source, 2, concurrency=2, collate=lambda s: (rt.stack(s, on_device=on_device),)
    )
    async for (batch,) in loader:
        seen += (await batch.numpy())[:, 0].tolist()
        del batch
    assert seen == list(range(40))


async def test_such_a_collate_does_not_queue_for_memory_ahead_of_its_turn(limited):
    rt, fetched = limited(BATCH, memory_timeout=20), []
    gate = threading.Event()
    source = Rows(hook=lambda index: (index < 2 or gate.wait(30), fetched.append(index)))
    async with at.DataLoader(rt, source, 2, collate=lambda s: rt.stack(s, on_device=True)) as loader:
        batches = aiter(loader)
        kept = await anext(batches)
        gate.set()
        await until(lambda: 3 in fetched)
    assert not workers()
    assert held(rt) == kept.nbytes


async def test_closing_does_not_wait_for_memory_that_the_consumer_holds(limited):
    rt = limited(BATCH, memory_timeout=None)
    for options in {}, {"collate": lambda samples: rt.stack(samples, on_device=True)}:
        hog = await rt.zeros(BATCH, "uint8", on_device=True)
        async with asyncio.timeout(30), at.DataLoader(rt, Rows(), 2, **options) as loader:
            waiting = asyncio.ensure_future(anext(aiter(loader)))
            await until(lambda: rt.stats().host.waiting or rt.stats().device.waiting)
            waiting.cancel()
        assert not workers()
        hog.free()
        await until_clean(rt)


@pytest.mark.parametrize(("kind", "concurrency"), [(Rows, 1), (Rows, 8), (Stream, 1)])
async def test_threads_work_ahead_while_the_consumer_holds_the_loop(rt, kind, concurrency):
    fetched = [threading.Event() for _ in range(200)]
    source = kind(200, lambda index: fetched[index].set())
    async with at.DataLoader(rt, source, 8, prefetch=4, concurrency=concurrency) as loader:
        async for _ in loader:
            delivered = loader.state_dict()["batch"]
            if delivered == 1:
                await until(fetched[5 * 8 - 1].is_set)
            assert fetched[(delivered + 2) * 8 - 1].wait(30)
            if delivered == 15:
                break


# Stopping


@pytest.mark.parametrize("kind", SOURCES)
async def test_break_leaves_nothing_behind(rt, kind):
    source = kind()
    loader = at.DataLoader(rt, source, 2, concurrency=3)
    for _ in range(10):
        async for batch in loader:
            del batch
            break
    await until_clean(rt)
    assert not getattr(source, "open", 0)


@pytest.mark.parametrize("kind", SOURCES)
def test_break_out_of_plain_for_leaves_nothing_behind_at_once(rt, kind):
    source = kind()
    loader, counts = at.DataLoader(rt, source, 2, concurrency=3), []
    for _ in range(10):
        for batch in loader:
            del batch
            break
        lasting = ["aiotensor loader"] if kind in (AsyncRows, AsyncStream) else []  # the source's one loop
        assert workers() == lasting and not held(rt) and not getattr(source, "open", 0)
        counts.append(descriptors())
    assert counts[-1] <= counts[0]
    del loader
    assert not workers()


@pytest.mark.parametrize("kind", SOURCES)
async def test_an_error_arrives_after_the_cleanup(rt, kind):
    with pytest.raises(ZeroDivisionError) as caught:
        async for batch in at.DataLoader(rt, kind(1000, lambda index: 1 / (index - 7)), 2, concurrency=3):
            del batch
    assert caught.value.__traceback__ and not workers() and not held(rt)


async def test_cancelling_the_consumer_stops_the_epoch_though_its_task_is_kept(rt):
    started, cancelled = [], []

    class Stuck(Rows):
        async def __getitem__(self, index):
            started.append(index)
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(index)

    async def consume():
        async for _ in loader:
            pass

    loader = at.DataLoader(rt, Stuck(), 2, concurrency=4)
    task = asyncio.create_task(consume())
    await until(lambda: len(started) == 4)
    task.cancel()
    await until_clean(rt)
    assert task.cancelled() and sorted(cancelled) == sorted(started)


async def test_a_wait_that_times_out_loses_no_batch(rt):
    gate = threading.Event()
    async with at.DataLoader(rt, Rows(4, lambda index: gate.wait(30)), 2) as loader:
        batches = aiter(loader)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.005)
        gate.set()
        assert [(await batch.numpy())[0, 0] async for batch in batches] == [0, 2]


async def test_two_tasks_cannot_wait_for_the_same_batch(rt):
    async with at.DataLoader(rt, Rows(), 2) as loader:
        batches = aiter(loader)
        first, second = await asyncio.gather(anext(batches), anext(batches), return_exceptions=True)
    assert first.shape == (2, ROW) and "already waiting" in str(second)


@pytest.mark.parametrize("kind", [Rows, Stream])
async def test_a_new_epoch_waits_for_the_call_that_an_abandoned_one_is_in(rt, kind):
    gate, calls = threading.Event(), []
    source = kind(4, lambda index: (calls.append(index), index < 2 or gate.wait(30)))
    async with at.DataLoader(rt, source, 2) as loader:
        async for _ in loader:
            await until(lambda: 2 in calls)
            break
        batches = aiter(loader)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.02)
        assert calls == [0, 1, 2]
        gate.set()
        assert len([batch async for batch in batches]) == 2


async def test_closing_the_loader_ends_a_plain_epoch_that_is_kept(rt):
    with at.DataLoader(rt, Rows(), 2) as loader:
        batches = iter(loader)
        next(batches)
    assert not workers() and not held(rt) and next(batches, None) is None
    async with at.DataLoader(rt, Rows(), 2) as loader:
        batches = iter(loader)
        next(batches)
    assert not workers() and not held(rt) and next(batches, None) is None
    assert loader.epoch == 0


def test_a_finaliser_may_close_the_loader_while_the_consumer_looks_at_its_batch(rt):
    class Closes(bytearray):
        def __del__(self):
            batches.close()

    def fail_first(index):
        if index == 0:
            raise KeyError

    def end_the_copy(error):
        # Between taking the batch and looking at it, and with no call that would drop the source.
        gate.set_result(None)
        while not copied.any():
            pass

    gate, copied = rt.event(), np.zeros(ROW, np.uint8)
    rt.tensor(rt.wrap(np.frombuffer(Closes(b"\1" * ROW), np.uint8)), after=gate).numpy(copied)
    batches = iter(at.DataLoader(rt, Rows(2, fail_first), 2, on_error=end_the_copy))
    assert list(batches) == []


async def test_closing_the_runtime_fails_the_epoch(rt):
    with pytest.raises(at.ClosedError):
        async for _ in at.DataLoader(rt, Rows(), 2):
            await rt.aclose()
    assert not workers()


def test_ctrl_c_while_waiting_leaves_nothing_behind(rt):
    def interrupt(index):
        if index == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        for batch in at.DataLoader(rt, Rows(10**9, interrupt), 10**5):
            del batch
    assert caught.value.__traceback__ and not workers() and not held(rt)


SCRIPT = """
import os, signal, sys, threading
import aiotensor as at

class Stuck:
    def __len__(self):
        return 100
    def __getitem__(self, index):
        if index == 1:
            INTERRUPT and os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait(STUCK)
        return index

async def main():
    async for batch in loader:
        if not INTERRUPT:
            sys.exit(3)

loader = at.DataLoader(at.Runtime("emulated"), Stuck(), 1)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("INTERRUPT, STUCK = False, None; kept = iter(loader); next(kept)", 0),
        ("INTERRUPT, STUCK = False, 0.05; at.run(main())", 3),
        ("INTERRUPT, STUCK = True, None; list(loader)", -signal.SIGINT),
        ("INTERRUPT, STUCK = True, 0.05; at.run(main())", -signal.SIGINT),
    ],
)
def test_the_process_exits_with_an_epoch_under_way(ending, status):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT + ending], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == status, result.stderr
    assert result.stderr.endswith("KeyboardInterrupt\n") if status < 0 else not result.stderr
