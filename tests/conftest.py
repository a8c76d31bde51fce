"""Every async test runs on both loops, and every test that takes `rt` or `make_runtime` on every device."""

import asyncio
import gc
import logging
import os

import pytest
import uvloop

import aiotensor as at

DEVICES = os.environ.get("AIOTENSOR_TEST_DEVICES", "cpu,emulated").split(",")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.new_event_loop}


def pytest_collection_finish(session):
    gc.freeze()  # teardowns collect, and need not walk what the imports made


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


class Logged(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.records = []

    def emit(self, record):
        self.records.append(record)


@pytest.fixture(autouse=True)
def logged():
    """What aiotensor and asyncio logged. A test that expects a record removes it."""
    handler = Logged()
    loggers = [logging.getLogger("aiotensor"), logging.getLogger("asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    yield handler.records
    for logger in loggers:
        logger.removeHandler(handler)
    assert not [handler.format(record) for record in handler.records]


@pytest.fixture
def make_runtime(device, logged):
    """Opens runtimes, and checks at the end of the test that nothing is left in them."""
    runtimes = []

    def make(name=device, **options):
        runtimes.append(at.Runtime(name, **options))
        return runtimes[-1]

    yield make
    try:
        for runtime in runtimes:
            if leftovers(runtime):
                gc.collect()  # exceptions keep frames, and those tensors, in cycles
                assert not leftovers(runtime)
    finally:
        for runtime in runtimes:
            runtime.close()


def leftovers(runtime):
    try:
        runtime.trim().wait(30)
    except (at.ClosedError, at.DeviceError):
        runtime.close()
    stats = runtime.stats()
    return stats if stats.host.in_use or stats.device.in_use or stats.pending else None


@pytest.fixture
def rt(make_runtime):
    return make_runtime()


@pytest.fixture
def limited(make_runtime):
    """A runtime with room for `nbytes` on each side."""
    return lambda nbytes, **options: make_runtime(host_limit=nbytes, device_limit=nbytes, **options)
