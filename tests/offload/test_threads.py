"""Several threads and streams on one Offload."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import aiotensor as at
from tests.offload.models import LAYER, Chain, resident, rows


class Inside(TorchDispatchMode):
    """Calls `function` in the middle of each matrix product, while the layer's device copy is in use."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.addmm.default:
            self.function()
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("room", [1, 3])
def test_threads_share_models_while_others_come_and_go(offload, where, room):
    device, x = offload(room * LAYER + 768), rows(where)
    models = [Chain(6), Chain(6)]
    twins = [resident(model, where) for model in models]
    for model in models:
        device.add(model)

    def work(seed):
        draw = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            for _ in range(15):
                number, order = draw.randrange(2), draw.choices(range(6), k=8)
                assert torch.equal(models[number](x, order), twins[number](x, order))

    def come_and_go():
        for _ in range(10):
            norm = device.add(torch.nn.BatchNorm1d(x.shape[1]).eval())
            assert torch.allclose(norm(x), x, atol=1e-4)
            device.remove(norm)

    with ThreadPoolExecutor(5) as threads:
        for done in [threads.submit(come_and_go), *(threads.submit(work, seed) for seed in range(4))]:
            done.result()


def test_a_layer_in_use_is_not_evicted_for_another_thread(offload, where):
    model, device, x = Chain(2), offload(LAYER), rows(where)
    twin, others = resident(model, where), []
    device.add(model)

    def let_another_thread_try():
        others.append(threads.submit(model, x, [1]))
        while not device._cache._waiting_for_idle:
            assert not others[0].done()

    with ThreadPoolExecutor(1) as threads, Inside(let_another_thread_try):
        first = model(x, [0])
    assert torch.equal(first, twin(x, [0])) and torch.equal(others[0].result(), twin(x, [1]))


def test_an_operation_that_calls_back_for_more_than_fits_gets_an_error_and_no_hang(offload, where):
    model, x = offload(LAYER).add(Chain(2)), rows(where)
    with pytest.raises(at.OutOfMemoryError, match="together"), Inside(lambda: model.layers[1](x)):
        model(x, [0])


def test_removing_waits_for_a_call_under_way(offload, where):
    model, device, x = Chain(), offload(2 * LAYER), rows(where)
    twin, removals = resident(model, where), []
    device.add(model)

    def begin_to_remove(x):
        with pytest.raises(RuntimeError, match="inside its own forward"):
            device.remove(model)
        removals.append(threads.submit(device.remove, model))
        while not model.forward._gate.locked():
            assert not removals[0].done()
        device.remove(device.add(Chain(1)))  # the removal that waits does not hold up other models
        return x

    with ThreadPoolExecutor(1) as threads:
        assert torch.equal(model(x, [0, begin_to_remove, 5, 9]), twin(x, [0, 5, 9]))
    removals[0].result()
    assert type(model.layers[0].weight) is torch.nn.Parameter


def pretend_to_be_on_a_card(device, monkeypatch, is_capturing):
    monkeypatch.setattr(device._cache.arena, "device", torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda card: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)


def test_a_graph_capture_is_refused(offload, where, monkeypatch):
    device, x = offload(LAYER), rows(where)
    model = device.add(Chain(1))
    pretend_to_be_on_a_card(device, monkeypatch, is_capturing=True)
    with pytest.raises(RuntimeError, match="without graphs"):
        model(x)


def test_an_upload_waits_for_the_kernels_that_read_its_range(offload, where, monkeypatch):
    device, x = offload(2 * LAYER), rows(where)
    model, kernels = device.add(Chain(3)), device.rt.event()
    pretend_to_be_on_a_card(device, monkeypatch, is_capturing=False)
    monkeypatch.setattr(device.rt, "record", {0: kernels}.get)
    for layer in model.layers[:2]:  # the second call queues the third layer in the place of the first
        layer(x)
    arriving = device._cache._copies[model.layers[2].weight._slot.layer].arriving
    with pytest.raises(TimeoutError):
        arriving.wait(0.02)
    assert device.rt.stats().bytes_to_device == 2 * LAYER
    kernels.set_result(None)
    assert torch.equal(model.layers[2].weight, model.layers[2].weight._slot.value.to(where))


def test_results_hold_when_the_card_lags_behind_the_host(offload, where):
    if where == "cpu":
        pytest.skip("it needs a GPU; run `make gpu-check`")
    model, x = Chain(), rows(where)
    twin = resident(model, where)
    offload(2 * LAYER).add(model)
    lagging = [
        step for number in range(12) for step in (lambda x: (torch.cuda._sleep(5_000_000), x)[1], number)
    ]
    torch.cuda.synchronize()
    for stream in (None, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert torch.equal(model(x, lagging), twin(x))
