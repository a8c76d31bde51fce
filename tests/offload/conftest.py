import gc

import pytest

from tests.conftest import DEVICES


@pytest.fixture(params=[name for name in DEVICES if name == "emulated" or name.startswith("cuda")] or [None])
def device(request):
    """PyTorch cannot compute on the stand-in or on OpenCL, and "cpu" has a test of its own."""
    return request.param or pytest.skip('AIOTENSOR_TEST_DEVICES has neither "emulated" nor a card')


@pytest.fixture
def where(device):
    """PyTorch's name for the device."""
    return "cpu" if device == "emulated" else device


@pytest.fixture
def offload(make_runtime):
    """Opens an Offload on a runtime of its own, and checks at the end that the device stayed in the limit."""
    import torch

    from aiotensor.torch import Offload

    opened = []

    def make(limit, **options):
        rt = make_runtime(**options)
        opened.append((rt, Offload(rt, limit)))
        opened[-1][1].rt = rt
        return opened[-1][1]

    torch.manual_seed(0)
    yield make
    for rt, device in opened:
        device.close()
        assert rt.stats().device.peak <= device.stats().limit
    gc.collect()
