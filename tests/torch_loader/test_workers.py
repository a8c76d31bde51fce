"""Worker processes: their shared memory, their failures, and their end."""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from aiotensor.torch import DataLoader
from tests.torch_loader import oracle
from tests.torch_loader.oracle import Numbers, assert_same, forking

FORK = multiprocessing.get_context("fork")
ROW = 1 << 16  # float32s


class Calling(Numbers):
    def __init__(self, function, length=oracle.LENGTH):
        super().__init__(length)
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


def rows(length):
    return Calling(lambda index: torch.full((ROW,), float(index)), length)


def is_row(batch, index):
    return bool((batch == index).all())


def descriptors():
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append((os.readlink(path), path))
    return found


def shared_files():
    return [path for target, path in descriptors() if "memfd:aiotensor" in target]


def resident(file):
    return os.stat(file).st_blocks * 512


class Marked(torch.Tensor):
    pass


class Boxes:
    def __init__(self, corners):
        self.corners = corners


def test_whatever_a_collate_returns_comes_back_as_it_was():
    def everything(_):
        large = torch.arange(40_000.0).view(200, 200)
        frozen = np.arange(9000)
        frozen.flags.writeable = False
        stacked = data.default_collate([large, large])
        return [
            [large, large.T, large[3], large[:, 5], large[:1].expand(300, 200), torch.empty(0, 3)],
            [stacked, stacked[1, 1:], stacked.numpy(), stacked[0].numpy(), large.bfloat16(), large.max()],
            [large.to_sparse(), large.cfloat().conj(), large.clone().requires_grad_()],
            [torch.nn.Parameter(large), large.as_subclass(Marked)],
            data.default_collate([large.as_subclass(Marked)] * 2),
            [frozen, np.asfortranarray(large), np.arange(9000)[::2], np.array(["a", None]), b"x" * 2**20],
        ]

    loader = DataLoader([0], collate_fn=lambda _: (everything(_), Boxes(torch.ones(ROW))), **forking(1))
    with torch.sparse.check_sparse_tensor_invariants():
        ((batch, boxes),) = loader
    assert_same(batch, everything(None))
    assert is_row(boxes.corners, 1) and batch[-1][0].flags.writeable
    assert batch[0][1].stride() == (1, 200)
    assert batch[0][2].untyped_storage().nbytes() == 800  # and not all of the tensor that it was a row of


def test_memory_is_reused_and_default_collate_stacks_straight_into_it():
    def collate(samples):
        batch = data.default_collate(samples)
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [(*(int(end, 16) for end in line[0].split("-")), line[5:]) for line in maps]
        return batch, next(name[0] for start, stop, name in spans if start <= batch.data_ptr() < stop)

    before = set(shared_files())
    loader = DataLoader(rows(60), collate_fn=collate, **forking(1, persistent_workers=True))
    for index, (batch, place) in enumerate(loader):
        assert is_row(batch, index) and place == "/memfd:aiotensor"
    (file,) = set(shared_files()) - before
    assert resident(file) < 8 * 4 * ROW


def test_a_whole_epoch_can_be_kept_with_no_descriptors_and_nothing_in_dev_shm():
    before = len(descriptors())
    kept = list(DataLoader(rows(300), **forking(2)))  # 75 MiB, where Docker's /dev/shm has 64
    assert all(is_row(batch, index) for index, batch in enumerate(kept)) and len(kept) == 300
    assert len(descriptors()) <= before and "/dev/shm/torch" not in Path("/proc/self/maps").read_text()


def test_one_kept_batch_does_not_keep_the_memory_of_the_others():
    before = set(shared_files())
    batches = iter(DataLoader(rows(20), **forking(1)))
    (file,) = set(shared_files()) - before
    with open(file, "rb") as memory:
        kept = list(batches)[7]
        assert is_row(kept, 7) and resident(memory.fileno()) < 3 * 4 * ROW


