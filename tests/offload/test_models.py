"""Adding and removing models: what they share, what is refused, and what a failure leaves."""

import itertools

import pytest
import torch
from torch import nn

import aiotensor as at
from aiotensor.torch import Offload
from aiotensor.torch.offload.layers import Slot
from tests.offload.models import LAYER, WIDTH, Chain, resident, rows


def is_plain(model):
    return {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def share_a_module(first, second):
    second.layers[1] = first.layers[2]


def share_parameters(first, second):
    second.layers[1].weight, second.layers[1].bias = first.layers[2].weight, first.layers[2].bias


def share_memory(first, second):
    second.layers[1].load_state_dict(first.layers[2].state_dict(), assign=True)


@pytest.mark.parametrize("share", [share_a_module, share_parameters, share_memory])
def test_what_models_share_is_held_once_until_the_last_is_removed(offload, where, share):
    first, second, device, x = Chain(4), Chain(4), offload(2 * LAYER), rows(where)
    share(first, second)
    twins = resident(nn.ModuleList([first, second]), where)
    for model in (first, second, first):
        device.add(model)
    assert device.rt.stats().host.in_use == device.stats().weight_bytes == 7 * LAYER
    with torch.no_grad():
        for chain in (first, twins[0]):
            chain.layers[2].weight.neg_()
        twins[1].layers[1].weight.copy_(twins[0].layers[2].weight)
        assert torch.equal(first(x), twins[0](x)) and torch.equal(second(x), twins[1](x))
        device.remove(first)
        assert device.stats().weight_bytes == 4 * LAYER and torch.equal(second(x), twins[1](x))
    device.remove(second)
    assert is_plain(first) and first.layers[2].weight.data_ptr() == second.layers[1].weight.data_ptr()


def test_memory_that_was_shared_but_has_been_written_since_is_held_apart(offload):
    first, second, device = Chain(4), Chain(4), offload(2 * LAYER)
    share_memory(first, second)
    device.add(first)
    second.layers[1].weight.data.zero_()
    device.add(second)
    assert first.layers[2].weight.any() and not second.layers[1].weight.any()


def test_a_model_and_a_part_of_it_may_both_be_added(offload, where):
    model, device, x = nn.Sequential(Chain(3), Chain(3)), offload(2 * LAYER), rows(where)
    twin = resident(model, where)
    device.add(model[1])
    assert torch.equal(device.add(model)(x), twin(x))
    device.remove(model[1])
    assert torch.equal(model(x), twin(x)) and device.stats().weight_bytes == 6 * LAYER


def test_a_model_goes_back_to_its_device_and_can_be_trained_and_added_again(offload, where):
    model, device, x = Chain().to(where), offload(2 * LAYER), rows(where)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model(x)  # its graph holds the parameters
    assert torch.equal(device.add(model)(x), before)
    device.remove(model)
    device.rt.trim().wait()
    assert device.rt.stats().host.in_use == device.rt.stats().device.in_use == 0
    model(x).sum().backward()
    optimizer.step()
    after = model(x)
    assert not torch.equal(after, before) and torch.equal(device.add(model)(x), after)


def test_a_layer_that_cannot_fit_is_refused_with_the_limit_that_would_do(offload):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH))
    with pytest.raises(at.OutOfMemoryError, match=f"Sequential.1 takes.*at least {2 * LAYER:,}"):
        offload(2 * LAYER - 1).add(model)
    with pytest.raises(at.OutOfMemoryError, match="host_limit.*checkpoint="):
        offload(2 * LAYER, host_limit=2 * LAYER).add(model)
    assert is_plain(model) and "forward" not in vars(model)
    offload(2 * LAYER).add(model)


