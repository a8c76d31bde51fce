"""Waiters are indexed, so that many cost no more each than few. The index must miss none of them."""

import random

import pytest

import aiotensor as at

BLOCK = 4096


@pytest.mark.parametrize("seed", range(4))
def test_a_watch_ends_just_when_its_range_first_has_the_status(rt, seed):
    choose = random.Random(seed)
    whole = rt.empty(200, "uint8")
    statuses = [status for status in at.SyncStatus if not status.name.endswith("IMMEDIATELY")]
    watches = []

    def some_view():
        start = choose.randrange(200)
        return whole[start : start + choose.choice([0, 1, 2, 7, 8, 30, 200])]

    def check():
        for view, status, event in list(watches):
            # The status first: it takes the lock, so the worker that woke us has ended its watches too.
            assert (view.sync_status is status) == event.done()
            if event.done():
                watches.remove((view, status, event))

    for _ in range(300):
        view, status = some_view(), choose.choice(statuses)
        watches += [(view, status, view.until(status)) for _ in range(choose.randint(1, 2))]
        view.until(status)  # dropped, and swept away some time later
        check()
        view, keep, gate = some_view(), choose.random() < 0.9, rt.event()
        if choose.random() < 0.5:
            view.clear().wait()
        else:
            synced = choose.choice([view.to_host, view.to_device])(keep, after=gate)
            check()
            gate.set_result(None)
            synced.wait()
        check()


def test_small_requests_pass_a_stuck_one_however_the_queue_has_changed(limited):
    rt = limited(4 * BLOCK)
    held = [rt.zeros(BLOCK, "uint8").wait() for _ in range(4)]
    whole, half, quarter = (rt.zeros(blocks * BLOCK, "uint8") for blocks in (4, 2, 1))
    held.pop().free()
    quarter.wait(30).free().wait(30)
    assert not half.ready

    later = rt.zeros(BLOCK, "uint8").wait(30)
    latest = rt.zeros(BLOCK, "uint8")  # now the smallest request is the last to have come
    later.free()
    latest.wait(30).free()
    held.pop().free()
    half.wait(30).free()
    assert not whole.ready
    held.clear()
    whole.wait(30)
