"""What is uploaded, and when."""

import asyncio
import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from aiotensor.torch import Offload
from tests.offload.models import LAYER, WIDTH, Chain, resident, rows, size_of, uploads


def is_on_device(device, layer):
    return layer.weight._slot.layer in device._cache._copies


@pytest.mark.parametrize("room", [1, 2, 5, 12])
def test_results_are_the_resident_models_in_any_order(offload, where, room):
    model, x, draw = Chain(), rows(where), random.Random(room)
    twin = resident(model, where)
    assert offload(room * LAYER).add(model) is model
    for order in [None, None, range(11, -1, -1), [], *(draw.choices(range(12), k=k) for k in range(1, 20))]:
        assert torch.equal(model(x, order), twin(x, order))


def test_kernels_read_the_device_copy(offload, where):
    class Addresses(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.addmm.default:
                seen.append(args[2].data_ptr())
            return function(*args, **(kwargs or {}))

    device, seen = offload(2 * LAYER), []
    model = device.add(Chain())
    with Addresses():
        model(rows(where))
    assert len(seen) == 12 and max(seen) - min(seen) == LAYER
    assert not set(seen) & {layer.weight.data_ptr() for layer in model.layers}


@pytest.mark.parametrize(
    "order",
    [range(12), [7, 2, 9, 0, 11, 4], [0, 1, 2, 3, 1, 2, 4, 1, 2, 5, 0]],
    ids=["declared", "skips", "repeats"],
)
def test_the_next_layer_is_on_its_way_before_it_is_needed(offload, where, order):
    device, late = offload(3 * LAYER), []
    model = device.add(Chain())

    def check(number):
        return lambda x: (is_on_device(device, model.layers[number]) or late.append(number), x)[1]

    for _ in range(2):
        model(rows(where), order)
    model(rows(where), [step for number in order for step in (check(number), number)])
    assert late == []


@pytest.mark.parametrize("room", [4, 6, 10])
def test_as_much_as_fits_stays_between_calls(offload, where, room):
    device = offload(room * LAYER)
    model, x = device.add(Chain()), rows(where)
    model(x)
    # Some room is for the layers in passing. Evicting the least recently used would upload all twelve.
    assert uploads(device, lambda: [model(x) for _ in range(11)]) <= 11 * (12 - room + 2.5) * LAYER
    assert device.stats().peak == room * LAYER


def test_layers_that_are_skipped_are_not_uploaded_again(offload, where):
    device = offload(4 * LAYER)
    model, x = device.add(Chain()), rows(where)
    for _ in range(2):
        model(x, [9, 3, 6, 0])
    assert uploads(device, lambda: model(x, [9, 3, 6, 0])) == 0


def test_submodules_that_are_called_directly_are_prefetched_too(offload, where):
    device = offload(2 * LAYER)
    model, x = device.add(Chain()), rows(where)
    for number in [8, 5, 2, 8, 5]:
        assert not model.layers[number](x).requires_grad
    assert is_on_device(device, model.layers[2])


@pytest.mark.parametrize("seed", range(8))
def test_uneven_layers_that_just_fit_stop_moving(offload, where, seed):
    draw = random.Random(seed)

    def uneven():
        widths = [WIDTH * draw.randint(1, 4) for _ in range(9)]
        return nn.Sequential(*map(nn.Linear, [WIDTH, *widths], widths))

    small, large = sorted((uneven(), uneven()), key=size_of)
    device, x = offload(size_of(large)), rows(where)
    device.add(small)(x)
    device.add(large)
    for _ in range(9):
        large(x)
    assert uploads(device, lambda: large(x)) == 0


def test_the_model_that_was_used_least_recently_gives_way(offload, where):
    device, x = offload(8 * LAYER), rows(where)
    first, second, third = (device.add(Chain(4)) for _ in range(3))
    for model in (first, second, first, third):
        model(x)
    assert uploads(device, lambda: (first(x), third(x))) == 0
    assert uploads(device, lambda: second(x)) == 4 * LAYER


async def test_prefetch_brings_in_the_layers_that_run_first(offload, where):
    device, x = offload(4 * LAYER), rows(where)
    small, large = device.add(Chain(4)), device.add(Chain())
    large(x, range(11, -1, -1))
    await asyncio.gather(asyncio.create_task(device.prefetch(small)), device.prefetch(small))
    assert device.rt.stats().bytes_to_device == device.stats().bytes_to_device
    assert uploads(device, lambda: small(x)) == 0
    await device.prefetch(large)
    assert [is_on_device(device, layer) for layer in large.layers] == [False] * 8 + [True] * 4


def test_stats_count_what_the_runtime_moved(offload, where):
    device = offload(3 * LAYER + 100)
    model = device.add(Chain())
    assert device.rt.stats().host.peak == 12 * LAYER
    moved = uploads(device, lambda: model(rows(where)))
    stats = device.stats()
    assert (stats.weight_bytes, stats.mapped_bytes, stats.bytes_to_device) == (12 * LAYER, 0, moved)
    assert stats.in_use == stats.peak == 3 * LAYER and stats.seconds_waited > 0
    assert "0.2 MiB of weights" in str(stats)


def test_on_the_cpu_weights_are_used_where_they_are(make_runtime):
    rt, model, x = make_runtime("cpu"), nn.Sequential(Chain(), nn.BatchNorm1d(WIDTH)), rows("cpu")
    twin = resident(model, "cpu")
    with Offload(rt, 2 * LAYER) as device:
        assert torch.equal(device.add(model)(x), twin(x))
        assert device.stats().bytes_to_device == 0 and rt.stats().host.peak < 13 * LAYER
    assert torch.equal(model[1].running_mean, twin[1].running_mean)
