"""Threads that meet on one object at one moment. Without the GIL they really do; see .ci/free-threaded.

Each test lines its threads up again and again, on new objects, since a race is over in nanoseconds.
"""

import asyncio
import contextlib
import contextvars
import functools
import gc
import itertools
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiotensor as at
from aiotensor.data.position import Position
from aiotensor.stores.local import LocalPath
from aiotensor.stores.save_order import OrderedLoad
from aiotensor.threads import map_on_threads

FREE_THREADED = "t" in sys.abiflags
ROUNDS = 1500 if FREE_THREADED else 30
on_one_device = pytest.mark.parametrize("device", ["emulated"])


def at_once(subjects, *functions):
    """For each subject, the results of the functions, each called on a thread of its own at the same time."""
    arrivals, broken = [0] * len(functions), threading.Event()

    def run(place, function):
        results = []
        try:
            for turn, subject in enumerate(subjects, 1):
                arrivals[place] = turn
                # A barrier that sleeps would wake its threads too far apart.
                for spins in itertools.count():
                    if min(arrivals) >= turn or broken.is_set():
                        break
                    if spins > 200:
                        os.sched_yield()
                results.append(function(subject))
        except BaseException:
            broken.set()
            raise
        return results

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(zip(*threads.map(run, range(len(functions)), functions), strict=True))


@pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")
def test_the_gil_stays_off():
    program = """
import importlib, pkgutil, sys
import aiotensor as at

for module in pkgutil.walk_packages(at._native.__path__, "aiotensor._native."):
    importlib.import_module(module.name)
for name in at.__all__:
    getattr(at, name)

async def main():
    async with at.Runtime("emulated") as rt:
        await rt.zeros(4, "bfloat16")

at.run(main())
assert "ml_dtypes" in sys.modules and not sys._is_gil_enabled()
"""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True, timeout=60, env=environment)
    assert not sys._is_gil_enabled()


@on_one_device
def test_tensors_that_are_made_at_once_have_ids_of_their_own(rt):
    view = rt.empty(4)._view

    def make(_):
        return [view.alias((4,), view.dtype, 0).id for _ in range(50)]

    ids = np.array(at_once(range(ROUNDS), make, make))
    assert len(np.unique(ids)) == ids.size


@on_one_device
def test_a_view_is_first_used_by_two_threads(rt):
    whole = rt.zeros((32, 4096), "uint8").wait()
    last_row, rest = whole[31]._view, whole[:, 2048:]._view

    def use(views):
        return views[0].overlaps(last_row), views[0].overlaps(rest), views[1].strides

    views = [(whole[:, :2048]._view, whole[:2]._view) for _ in range(ROUNDS)]
    assert set(itertools.chain(*at_once(views, use, use))) == {(True, False, (4096, 1))}


