"""PyTorch's and JAX's training state goes through a file unchanged."""

import itertools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import aiotensor as at
from aiotensor.torch import DataLoader

from .test_files_load import write_safetensors


class Run:
    """A model with a tie, a transposed parameter and channels_last, and all that trains it."""

    def __init__(self, rt, seed, loader):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 2),
            torch.nn.BatchNorm2d(4),
            torch.nn.Flatten(),
            torch.nn.Dropout(),
            *(torch.nn.Linear(4, 4) for _ in range(3)),
        ).to(memory_format=torch.channels_last)
        self.model[5].weight = self.model[4].weight
        self.model[6].weight = torch.nn.Parameter(torch.randn(4, 4).T)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        kinds = torch.optim.lr_scheduler
        phases = [kinds.LinearLR(self.optimizer, total_iters=3), kinds.MultiStepLR(self.optimizer, [1, 3])]
        self.scheduler = kinds.SequentialLR(self.optimizer, phases, [3])
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
        samples = np.arange(20 * 12, dtype="f4").reshape(20, 3, 2, 2)
        if loader == "ours":
            self.loader = at.DataLoader(rt, samples, 4, shuffle=True, seed=5, framework="torch")
        else:
            generator = torch.Generator().manual_seed(seed)
            self.loader = DataLoader(list(torch.tensor(samples)), 4, shuffle=True, generator=generator)
        self.parts = {
            name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler", "loader")
        }

    def step(self, batch):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(batch).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # PyTorch 2.5's SequentialLR warns of itself
@pytest.mark.parametrize("loader", ["ours", "pytorch's"])
def test_a_training_run_resumes_bit_for_bit(tmp_path, loader):
    with at.Runtime("cpu") as rt:
        first, second = Run(rt, 1, loader), Run(rt, 2, loader)
        for step, batch in enumerate(itertools.chain(first.loader, first.loader)):
            first.step(batch)
            if step == 1:
                at.save(tmp_path, first.parts | {"rng": torch.get_rng_state()})
        torch.set_rng_state(at.load_blocking(rt, tmp_path, into=second.parts, framework="torch")["rng"])
        for batch in itertools.chain(second.loader, second.loader):
            second.step(batch)
    assert at.run(at.dumps(second.parts)) == at.run(at.dumps(first.parts))
    for weight in second.model[0].weight, second.model[6].weight:
        assert (
            not weight.is_contiguous()
            and second.optimizer.state[weight]["exp_avg"].stride() == weight.stride()
        )
    names = pytest.importorskip("safetensors.torch").load_file(next(tmp_path.glob("*.safetensors")))
    assert "model.4.weight" in names and "model.5.weight" not in names


class Counting(torch.nn.Linear):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Average:
    """A live object that has no arrays until it is first used."""

    mean = None

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


async def test_a_module_gets_its_extra_state_under_any_wrapper_and_is_held_to_its_keys(rt):
    trained, resumed = Counting(2, 2), Counting(2, 2)
    trained.seen = 7
    data = await at.dumps(torch.nn.DataParallel(trained))
    assert list(await at.loads(rt, data, into=torch.nn.DataParallel(resumed))) == list(trained.state_dict())
    assert resumed.seen == 7 and torch.equal(resumed.weight, trained.weight)
    with pytest.raises(ValueError, match="no place for '_extra_state.seen'"):
        await at.loads(rt, data, into=torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"into\['_extra_state'\]"):
        await at.loads(rt, await at.dumps(torch.nn.Linear(2, 2)), into=resumed)
    await at.loads(
        rt, await at.dumps({"bias": torch.ones(2), "more": torch.ones(1)}), into=resumed, strict=False
    )
    assert resumed.bias.tolist() == [1, 1] and torch.equal(resumed.weight, trained.weight)


async def test_what_a_live_object_lacks_comes_in_its_library_or_is_refused(rt):
    average = Average()
    data = await at.dumps({"average": {"mean": np.ones(2)}, "counts": {"mean": 3}, "w": np.ones(1)})
    with pytest.raises(ValueError, match=r"into\['average'\] has no array.*framework="):
        await at.loads(rt, data, into={"average": average})
    with pytest.raises(ValueError, match=r"into\['other'\]: the data has no state for it, but has 'average'"):
        await at.loads(rt, data, into={"other": average})
    with pytest.raises(ValueError, match="add 'counts' to names"):
        await at.loads(rt, data, into={"counts": average}, names=["w"])
    await at.loads(rt, data, into={"average": average}, framework="torch")
    assert torch.equal(average.mean, torch.ones(2).double())


@pytest.mark.slow
async def test_an_optimizer_goes_back_in_time_and_refuses_another_models_state(rt):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    before = await at.dumps(optimizer)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    after = await at.dumps(optimizer)
    for data in (before, after, after):
        await at.loads(rt, data, into=optimizer)
        assert await at.dumps(optimizer) == data
    with pytest.raises(ValueError, match=r"its groups have \[1\] parameters, and the stored ones \[2\]"):
        await at.loads(rt, after, into=torch.optim.AdamW([model.bias]))


