"""When the process itself runs short, a call finishes, or raises MemoryError, or aborts loudly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.fake_cuda import COMPILER
from tests.memory.failing_calls import KINDS

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    "san.so" in os.environ.get("LD_PRELOAD", ""), reason="a sanitizer has its own allocator and address space"
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    library = tmp_path_factory.mktemp("failing_new") / "failing_new.so"
    subprocess.run([*COMPILER, "-shared", "-fPIC", HERE / "failing_new.cpp", "-o", library], check=True)

    def run(*arguments):
        command = [sys.executable, HERE / "failing_calls.py", *arguments]
        environment = {**os.environ, "LD_PRELOAD": str(library), "OPENBLAS_NUM_THREADS": "1"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["emulated", "cpu"])
def test_whichever_allocation_fails_the_reserve_lets_the_call_finish(outcomes, name):
    counts = outcomes("once", name)
    assert list(counts) == list(KINDS)
    assert all(list(count) == ["done"] and count["done"] >= 5 for count in counts.values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_with_the_reserve_spent_no_failed_allocation_gives_a_wrong_result(outcomes, kind):
    assert outcomes("always", "emulated", kind)[kind]["aborted"] >= 5


PRELUDE = """
import resource, numpy as np, aiotensor as at

def leave(nbytes):
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + nbytes, resource.RLIM_INFINITY))

def lift():
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

rt = at.Runtime("cpu", memory_timeout=0.1)
rt.zeros(1 << 22).wait()
rt.trim().wait()
"""

MANY_TENSORS = """
tensors = [None] * 1_000_000
leave(8 << 20)
try:
    for position in range(len(tensors)):
        tensors[position] = rt.full(16, 7).wait()
except MemoryError:
    tensors[0].wait().free().wait()
    lift()
    assert position > 100 and (tensors[position - 1].numpy().wait() == 7).all()
    print("raised")
"""

MANY_PENDING_CALLS = """
counter, gate = rt.zeros(1, "int64").wait(), rt.event()
leave(8 << 20)
try:
    for value in range(10_000_000):
        counter.fill(value, after=gate)
except MemoryError:
    gate.set_result(None)
    counter.wait()
    lift()
    assert value > 100 and counter.numpy().wait()[0] in (value - 1, value)
    print("raised")
"""

MANY_OPERANDS = """
rows = [np.ones(4, "f4")] * 100_000
rt.stack(rows[:1]).wait()  # which imports its modules
source, target = rt.full((len(rows), 4), 1).wait(), rt.zeros((len(rows), 4)).wait()
index, outcomes = np.arange(len(rows))[::-1].copy(), set()
for call in (lambda: target.copy_from(source, source_index=index), lambda: target.copy_from(rt.stack(rows))):
    for megabytes in (0, 8, 32, 1024):
        target.clear().wait()
        leave(megabytes << 20)
        try:
            call().wait()
            expected = 1
        except MemoryError:
            expected = 0
        lift()
        assert (target.numpy().wait() == expected).all()
        outcomes.add(expected)
print("raised" if outcomes == {0, 1} else outcomes)
"""


@pytest.mark.parametrize(
    "program", [MANY_TENSORS, MANY_PENDING_CALLS, MANY_OPERANDS], ids=["tensors", "pending calls", "operands"]
)
def test_under_an_address_space_limit_a_call_raises_and_changes_nothing(program):
    # With one arena, malloc cannot fall back on the address space that other threads' arenas have set aside.
    environment = {**os.environ, "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-c", PRELUDE + program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "raised\n"), result.stderr