@on_one_device
@pytest.mark.parametrize("given", [True, False], ids=["given", "native"])
def test_the_waiters_of_a_failure_get_one_error(rt, given):
    def failed():
        gate = rt.event()
        fills = [rt.empty(1).fill(1, after=gate) for _ in range(2)]
        if given:  # or else it is dropped unset
            gate.set_exception(KeyError("first"))
        return fills

    for others in (0, 1):
        subjects = [failed() for _ in range(ROUNDS // 3)]
        rt.synchronize().wait()
        gc.collect()
        errors = at_once(subjects, lambda fills: fills[0].exception(), lambda f, i=others: f[i].exception())
        for one, other in errors:
            assert isinstance(one.__cause__, KeyError if given else at.ClosedError)
            assert one.args == other.args and (others or one is other)


@on_one_device
def test_an_event_joins_one_loop(rt):
    loops = [asyncio.new_event_loop() for _ in range(2)]

    def ask_on(loop, event):
        asyncio._set_running_loop(loop)
        try:
            return event.get_loop()
        finally:
            asyncio._set_running_loop(None)

    events = [rt.event() for _ in range(ROUNDS)]
    answers = at_once(events, *(functools.partial(ask_on, loop) for loop in loops))
    for loop in loops:
        loop.close()
    assert all(one is other for one, other in answers)


@on_one_device
def test_one_thread_ends_an_event_and_one_cancels_a_wait(rt):
    def set_it(event):
        with contextlib.suppress(asyncio.InvalidStateError):
            event.set_result([])
            return True
        return False

    for end in (set_it, lambda event: event.cancel([])):
        assert all(one != other for one, other in at_once([rt.event() for _ in range(ROUNDS)], end, end))


@on_one_device
def test_a_lease_is_left_elsewhere_while_its_thread_checks_for_deadlock(rt):
    gate, t = rt.event(), rt.zeros(4)
    leases = [t.on_host() for _ in range(ROUNDS // 3)]
    steps = [(lease, is_entered) for lease in leases for is_entered in (False, True)]

    def enter_or_wait(step):
        lease, is_entered = step
        if not is_entered:
            lease.__enter__()
        for _ in range(4):
            with pytest.raises(TimeoutError):
                gate.wait(0)

    at_once(steps, enter_or_wait, lambda step: step[1] and step[0].__exit__(None, None, None))
    t.fill(1).wait(30)


def test_runtimes_come_and_go_while_a_wait_is_explained(make_runtime):
    rt = make_runtime("cpu")
    gate = rt.event()
    pending = rt.empty(4).fill(1, after=gate)

    def churn(_):
        return len([at.Runtime("cpu") for _ in range(4)])

    def explain(_):
        return {repr(pending) for _ in range(100)}

    texts = set().union(*(texts for _, _, texts in at_once(range(ROUNDS // 10), churn, churn, explain)))
    gate.set_result()
    assert len(texts) == 1 and "not set" in texts.pop()


@pytest.mark.parametrize("leased", [False, True])
def test_a_stream_is_recorded_while_its_runtime_closes(stand_in, leased):
    def opened():
        rt = at.Runtime("cuda:0", workers=1)
        return rt, rt.zeros(4, on_device=True).wait() if leased else None

    def record(subject):
        rt, t = subject
        events = []
        with pytest.raises(at.ClosedError):
            while True:
                if leased:
                    with t.on_device():
                        pass
                else:
                    events.append(rt.record())
        return [event.wait(30) for event in events]

    for _ in range(ROUNDS // 30):
        at_once([opened()], record, lambda subject: subject[0].close())


@on_one_device
def test_wrapped_memory_is_asked_for_its_owner_while_it_is_freed(rt):
    def ask(t):
        return {type(t._view.owner) for _ in range(20)}

    tensors = [rt.wrap(np.zeros(4)) for _ in range(ROUNDS)]
    for kinds, _ in at_once(tensors, ask, lambda t: t.free().wait()):
        assert kinds <= {np.ndarray, type(None)}


class Numbers:
    def __len__(self):
        return 2 * ROUNDS

    def __getitem__(self, index):
        return np.full(4, index)


@on_one_device
def test_threads_offer_batches_while_traces_come_and_go(rt, tmp_path):
    def read(_):
        return [batch.numpy().wait()[0, 0] for batch in at.DataLoader(rt, Numbers(), 1, concurrency=4)]

    def trace(_):
        for _ in range(ROUNDS // 3):
            with rt.trace(tmp_path / "trace.json"):
                pass

    [(values, _)] = at_once([None], read, trace)
    assert values == list(range(2 * ROUNDS))


@on_one_device
def test_an_epoch_is_closed_under_its_consumer(rt):
    rows = np.arange(4096)

    def started():
        batches = iter(at.DataLoader(rt, rows, 1))
        next(batches)
        return batches

    def read(batches):
        return [batch.numpy().wait().item() for batch in batches]

    for values, _ in at_once([started() for _ in range(ROUNDS // 3)], read, lambda batches: batches.close()):
        assert values == list(range(1, len(values) + 1))


def test_two_threads_finish_one_loop():
    def begun():
        position = Position()
        return position.begin(None), position.begin(None)

    def finish(loops):
        loops[1].finish()

    subjects = [begun() for _ in range(ROUNDS)]
    at_once(subjects, finish, finish)
    assert {outer.passes_missed for outer, _ in subjects} == {1}


def test_calls_for_one_path_share_its_order():
    def find(key):
        return OrderedLoad(LocalPath(f"/{key}"))._places[0]

    assert all(one is other for one, other in at_once(range(ROUNDS), find, find))


def test_each_item_is_given_to_one_thread():
    seen = []
    map_on_threads(seen.append, range(200 * ROUNDS), 4)
    assert sorted(seen) == list(range(200 * ROUNDS))


def test_a_waiter_gets_memory_that_an_idle_thread_made_and_another_dropped():
    # In a process of its own, because earlier collections put off the next.
    program = """
import gc, time
from concurrent.futures import ThreadPoolExecutor
import aiotensor as at

gc.callbacks.append(lambda *_: time.sleep(0.02))  # as on a larger heap
with at.Runtime("cpu", host_limit=16, memory_timeout=2) as rt, ThreadPoolExecutor(1) as thread:
    made = []
    thread.submit(lambda: made.append({"batch": [rt.zeros(4).wait()]})).result()
    thread.submit(int).result()
    made.clear()
    assert rt.full(4, 7).numpy().wait().tolist() == [7] * 4
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_the_thread_of_a_function_keeps_no_context_of_its_first_caller(make_runtime):
    rt, variable = make_runtime("cpu"), contextvars.ContextVar("request")

    def call():
        variable.set(request := threading.Event())
        rt.run(int).wait()
        return weakref.ref(request)

    request = contextvars.Context().run(call)
    rt.run(int).wait()
    gc.collect()
    assert request() is None