async def test_a_mapped_torch_tensor_may_be_written_and_the_file_stays(rt, tmp_path):
    path = write_safetensors(tmp_path / "a.safetensors", {"odd": np.ones(1, "u1"), "w": np.ones(99, "f4")})
    stored = path.read_bytes()
    assert (await at.load(rt, path, mapped=True, framework="torch"))["w"].mul_(2).sum() == 198
    assert path.read_bytes() == stored


async def test_a_tied_model_names_its_format_for_hugging_faces_readers(tmp_path):
    weight, path = torch.ones(2), tmp_path / "a.safetensors"
    await at.save(path, {"embed.weight": weight, "head.weight": weight}, metadata={"step": "7"})
    with pytest.importorskip("safetensors").safe_open(path, "pt") as file:
        assert file.metadata()["format"] == "pt"
    assert await at.load_metadata(path) == {"step": "7"}


async def test_generator_states_come_back(rt):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    data = await at.dumps([python.getstate(), legacy.get_state(), modern.bit_generator.state])
    expected = python.random(), legacy.rand(), modern.random()
    states = await at.loads(rt, data, framework="numpy")
    python.setstate(states[0])
    legacy.set_state(states[1])
    modern.bit_generator.state = states[2]
    assert (python.random(), legacy.rand(), modern.random()) == expected


async def test_parameters_and_narrow_floats(rt):
    weight = torch.nn.Parameter(torch.randn(5, 3).bfloat16())
    data = await at.dumps({"w": weight, "conjugate": torch.tensor([1j]).conj(), "empty": torch.empty(0, 2)})
    into = {"w": torch.nn.Parameter(torch.zeros(3, 5, dtype=torch.float8_e5m2).T, requires_grad=False)}
    await at.loads(rt, data, into=into, names=["w"])
    assert torch.equal(into["w"].float(), weight.detach().to(torch.float8_e5m2).float())
    loaded = await at.loads(rt, data, framework="torch", dtype=torch.float32)
    assert torch.equal(loaded["w"], weight.float()) and loaded["conjugate"].item() == -1j
    with pytest.raises(TypeError, match="meta device.*to_empty"):
        await at.loads(rt, data, into=torch.nn.Linear(3, 5, device="meta"))
    with pytest.raises(TypeError, match="conjugated"):
        await at.loads(rt, data, into={"conjugate": torch.tensor([1j]).conj()})


@pytest.mark.parametrize(
    "leaf",
    [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.float32],
    ids=type,
)
def test_what_has_no_dense_memory_is_named(tmp_path, leaf):
    with pytest.raises(TypeError, match=r"save: tree\['x'\]"):
        at.save(tmp_path / "a.safetensors", {"x": leaf})


@pytest.mark.slow
async def test_jax(rt):
    jax = pytest.importorskip("jax")
    key = jax.random.key(7)
    tree = {"params": {"w": jax.random.normal(key, (3, 4), "bfloat16")}, "key": jax.random.key_data(key)}
    data = await at.dumps(tree)
    loaded = await at.loads(rt, data, framework="jax")
    for after, before in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree), strict=True):
        assert isinstance(after, jax.Array) and after.dtype == before.dtype and (after == before).all()
    with pytest.raises(TypeError, match=r"into\['key'\] is read-only"):
        await at.loads(rt, data, into={"key": tree["key"]})
    with pytest.raises(TypeError, match=r"tree\[0\].*key_data"):
        await at.dumps([key])


@pytest.mark.slow
def test_jax_arrays_on_several_devices_come_back_with_their_shardings(tmp_path):
    pytest.importorskip("jax")
    program = """
import collections, jax, numpy as np, aiotensor as at
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
def placed(seed, *axes):
    values = np.arange(seed, seed + 24, dtype="f4").reshape(4, 6)
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))

State = collections.namedtuple("State", "mean variance")
saved = {"w": placed(0), "state": (State(placed(1, "a"), placed(2, "a", "b")), ())}
like = {"w": placed(9, None, "b"), "state": (State(placed(9), placed(9, "b")), ())}
like["w"] = jax.ShapeDtypeStruct((4, 6), "bfloat16", sharding=like["w"].sharding)
at.save("run", saved)
with at.Runtime("cpu") as rt:
    loaded = at.load_blocking(rt, "run", like=like)
assert jax.tree.structure(loaded) == jax.tree.structure(like)
for got, model, values in zip(*map(jax.tree.leaves, (loaded, like, saved)), strict=True):
    assert (got.sharding, got.dtype) == (model.sharding, model.dtype) and np.array_equal(got, values)
"""
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | devices, check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_from_pretrained_reads_a_sharded_folder_and_into_reads_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("transformers does not support this version of PyTorch")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)
    old, model, blank = (transformers.GPT2LMHeadModel(config) for _ in range(3))
    old.save_pretrained(tmp_path)
    with at.Runtime("cpu") as rt:
        at.load_blocking(rt, tmp_path, into=blank)
    torch.testing.assert_close(blank.state_dict(), old.state_dict(), rtol=0, atol=0)

    at.save(tmp_path, model, max_shard_size="20kB").wait()
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
