"""rt.run: a function is an operation like any other."""

import asyncio
import contextvars
import subprocess
import sys
import threading

import numpy as np
import pytest

import aiotensor as at

both_sides = pytest.mark.parametrize("on_device", [False, True])


def add(array, amount):
    array += amount


class Held:
    """A function that has begun, and that goes on when the test lets it."""

    def __init__(self, rt, then=None):
        self.began, self.go, self.then = rt.event(), threading.Event(), then

    def __call__(self, *arguments):
        self.began.set_result()
        assert self.go.wait(30)
        return self.then and self.then(*arguments)


@both_sides
async def test_it_runs_in_call_order_on_a_thread(rt, on_device):
    gate = rt.event()
    t = rt.full(4, 1, on_device=on_device, after=gate)
    rt.run(add, t, 2, writes=[t])
    seen = rt.run(lambda array: (array.tolist(), threading.current_thread()), t[::2])
    t.fill(9)
    gate.set_result()
    numbers, thread = await seen
    assert numbers == [3, 3] and thread is not threading.current_thread()
    assert (await t.numpy()).tolist() == [9] * 4


def test_tensors_inside_containers_become_arrays_as_they_were_at_the_call(rt):
    gate, t, marker = rt.event(), rt.full(2, 5), object()
    batch = {"ids": [t, 1], "rest": marker}
    result = rt.run(lambda batch: (batch["ids"][0].sum(), batch["rest"]), batch, after=gate)
    batch.clear()
    t.assign(rt.zeros(2))
    gate.set_result()
    assert result.wait(30) == (10, marker)


def test_only_written_arrays_are_writable_and_only_inside(rt):
    t, u = rt.zeros((2, 4)), rt.zeros(4)
    flags, kept = rt.run(lambda *a: ([x.flags.writeable for x in a], a[0]), t, u, writes=t[:, 1]).wait(30)
    assert flags == [True, False] and not kept.flags.writeable


@both_sides
async def test_a_timeout_ends_only_the_wait(rt, on_device):
    cache = rt.full((3, 4, 8), 1, on_device=on_device)
    step = Held(rt, lambda array: add(array[:, 0], 6))
    running = rt.run(step, cache, reads=[cache[:, 0]], writes=[cache[:, 0]])
    await step.began
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(running, 0)
    cache[:, 1] = 2
    assert (await cache[:, 1:3].numpy())[0, :, 0].tolist() == [2, 1]  # while the function runs
    finished, reused = cache[:, 0].numpy(), cache[:, 0].fill(3)
    assert not reused.done()
    step.go.set()
    assert (await finished == 7).all()
    assert (await cache.numpy())[0, :, 0].tolist() == [3, 2, 1, 1]


async def test_an_exception_fails_the_writes_and_nothing_else(rt):
    cache, ids, error = rt.zeros((3, 4, 8)), rt.zeros(2), KeyError("step")

    def step(*arrays):
        raise error

    with pytest.raises(KeyError) as caught:
        await rt.run(step, cache, ids, writes=[cache[:, 1]])
    assert caught.value is error
    assert not (await cache[:, ::2].numpy()).any() and not (await ids.numpy()).any()
    with pytest.raises(at.DependencyError) as caught:
        await rt.run(pytest.fail, cache)
    assert caught.value.__cause__ is error
    await rt.run(lambda array: array[:, 1].fill(4), cache, reads=[], writes=[cache[:, 1]])
    assert (await cache.numpy()).sum() == 4 * 24
    error.__traceback__ = None
    del caught


def test_a_failed_gate_fails_it_without_a_call(rt):
    t, gate = rt.zeros(2), rt.event()
    skipped = rt.run(pytest.fail, t, writes=t, after=gate)
    gate.set_exception(KeyError("gate"))
    for failed in skipped, t:
        with pytest.raises(at.DependencyError):
            failed.wait(30)


async def test_an_error_that_nobody_awaits_is_logged(rt, logged):
    rt.run(lambda: 1 / 0)
    await rt.synchronize()
    rt.stats()
    assert isinstance(logged.pop().exc_info[1], ZeroDivisionError)


async def test_stop_iteration_and_coroutines_are_errors(rt):
    with pytest.raises(RuntimeError, match="StopIteration"):
        await rt.run(next, iter(()))
    with pytest.raises(TypeError, match="returned a coroutine"):
        await rt.run(lambda: asyncio.sleep(0))


def test_functions_that_do_not_conflict_run_side_by_side(rt):
    t, everyone, gate = rt.zeros((2, 8)), threading.Barrier(8, timeout=30), rt.event()
    events = [rt.run(lambda _: everyone.wait(), t[:, i], writes=t[:, i], after=gate) for i in range(8)]
    gate.set_result()
    assert sorted(event.wait(30) for event in events) == list(range(8))