class Packed(nn.Parameter):
    pass


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Lazy modules", "ignore:Sparse")
def test_what_cannot_be_offloaded_is_refused(offload, make_runtime):
    device = offload("1MiB")
    refusals = {
        "needs a torch.nn.Module": len,
        "0 is TorchScript": nn.Sequential(torch.jit.trace(nn.Linear(2, 2), torch.ones(2))),
        "call the model once": nn.LazyLinear(2),
        "0 is a Packed": nn.ParameterList([Packed(torch.ones(2))]),
        "0 is a sparse": nn.ParameterList([torch.eye(2).to_sparse()]),
        "weight, bias: on the meta device.*checkpoint=": nn.Linear(2, 2, device="meta"),
        "belongs to another Offload": offload("1MiB").add(nn.Linear(2, 2)),
    }
    for message, model in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            device.add(model)
    with pytest.raises(ValueError, match="has not been added"):
        device.remove(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="is not a size"):
        offload("plenty")
    with pytest.raises(ValueError, match="may use only 1,024"):
        offload("1MiB", device_limit=1024)
    with pytest.raises(TypeError, match="must be a Runtime"):
        Offload("cuda", "1MiB")
    device.close()
    with pytest.raises(at.ClosedError):
        device.add(nn.Linear(2, 2))


def test_a_device_that_pytorch_cannot_reach_is_refused(opencl):
    with at.Runtime(opencl) as rt, pytest.raises(ValueError, match="cannot compute on 'opencl"):
        Offload(rt, "1MiB")


def test_models_without_weights_and_with_empty_ones_run(offload, where):
    device, x = offload(LAYER), rows(where)
    empty = nn.ParameterList([torch.empty(0, WIDTH), torch.tensor(2.0)])
    assert torch.equal(device.add(nn.ReLU())(x), x.relu())
    assert torch.equal(torch.cat([device.add(empty)[0], x]) * empty[1], 2 * x)


def test_an_interrupted_add_gives_back_what_it_had_taken(offload, monkeypatch):
    model, x, tensor_on, calls = Chain(), rows("cpu"), Slot.tensor_on, itertools.count()
    expected = model(x)

    def interrupt_the_sixth(*arguments):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return tensor_on(*arguments)

    monkeypatch.setattr(Slot, "tensor_on", interrupt_the_sixth)
    with pytest.raises(KeyboardInterrupt):
        offload(2 * LAYER).add(model)
    assert is_plain(model) and torch.equal(model(x), expected)


def test_weights_come_back_after_the_runtime_has_closed(offload, where):
    model, device, x = nn.Sequential(Chain(), nn.BatchNorm1d(WIDTH)).eval(), offload(2 * LAYER), rows("cpu")
    expected = model(x)
    device.add(model)(x.to(where))
    device.rt.close()
    with pytest.raises(at.ClosedError):
        model(x.to(where))
    device.close()
    assert is_plain(model) and torch.equal(model(x), expected)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_in_mid_forward_leaves_the_model_as_it_was(offload, where, kind):
    model, x = Chain(), rows(where)
    twin = resident(model, where)
    offload(LAYER).add(model)

    def fail(x):
        raise kind

    with pytest.raises(kind) as between_layers:
        model(x, [0, 1, fail])
    with pytest.raises(RuntimeError, match="shapes") as inside_a_layer:
        model(x, [0, 1, torch.t, 2])
    assert torch.is_grad_enabled() and torch.equal(model(x), twin(x))  # while the tracebacks are alive
    del between_layers, inside_a_layer


def test_an_upload_that_failed_ahead_of_need_is_raised_at_the_use_and_tried_again(offload, where):
    model, device, x = Chain(2), offload(3 * LAYER), rows(where)
    twin, bystander = resident(model, where), device.add(nn.BatchNorm1d(WIDTH))
    layer, broken = device.add(model).layers[1].weight._slot.layer, device.rt.event()
    broken.set_exception(OSError("unreadable"))
    good, layer.sources = layer.sources, [(0, device.rt.zeros(LAYER, "uint8", after=broken))]
    model(x, [0])
    layer.sources = good
    device.remove(bystander)
    with pytest.raises(at.DependencyError, match="unreadable"):
        model(x)
    assert torch.equal(model(x), twin(x))


def test_a_state_dict_that_was_taken_meanwhile_is_plain_after_remove(offload):
    device, other = offload(LAYER), Chain()
    model = device.add(Chain())
    state = model.state_dict()
    device.remove(model)
    other.load_state_dict(state, assign=True)
    assert is_plain(other) and torch.equal(other.layers[7].weight, model.layers[7].weight)
