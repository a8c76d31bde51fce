"""The limit is real: the pool stays near it, gives idle memory back, and leaves the driver alone."""

import ctypes
import mmap
import random
import time

import numpy as np
import pytest

MIB = 1 << 20
pageable = pytest.mark.parametrize("device", ["cpu", "emulated"], indirect=True)
counted = pytest.mark.parametrize("device", ["stand-in"], indirect=True)


class Footprint:
    """Asks the kernel how much is resident of all the pages that tensors have ever had."""

    def __init__(self, rt):
        self.rt = rt
        self.huge_pages = set()
        self.mincore = ctypes.CDLL(None).mincore

    def make(self, nbytes, value):
        tensor = self.rt.full(nbytes, value, "uint8").wait()
        start = np.asarray(tensor).ctypes.data
        self.huge_pages.update(range(start // (2 * MIB), (start + nbytes - 1) // (2 * MIB) + 1))
        return tensor

    def resident(self):
        flags, pages = np.zeros(2 * MIB // mmap.PAGESIZE, np.uint8), 0
        for number in self.huge_pages:
            start, size = ctypes.c_void_p(number * 2 * MIB), ctypes.c_size_t(2 * MIB)
            if self.mincore(start, size, ctypes.c_void_p(flags.ctypes.data)) == 0:  # or else it is unmapped
                pages += int((flags & 1).sum())
        return pages * mmap.PAGESIZE


def holds(tensor, value):
    array = np.asarray(tensor)
    return array.min() == array.max() == value


@pageable
def test_survivors_pin_no_pages_but_their_own(limited):
    rt = limited(64 * MIB)
    footprint, survivors = Footprint(rt), []
    for size in (2, 4, 7, 10, 15):  # each size has outgrown the holes that the last one left
        work = []
        while rt.stats().host.in_use + size * MIB < 60 * MIB:
            work.append(footprint.make(size * MIB - 4096, 255))
            if len(work) % 4 == 1:
                survivors.append(footprint.make(MIB + 64, len(survivors)))
            survivors.append(footprint.make(4000, len(survivors)))
            assert footprint.resident() <= 76 * MIB
        work.clear()
    rt.trim().wait()
    in_use = rt.stats().host.in_use
    assert in_use <= rt.stats().host.reserved <= in_use + MIB
    assert footprint.resident() <= in_use + 4 * MIB
    assert all(holds(tensor, value) for value, tensor in enumerate(survivors))


@pageable
@pytest.mark.parametrize("seed", range(2))
def test_giving_pages_back_never_touches_a_tensor(limited, seed):
    rt, choose, live = limited(16 * MIB), random.Random(seed), []
    for step in range(250):
        nbytes = int(2 ** choose.uniform(4, 22.5))
        while live and (rt.stats().host.in_use + nbytes > 16 * MIB or choose.random() < 0.4):
            tensor, value = live.pop(choose.randrange(len(live)))
            assert holds(tensor, value)
            tensor.free().wait()
        live.append((rt.full(nbytes, 1 + step % 255, "uint8").wait(), 1 + step % 255))
        if choose.random() < 0.05:
            rt.trim()
        assert rt.stats().host.reserved <= 22 * MIB
    assert all(holds(tensor, value) for tensor, value in live)


@pageable
@pytest.mark.slow
def test_idle_cache_goes_back_while_a_busy_block_of_its_slab_stays(rt):
    footprint = Footprint(rt)
    footprint.make(100 * MIB, 1).free().wait()
    footprint.make(10 * MIB, 1).free().wait()
    deadline = time.monotonic() + 60
    while rt.stats().host.reserved > 24 * MIB or footprint.resident() > 24 * MIB:
        footprint.make(20 * MIB, 1).free().wait()
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert rt.stats().host.reserved >= 20 * MIB


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.slow
def test_a_busy_cache_does_not_creep_past_the_limit_with_each_sweep(limited):
    rt = limited(16 * MIB)
    rt.zeros(15 * MIB, "uint8").wait().free().wait()
    _keeps_the_slab = rt.zeros(MIB, "uint8").wait()
    start = time.monotonic()
    while (seconds := time.monotonic() - start) < 4:  # a sweep comes after three
        rt.zeros(14 * MIB, "uint8").wait().free().wait()
        small = [rt.zeros(MIB // 2, "uint8").wait() for _ in range(8 if seconds < 3.5 else 16)]
        assert rt.stats().host.reserved <= 21 * MIB
        small.clear()
        time.sleep(0.1)


def allocate(rt, nbytes):
    tensor = rt.empty(nbytes, "uint8", on_device=True)
    tensor[:1].clear().wait()
    return tensor


@counted
@pytest.mark.parametrize("order", ["random", "growing"])
def test_large_tensors_of_many_sizes_share_a_few_slabs(rt, stand_in, order):
    stand_in.limit(1024 * MIB, 64 * MIB)
    sizes = random.Random(0).choices(range(20 * MIB, 80 * MIB), k=200)
    for nbytes in sorted(sizes) if order == "growing" else sizes:
        allocate(rt, nbytes).free().wait()
    assert stand_in.calls("cuMemAlloc") <= 6
    rt.trim().wait()
    assert stand_in.calls("cuMemFree") == stand_in.calls("cuMemAlloc")


@counted
def test_idle_device_memory_goes_back_while_busy_and_pinned_memory_stay(rt, stand_in):
    rt.zeros(8 * MIB, "uint8").free().wait()
    busy, idle = allocate(rt, 8 * MIB), allocate(rt, 100 * MIB)
    idle.free().wait()
    deadline = time.monotonic() + 60
    while not stand_in.calls("cuMemFree"):
        busy.free().wait()
        busy = allocate(rt, 8 * MIB)
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert rt.stats().device.reserved == rt.stats().host.reserved == 8 * MIB
    assert stand_in.calls("cuMemAlloc") == 2


@counted
def test_a_large_slab_is_split_and_merged(rt, stand_in):
    allocate(rt, 120 * MIB).free().wait()
    parts = [allocate(rt, 40 * MIB) for _ in range(3)]
    for part in parts[::2] + parts[1::2]:
        part.free().wait()
    allocate(rt, 120 * MIB)
    assert stand_in.calls("cuMemAlloc") == 1


@counted
def test_a_small_tensor_neither_pins_nor_evicts_a_large_slab(limited, stand_in):
    rt = limited(48 * MIB)
    for _ in range(3):
        allocate(rt, 48 * MIB).free().wait()
        allocate(rt, 4096).free().wait()
    assert (stand_in.calls("cuMemAlloc"), stand_in.calls("cuMemFree")) == (2, 0)
    _survivor = allocate(rt, 4096)
    rt.trim().wait()
    assert rt.stats().device.reserved <= 2 * MIB


@counted
def test_a_small_request_is_retried_behind_one_that_the_driver_keeps_refusing(make_runtime, stand_in):
    rt = make_runtime(memory_timeout=None)
    stand_in.limit(0, 64 * MIB)
    large, small = (rt.zeros(nbytes, "uint8", on_device=True) for nbytes in (8 * MIB, MIB))
    while rt.stats().device.waiting < 2:
        time.sleep(0.001)
    stand_in.limit(4 * MIB, 64 * MIB)
    small.wait(20)
    stand_in.limit(16 * MIB, 64 * MIB)
    large.wait(20)