def test_more_functions_than_threads_may_each_wait_for_another(rt):
    gate = rt.event()
    events = [rt.run(lambda i: rt.run(abs, -i).wait(30), i, after=gate) for i in range(80)]
    gate.set_result()
    assert [event.wait(30) for event in events] == list(range(80))


def test_waiting_for_itself_is_an_error(rt):
    t, u, gate = rt.zeros((2, 4)), rt.zeros(2), rt.event()

    def step(array):
        for wait in t.wait, t.numpy, u.wait, rt.synchronize, t.on_host().__enter__, lambda: rt.run(id, t):
            with pytest.raises(at.DeadlockError):
                wait()
        return t[:, 1].numpy().wait(30).tolist()

    result = rt.run(step, t[:, 0], writes=t[:, 0], after=gate)
    u.copy_from(t[:, 0])
    gate.set_result()
    assert result.wait(30) == [0, 0]
    with pytest.raises(at.DeadlockError):
        rt.run(rt.synchronize).wait(30)
    with t.on_host(write=True), pytest.raises(at.DeadlockError):
        rt.run(id, t)


async def test_it_sees_the_callers_context(rt):
    request = contextvars.ContextVar("request")
    request.set(7)
    assert await rt.run(request.get) == 7


async def test_it_waits_for_memory_and_keeps_a_freed_tensors(limited):
    rt = limited(1024)
    first, second, step = rt.full(256, 1), rt.empty(256), Held(rt, np.sum)
    total = rt.run(step, first)
    first.free()
    filled = rt.run(lambda array: array.fill(2), second, writes=second)
    await step.began
    assert rt.stats().host.waiting == 1
    step.go.set()
    await filled
    assert (await total, (await second.numpy()).sum()) == (256, 512)
    with pytest.raises(at.OutOfMemoryError):
        rt.run(pytest.fail, second, rt.empty(1))


def test_freed_and_foreign_tensors_are_refused_at_the_call(make_runtime):
    rt, other = make_runtime(), make_runtime()
    freed = rt.zeros(1)
    freed.free()
    with pytest.raises(at.ClosedError, match="freed"):
        rt.run(pytest.fail, freed)
    with pytest.raises(ValueError, match="another runtime"):
        rt.run(pytest.fail, other.zeros(1))


async def test_closing_waits_for_it_and_ends_the_threads(rt):
    t, step = rt.full(2, 3), Held(rt, np.sum)
    first, second = rt.run(step, t, writes=t), rt.run(np.max, t)
    never = rt.run(pytest.fail, after=(gate := rt.event()))
    await step.began
    closing = asyncio.create_task(rt.aclose())
    await asyncio.wait([gate])
    assert not closing.done()
    step.go.set()
    await closing
    assert (await first, await second) == (6, 3) and isinstance(never.exception(), at.DependencyError)
    assert "at-run" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(at.ClosedError):
        rt.run(pytest.fail)


def test_exit_finishes_queued_functions_and_a_child_has_threads_of_its_own():
    program = """
import os, time, warnings, aiotensor as at
warnings.simplefilter("ignore", DeprecationWarning)
rt = at.Runtime("cpu")
rt.run(int).wait()
if not os.fork():
    with at.Runtime("cpu") as child:
        os._exit(child.run(int, "7").wait(20))
print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
began, t = rt.event(), rt.zeros(1)
rt.run(lambda: (began.set_result(), time.sleep(0.2), print("finished")), writes=t)
rt.run(print, "queued", t)
began.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\nfinished\nqueued [0.]\n", "")


def test_kwargs_are_passed_by_name_with_their_tensors_as_arrays(rt):
    t = rt.full(2, 1)
    rt.run(add, kwargs={"amount": rt.full(2, 5), "array": t}, writes=t)
    assert t.numpy().wait().tolist() == [6, 6]
    with pytest.raises(TypeError, match="run: kwargs must be a dict whose keys are names"):
        rt.run(add, kwargs=[t])


@both_sides
def test_an_argument_that_reads_and_writes_leave_out_is_read_whole(rt, on_device):
    gate, rows = rt.event(), rt.zeros((3, 2), on_device=on_device).wait()
    rows[1].fill(7, after=gate)
    untouched = rt.run(np.sum, rows[1], reads=[rows[0]], writes=[rows[2]])
    assert rt.run(lambda array: array[0].sum(), rows, reads=[rows[0]]).wait(10) == 0
    assert not untouched.done()
    gate.set_result()
    assert untouched.wait() == 14


def test_each_of_many_views_is_writable_only_if_writes_touches_it(rt):
    rows = list(rt.zeros((300, 4)))
    written = [row[1:3] for row in rows[::3]]
    flags = rt.run(lambda arrays: [array.flags.writeable for array in arrays], rows, writes=written[::-1])
    assert flags.wait() == [True, False, False] * 100
