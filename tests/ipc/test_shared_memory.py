"""The allocator under a channel, with both of its sides in one process."""

import os
import random
import tempfile
import threading

import numpy as np
import pytest

from aiotensor._native.ipc.mapping import new_memfd
from aiotensor.ipc.shared_memory import Arena, PeerArena, create_memory, footprint


def pair(**options):
    descriptor = create_memory()
    return Arena(os.dup(descriptor), **options), PeerArena(descriptor)


def test_blocks_never_overlap_and_all_come_back_as_the_file_grows():
    arena, peer = pair()
    choose, held = random.Random(0), {}
    for step in range(2000):
        if held and choose.random() < 0.45:
            mark = choose.choice(list(held))
            assert (held.pop(mark) == mark % 251).all()
        else:
            offset = arena.allocate(choose.choice([0, 1, 64, 1000, 70_000]))
            arena.array(offset)[:] = step % 251
            held[step] = peer.claim(offset)
            assert held[step].ctypes.data % 64 == 0
        assert arena.in_use == sum(footprint(array.nbytes) for array in held.values())
    held.clear()
    assert arena.in_use == 0
    assert arena.allocate(1 << 20) == 64  # the holes have merged


def test_a_block_is_held_by_any_view_and_may_be_dropped_on_any_thread():
    arena, peer = pair()
    views = [peer.claim(arena.allocate(100))[8:].view("float32") for _ in range(1000)]
    assert arena.in_use == 1000 * footprint(100)
    threads = [threading.Thread(target=lambda: [views.pop() is None for _ in range(250)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert arena.in_use == 0


def test_posted_blocks_arrive_oldest_first():
    arena, peer = pair()
    offsets = [arena.allocate(5000) for _ in range(5)]
    for offset in offsets[::-1]:
        arena.post(offset)
    assert peer.take_posted() == offsets[::-1]
    assert peer.take_posted() == []


def test_claimed_arrays_outlive_both_sides_and_hold_no_descriptor():
    before = set(os.listdir("/proc/self/fd"))
    arena, peer = pair()
    offset = arena.allocate(10_000)
    arena.array(offset)[:] = 7
    array = peer.claim(offset)
    arena.close()
    peer.close()
    assert set(os.listdir("/proc/self/fd")) <= before
    assert (array == 7).all()


def test_a_forked_child_gives_nothing_back():
    arena, peer = pair()
    array = peer.claim(arena.allocate(10))
    if (child := os.fork()) == 0:
        del array
        os._exit(0)
    os.waitpid(child, 0)
    assert arena.in_use == footprint(10)


def test_free_pages_beyond_what_is_kept_go_back_to_the_system():
    descriptor = create_memory()
    arena = Arena(descriptor, keep=1 << 20)
    large, small = arena.allocate(8 << 20), arena.allocate(10)
    arena.array(large)[:] = arena.array(small)[:] = 1
    assert os.fstat(descriptor).st_blocks * 512 >= 8 << 20
    arena.free(large)
    assert 1 << 20 <= os.fstat(descriptor).st_blocks * 512 <= 4 << 20
    assert np.all(arena.array(small) == 1)


@pytest.mark.parametrize("offset", [-64, 0, 8, 1 << 40, 1 << 70])
def test_an_offset_that_is_no_block_is_refused(offset):
    with pytest.raises(ValueError, match="no block"):
        pair()[1].claim(offset)


def test_memory_that_could_be_truncated_is_refused():
    with pytest.raises(PermissionError), open(create_memory(), "r+b") as sealed:
        sealed.truncate(0)
    with tempfile.TemporaryFile() as file:
        for descriptor in os.dup(file.fileno()), new_memfd():
            os.ftruncate(descriptor, 4096)
            with pytest.raises(ValueError, match="sealed against shrinking"):
                PeerArena(descriptor)
            with pytest.raises(OSError, match="Bad file descriptor"):
                os.fstat(descriptor)
