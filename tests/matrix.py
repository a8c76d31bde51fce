"""`--matrix`: which of the combinations of test, device and loop to run.

"quick" is `make test`. It runs every case of every test once, on "emulated" if it takes a device, since
that has two memories and so shows sync mistakes. Besides, it runs:

- the first case of each test on "cpu" too, with the other loop;
- the tests of the back ends and the random programs on every device;
- of the tests marked `slow`, only the first in each file; and none that is marked `slowest`.

"rest" is all that "quick" leaves out, and "all" is both.
"""

import zlib
from collections import defaultdict

import pytest

ON_EVERY_DEVICE = ("tests/devices/", "tests/model/")
LOOPS = ["uvloop", "asyncio"]
LOOP_PARAMETER = "_asyncio_loop_factory"  # pytest-asyncio's name for it


def pytest_addoption(parser):
    parser.addoption("--matrix", choices=["quick", "rest", "all"], default="all", help="see tests/matrix.py")


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def device_of(item):
    return parameters_of(item).get("device")


def loop_of(item):
    factory = parameters_of(item).get(LOOP_PARAMETER)
    return factory and factory.__module__.partition(".")[0]


def is_redundant(item):
    # The loop and the driver never meet, so the devices that have one run on uvloop alone.
    return loop_of(item) == "asyncio" and device_of(item) not in (None, "cpu", "emulated")


def function_of(item):
    return item.nodeid.partition("[")[0]


def case_of(item):
    """What an item shares with those that differ from it only in device and loop."""
    names = [name for name in parameters_of(item) if name not in ("device", LOOP_PARAMETER)]
    return function_of(item), *(id(item.callspec.params[name]) for name in names)


def closest(variants, device, loop):
    return max(variants, key=lambda item: (device_of(item) == device, loop_of(item) == loop))


def quick(items):
    cases = defaultdict(list)
    for item in items:
        cases[case_of(item)].append(item)
    chosen, functions, files_with_slow = set(), set(), set()
    for variants in cases.values():
        first, function = variants[0], function_of(variants[0])
        # By the name alone, so that a test keeps its loop when others are added.
        loop, other_loop = LOOPS if zlib.crc32(function.encode()) % 2 else LOOPS[::-1]
        if first.get_closest_marker("slowest"):
            continue
        if first.get_closest_marker("slow"):
            if first.path not in files_with_slow:
                files_with_slow.add(first.path)
                chosen.add(closest(variants, "emulated", loop))
        elif function.startswith(ON_EVERY_DEVICE):
            chosen |= {closest(variants, device_of(item), loop) for item in variants}
        else:
            chosen.add(closest(variants, "emulated", loop))
            if function not in functions:
                functions.add(function)
                chosen.add(closest(variants, "cpu", other_loop))
    return chosen


@pytest.hookimpl(tryfirst=True)  # before -k and -m, which then only narrow the choice
def pytest_collection_modifyitems(config, items):
    whole = [item for item in items if not is_redundant(item)]
    chosen = quick(whole)
    kept = {"quick": chosen, "rest": set(whole) - chosen, "all": set(whole)}[config.getoption("matrix")]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