def test_the_memory_of_ended_workers_is_freed_though_a_child_has_its_file():
    before = set(shared_files())
    batches = iter(DataLoader(rows(20), **forking(1)))
    (file,) = set(shared_files()) - before
    with open(file, "rb") as memory:
        assert sum(1 for _ in batches) == 20 and resident(memory.fileno()) < ROW


def test_a_batch_that_the_worker_keeps_is_not_reused_under_it():
    cache = []

    def collate(samples):
        cache.append(data.default_collate(samples))
        return cache[-1], cache[0]

    for index, (batch, first) in enumerate(DataLoader(rows(12), collate_fn=collate, **forking(1))):
        assert is_row(batch, index) and is_row(first, 0)


def test_a_batch_that_a_forked_child_has_is_not_reused_under_it():
    batches, go = iter(DataLoader(rows(12), **forking(1))), FORK.Event()
    held = [next(batches).numpy()]
    child = FORK.Process(target=lambda: (go.wait(), os._exit(not is_row(held[0], 0))))
    child.start()
    held[0] = None
    assert all(is_row(batch, index) for index, batch in enumerate(batches, 1))
    go.set()
    child.join()
    assert child.exitcode == 0


def test_indices_that_overflow_the_socket_arrive():
    loader = DataLoader(range(600_000), 200_000, collate_fn=sum, **forking(1))
    assert sum(loader) == sum(range(600_000))


def test_out_of_order_passes_a_worker_that_is_stuck():
    go = FORK.Event()
    dataset = Calling(lambda index: go.wait() * 0 if index == 0 else index, 12)
    batches = iter(DataLoader(dataset, None, **forking(2, in_order=False)))
    early = [next(batches) for _ in range(10)]
    go.set()
    assert 0 not in early and sorted([*early, *batches]) == list(range(12))


