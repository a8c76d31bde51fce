"""An offloaded weight behaves as a weight on the device, wherever it is used."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import aiotensor as at
from tests.offload.models import LAYER, WIDTH, Chain, resident, rows, size_of, uploads


@pytest.fixture
def pair(offload, where):
    """An offloaded Chain with room for two layers, and its resident twin."""
    model = Chain()
    twin = resident(model, where)
    return offload(2 * LAYER).add(model), twin


@pytest.fixture
def slow_attention():
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def test_parameters_stay_themselves_and_describe_themselves_without_an_upload(offload, where):
    model = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    weight, strides, device = model.weight, model.weight.stride(), offload("1MiB")
    weight.note = "mine"
    device.add(model)
    assert model.weight is weight and isinstance(weight, nn.Parameter) and weight.requires_grad
    assert (weight.device, weight.is_cuda) == (torch.device(where), where != "cpu")
    assert (weight.shape, weight.stride(), weight.dtype) == ((8, 4, 3, 3), strides, torch.float32)
    assert repr(weight).startswith("Offloaded Parameter")
    assert model.state_dict()["weight"].device == weight.device and device.stats().bytes_to_device == 0
    device.remove(model)
    assert model.weight is weight and type(weight) is nn.Parameter and vars(weight) == {"note": "mine"}
    assert weight.stride() == strides and "forward" not in vars(model)


MODULES = {
    "encoder layer": lambda: nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True), 3),
    "gru": lambda: nn.GRUCell(WIDTH, 16),
    "convolutions": lambda: nn.Sequential(nn.Conv1d(5, 64, 3), nn.BatchNorm1d(64), nn.Conv1d(64, 64, 3)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "lstm": lambda: nn.LSTM(WIDTH, 16, 2),
}


@pytest.mark.filterwarnings("ignore:RNN module weights")  # cuDNN would like them in its own layout
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MODULES)
def test_pytorchs_modules_give_the_same_bits(offload, where, slow_attention, name, mode):
    with mode():
        model, x = MODULES[name]().eval(), torch.randn(2, 5, WIDTH).to(where)
        x = x[0] if name == "gru" else x.transpose(0, 1).contiguous().transpose(0, 1)
        twin = resident(model, where)
        offload(70_000).add(model)
        for _ in range(2):
            torch.testing.assert_close(model(x), twin(x), rtol=0, atol=0)


def test_autocast_gives_the_same_bits_and_caches_no_weights(pair, where):
    (model, twin), x = pair, rows(where)
    with torch.autocast(torch.device(where).type, torch.bfloat16):
        assert torch.equal(model(x), twin(x))
        model.layers[0].weight.zero_()
        assert not torch.equal(model(x), twin(x))


VIEWS = [
    lambda weight: weight,
    lambda weight: weight[3:9, ::2],
    lambda weight: weight.T,
    lambda weight: weight.detach().view(torch.int32),
    lambda weight: weight.chunk(4)[2].expand(2, -1, -1),
    lambda weight: weight.contiguous().to(weight.device),
    lambda weight: weight.t().unsqueeze_(0),
    lambda weight: weight.as_strided((4,), (3,), weight.storage_offset() + 5),
    lambda weight: torch.view_as_complex(weight.view(-1, 2)).conj(),
]


def test_a_view_outlives_its_layers_stay_on_the_device_and_the_offload(offload, where):
    model, device = Chain(), offload(LAYER)
    twin = resident(model, where)
    device.add(model)
    views = [view(layer.weight) for view, layer in zip(VIEWS, model.layers, strict=False)]
    with torch.no_grad():
        expected = [view(layer.weight) for view, layer in zip(VIEWS, twin.layers, strict=False)]
    model(rows(where))
    assert all(map(torch.equal, views, expected))
    device.close()
    assert all(torch.equal(view.cpu(), other.cpu()) for view, other in zip(views, expected, strict=True))


def test_one_operation_may_use_several_layers_as_far_as_they_fit(pair, where):
    model, twin = pair
    for numbers in [(0, 7), (7, 3), (11, 11)]:
        weights = [[chain.layers[number].weight for number in numbers] for chain in pair]
        assert torch.equal(*map(torch.cat, weights))
    with pytest.raises(at.OutOfMemoryError, match="layers.0, Chain.layers.1, Chain.layers.2 together.*Raise"):
        torch.cat([layer.weight for layer in model.layers[:3]])
    x = rows(where)
    assert torch.equal(model(x), twin(x))


def test_layers_are_repacked_for_an_operation_that_needs_all_the_room(offload, where):
    model = nn.ModuleList(nn.Linear(WIDTH, WIDTH * scale, bias=False) for scale in (1, 2, 3))
    expected = torch.cat([model[1].weight, model[2].weight]).to(where)
    offload(size_of(model[1:])).add(model)
    model[0](rows(where))  # which brings the second to the middle
    assert torch.equal(torch.cat([model[1].weight, model[2].weight]), expected)


def add_to_data(weight):
    weight.data += 1


def set_a_row(weight):
    weight[5] = 2


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": add_to_data,
    "item": set_a_row,
    "view": lambda weight: weight.detach().T[::3].zero_(),
    "out": lambda weight: torch.neg(weight, out=weight.data),
    "init": nn.init.eye_,
    "foreach": lambda weight: torch._foreach_add_([weight], 1),
    "embedding's max_norm": lambda weight: nn.functional.embedding(
        torch.tensor([1, 2], device=weight.device), weight, max_norm=0.1
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_lasts(offload, where, name, mode):
    model, device, x = Chain(), offload(2 * LAYER), rows(where)
    twin = resident(model, where)
    before = device.add(model)(x)
    with mode():
        for chain in (model, twin):
            WRITES[name](chain.layers[0].weight)
    for _ in range(2):  # from the copy that was written, and then from a new one
        assert torch.equal(model(x), twin(x)) and not torch.equal(model(x), before)
    device.remove(model)
    assert torch.equal(model.layers[0].weight, twin.layers[0].weight.cpu())


def test_other_weights_are_loaded_in_place(pair, where, tmp_path):
    (model, _), x = pair, rows(where)
    first, second = resident(Chain(), where), resident(Chain(), where)
    model.load_state_dict(first.state_dict())
    assert torch.equal(model(x), first(x))
    at.save(tmp_path / "second.safetensors", second.state_dict()).wait()
    with at.Runtime("cpu") as rt:
        at.load_blocking(rt, tmp_path / "second.safetensors", into=model.state_dict())
    assert torch.equal(model(x), second(x))


def test_a_change_that_would_not_last_is_refused(pair, where):
    (model, twin), x = pair, rows(where)
    weight = model.layers[0].weight
    changes = [model.half, weight.t_, lambda: setattr(weight, "data", weight + 1), lambda: weight.set_(x)]
    for change in [*changes, model.share_memory]:
        with pytest.raises(RuntimeError, match="before add.. or after remove"):
            change()
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(weight.detach())[0] = 1
    assert torch.equal(model.to(where).eval()(x), twin(x))


def test_copies_and_saves_hold_plain_weights(pair, where, tmp_path):
    model, twin = pair
    file, expected = io.BytesIO(), {name: value.cpu() for name, value in twin.state_dict().items()}
    torch.save(model.state_dict(), file)
    assert file.tell() < 13 * LAYER
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), expected)
    at.save(tmp_path / "model.safetensors", model.state_dict()).wait()
    with at.Runtime("cpu") as rt:
        torch.testing.assert_close(
            at.load_blocking(rt, tmp_path / "model.safetensors", framework="torch"), expected
        )
    for plain in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert {type(parameter) for parameter in plain.parameters()} == {nn.Parameter}
        torch.testing.assert_close(plain.state_dict(), expected)
        assert plain(rows("cpu")).requires_grad


def test_a_call_runs_without_gradients_and_refuses_an_input_that_needs_one(pair, where):
    (model, _), x = pair, rows(where).requires_grad_()
    modes = []
    model(x.detach(), [0, lambda x: modes.append(torch.is_grad_enabled())])
    assert modes == [False] and torch.is_grad_enabled()
    for call in (lambda: model(x), lambda: model(x=x), lambda: model.layers[3](x)):
        with pytest.raises(RuntimeError, match="needs a gradient.*detach"):
            call()
    with torch.no_grad():
        model(x)


def test_buffers_stay_on_the_device_within_the_limit_and_keep_their_writes(offload, where):
    model, x = nn.Sequential(Chain(4), nn.BatchNorm1d(WIDTH)), rows(where)
    twin = resident(model, where)
    with pytest.raises(at.OutOfMemoryError, match=f"buffers take 768.*at least {LAYER + 768:,}"):
        offload(LAYER).add(model)
    device = offload(LAYER + 768)
    device.add(model)
    for _ in range(3):
        assert torch.equal(model(x), twin(x))
    model.register_buffer("made_later", x + 1)
    device.remove(model)
    assert torch.equal(model[1].running_var, twin[1].running_var.cpu()) and model[1].num_batches_tracked == 3
    assert model.made_later.is_cpu


def test_a_view_of_a_buffer_keeps_its_values_after_its_model_has_gone(offload, where):
    device, norm = offload(2 * LAYER), nn.BatchNorm1d(WIDTH)
    view = device.add(norm).running_var[:8]
    device.remove(norm)
    model = device.add(Chain())
    model(rows(where))
    assert view.tolist() == [1] * 8
    del view
    model(rows(where))
    assert uploads(device, lambda: model(rows(where))) and device.stats().in_use == 2 * LAYER


def test_a_weight_reports_the_device_and_not_the_host(offload, monkeypatch):
    device = offload(LAYER)
    weight = device.add(Chain(1)).layers[0].weight
    monkeypatch.setattr(device._cache.arena, "device", torch.device("meta"))  # on "emulated" both are the CPU
    assert weight.device.type == weight.data.T.device.type == "meta" and not weight.is_cpu