class TestFailures:
    def test_an_error_has_its_type_and_traceback_and_the_loop_can_go_on(self):
        class Local(Exception):
            pass

        def read_sample(index):
            if index == 2:
                raise Local("mine")
            return {0: 0, 3: lambda: 0, 4: 4}[index]

        batches = iter(DataLoader(Calling(read_sample, 5), None, **forking(2)))
        assert next(batches) == 0
        with pytest.raises(KeyError, match=r"(?s)worker process 1.*Traceback.*in read_sample"):
            next(batches)
        with pytest.raises(RuntimeError, match="Local: mine"):
            next(batches)
        with pytest.raises(Exception, match="(pickle|get) local object"):
            next(batches)
        assert list(batches) == [4]

    def test_workers_need_something_to_prefetch(self):
        with pytest.raises(AssertionError, match="prefetch_factor"):
            iter(DataLoader(Numbers(), **forking(1, prefetch_factor=0)))

    def test_an_error_of_worker_init_fn_is_raised(self):
        with pytest.raises(ZeroDivisionError, match="worker process 0"):
            next(iter(DataLoader(Numbers(), worker_init_fn=lambda worker: 1 / worker, **forking(1))))

    @pytest.mark.parametrize(
        ("end", "cause"),
        [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal SIGKILL"), (lambda: os._exit(3), "code 3")],
    )
    def test_a_dead_worker_is_named_and_the_next_loop_has_new_ones(self, end, cause):
        once = FORK.Semaphore(1)
        dataset = Calling(lambda index: end() if index == 3 and once.acquire(False) else index, 8)
        loader = DataLoader(dataset, None, **forking(2, persistent_workers=True))
        batches = iter(loader)
        for _ in range(2):  # and asking again does not look like the end of the epoch
            with pytest.raises(RuntimeError, match=rf"worker 1 \(pid \d+\) exited unexpectedly.*{cause}"):
                list(batches)
        assert list(loader) == list(range(8))

    def test_a_death_is_seen_though_another_thread_forked_as_the_worker_started(self, monkeypatch):
        bystander, start = FORK.Process(target=signal.pause), FORK.Process.start

        def start_both(process):
            forker = threading.Thread(target=start, args=[bystander])
            forker.start()
            forker.join()
            start(process)

        monkeypatch.setattr(FORK.Process, "start", start_both)
        try:
            with pytest.raises(RuntimeError, match="exited unexpectedly"):
                list(DataLoader(Calling(os._exit), **forking(1, timeout=30)))
        finally:
            bystander.kill()
            bystander.join()

    def test_a_timeout_says_who_is_late_and_loses_nothing(self):
        go = FORK.Event()
        loader = DataLoader(Calling(lambda index: go.wait() * index, 3), None, **forking(1, timeout=0.05))
        batches, seen = iter(loader), []
        with pytest.raises(RuntimeError, match="timed out after 0.05 seconds.* batch 0 from worker 0"):
            next(batches)
        go.set()
        while len(seen) < 3:
            with contextlib.suppress(RuntimeError):
                seen.append(next(batches))
        assert seen == [0, 1, 2]


def has_ended(pid, timeout=0):
    # pidfd_open, which conda's Python lacks. It has this number on every architecture.
    if (handle := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        assert ctypes.get_errno() == errno.ESRCH
        return True
    with open(handle) as process:
        return bool(select.select([process], [], [], timeout)[0])


class TestEnding:
    def test_workers_end_with_the_iterator_or_if_persistent_with_the_loader(self):
        dataset = Calling(lambda index: os.getpid())
        pid = next(iter(DataLoader(dataset, None, **forking(1))))
        assert has_ended(pid)
        loader = DataLoader(dataset, None, **forking(1, persistent_workers=True))
        (pid,) = {next(iter(loader)), *loader}
        os.kill(pid, signal.SIGINT)  # Ctrl-C in a notebook
        assert set(loader) == {pid}
        del loader
        assert has_ended(pid)

    def test_a_stuck_worker_is_killed(self):
        stuck = FORK.Event()
        dataset = Calling(lambda index: (stuck.set(), signal.pause()) if index else os.getpid())
        batches = iter(DataLoader(dataset, None, **forking(1)))
        pid = next(batches)
        stuck.wait()
        batches.close()
        assert has_ended(pid) and list(batches) == []

    @pytest.mark.slow
    @pytest.mark.parametrize("method", ["fork", "forkserver"])
    def test_workers_that_hold_the_gil_end_when_their_parent_is_killed(self, method, tmp_path):
        (tmp_path / "parent.py").write_text(PARENT)
        with subprocess.Popen(
            [sys.executable, tmp_path / "parent.py", method], stdout=subprocess.PIPE
        ) as parent:
            try:
                pids = [int(parent.stdout.readline()) for _ in range(2)]
            finally:
                parent.kill()
        survivors = [pid for pid in pids if not has_ended(pid, 20)]
        for pid in survivors:
            os.kill(pid, signal.SIGKILL)
        assert not survivors

    @pytest.mark.slow
    def test_the_program_exits_while_async_for_has_a_stuck_call(self):
        subprocess.run([sys.executable, "-c", STUCK], check=True, timeout=120)


STUCK = """
import asyncio, threading
from aiotensor.torch import DataLoader

began = threading.Event()
batches = aiter(DataLoader([0], collate_fn=lambda _: (began.set(), threading.Event().wait())))

async def main():
    waiting = asyncio.ensure_future(anext(batches))
    await asyncio.to_thread(began.wait)

asyncio.run(main())
"""

PARENT = """
import ctypes, multiprocessing, os, sys
from aiotensor.torch import DataLoader

def hold_the_gil(samples):
    os.write(1, b"%d\\n" % os.getpid())
    ctypes.PyDLL(None).sleep(100)

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["aiotensor.torch"])
    list(DataLoader(range(4), collate_fn=hold_the_gil, num_workers=2, multiprocessing_context=sys.argv[1]))
"""


def test_persistent_workers_that_are_left_at_exit_end_quietly():
    program = """
from aiotensor.torch import DataLoader

loader = DataLoader(range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
kept = list(loader)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
