"""What both loaders and `rt.stack` refuse or put right, where the release gave a wrong batch."""

import array
import asyncio
import collections
import io
import mmap
import pickle

import ml_dtypes
import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import ColumnDataset, DataLoader
from tests.data.python_sources import Async, Pair, Plain, Stream, failing, values


def ours(rt, source, size, **options):
    return at.DataLoader(rt, source, size, framework="torch", **options)


def stand_in(rt, source, size, **options):
    return DataLoader(source, size, **options)


both_loaders = pytest.mark.parametrize("open_loader", [ours, stand_in])


@pytest.fixture
def cpu():
    with at.Runtime("cpu") as rt:
        yield rt


def png(level, side=16):
    PIL.Image.new("L", (side, side), level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


# Ranks


@pytest.fixture
def second_of_two(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")


def test_among_several_processes_the_share_must_be_said(cpu, second_of_two):
    loader = ours(cpu, np.arange(4), 4)
    with pytest.raises(ValueError, match="one of 2 processes.*rank= and world_size=.*world_size=1"):
        next(iter(loader))
    assert values(list(ours(cpu, np.arange(4), 4, world_size=1))) == [[0, 1, 2, 3]]
    assert values(list(ours(cpu, np.arange(4), 4, rank=1, world_size=2))) == [[1, 3]]
    sampler = data.DistributedSampler(range(4), 2, 1, shuffle=False)
    assert values(list(ours(cpu, np.arange(4), 4, sampler=sampler))) == [[1, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 2}, "needs rank="),
        ({"rank": 1}, "needs world_size="),
        ({"rank": 0, "world_size": 2, "sampler": data.DistributedSampler(range(4), 2, 0)}, "share already"),
    ],
)
def test_half_a_share_or_two_are_refused(cpu, options, message):
    with pytest.raises(ValueError, match=message):
        ours(cpu, np.arange(4), 2, **options)


def test_a_sampler_that_shards_itself_gives_the_rank_for_random_draws(cpu):
    def drawn(**options):
        return {
            n
            for batch in ours(cpu, Plain(8, lambda _: at.sample_rng().random()), 2, **options)
            for n in values(batch)
        }

    shares = [drawn(sampler=data.DistributedSampler(range(8), 2, rank)) for rank in range(2)]
    assert not shares[0] & shares[1] and shares[0] | shares[1] == drawn()


@pytest.mark.parametrize("kind", [Plain, Async])
def test_other_samples_stand_in_for_a_batch_that_is_lost(cpu, kind):
    errors = []
    loader = ours(cpu, kind(8, failing(4, 6)), 2, rank=0, world_size=2, on_error=errors.append)
    assert values(list(loader)) == [[0, 2], [2, 3]]
    assert [error.args for error in errors] == [(4,), (6,)]


def test_a_rank_that_can_read_nothing_says_so(cpu):
    with pytest.raises(RuntimeError, match="cannot keep step") as caught:
        list(ours(cpu, Plain(4, failing(0, 1, 2, 3)), 2, rank=0, world_size=2, on_error=print))
    assert isinstance(caught.value.__cause__, KeyError)


# Samplers


class Listening(Plain):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


def test_each_epoch_reaches_the_sampler_and_the_dataset(cpu):
    sampler = data.DistributedSampler(range(2), 1, 0)
    loader = ours(cpu, data.Subset(Listening(2), [0, 1]), 2, sampler=sampler)
    assert [(values(list(loader)), sampler.epoch) for _ in range(2)] == [([[0, 0]], 0), ([[1, 1]], 1)]
    loader.set_epoch(7)
    assert (sampler.epoch, values(list(loader))) == (7, [[7, 7]])


def test_an_epoch_that_the_user_sets_is_left_alone(cpu):
    dataset = Listening(1)
    loader = ours(cpu, dataset, 1)
    for epoch in 50, 50, 3:
        dataset.set_epoch(epoch)
        assert values(list(loader)) == [[epoch]]


@both_loaders
def test_what_was_made_from_the_length_of_a_mapping_is_refused(cpu, open_loader):
    source = {"a": at.Files(["1.jpg", "2.jpg", "3.jpg"]), "b": np.arange(3)}
    with pytest.raises(TypeError, match="counts columns"):
        open_loader(cpu, source, 2, sampler=data.DistributedSampler(source, 2, 0))
    with pytest.raises(TypeError, match="counts columns"):
        open_loader(cpu, data.Subset(source, [0]), 2)


@both_loaders
def test_a_pair_of_arrays_is_refused(cpu, open_loader):
    with pytest.raises(ValueError, match="tuple of 2 arrays"):
        open_loader(cpu, (np.zeros((10, 2)), np.ones((10, 2))), 4)


def test_datapipes_are_refused():
    with pytest.raises(TypeError, match="DataPipes"):
        DataLoader(data.datapipes.iter.IterableWrapper(range(4)))


# Values that do not fit


@both_loaders
@pytest.mark.parametrize("as_samples", [False, True])
@pytest.mark.parametrize(
    ("value", "source", "convert"),
    [
        (846, "int64", at.Convert("uint8")),
        (-100, "int32", at.Convert("uint16")),
        (0.5, "float32", at.Convert("int64")),
        (np.nan, "float64", at.Convert("int64")),
        (70000, "float32", at.Convert("float16")),
        (np.inf, "float32", at.Convert(ml_dtypes.float8_e4m3fn)),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(cpu, open_loader, as_samples, value, source, convert):
    column = np.ones((3, 700), source)
    column[2, 600] = value
    given = [{"label": row} for row in column] if as_samples else {"label": column}
    batches = iter(open_loader(cpu, given, 2, convert={"label": convert}))
    assert next(batches)["label"].float().tolist() == column[:2].tolist()
    with pytest.raises(ValueError, match=f"field 'label' has the value {value}, which does not fit in"):
        next(batches)


@pytest.mark.parametrize("value", [1e300, 1e300j])
def test_both_parts_of_a_complex_number_must_fit(cpu, value):
    column = np.full((2, 700), 1 - 2j)
    column[1, 699] = value
    batches = iter(at.DataLoader(cpu, column, 1, convert=at.Convert("complex64")))
    assert values(next(batches)) == column[:1].tolist()
    with pytest.raises(ValueError, match="1e.300, which does not fit in complex64"):
        next(batches)


def test_normalising_checks_its_result(rt):
    [batch] = at.DataLoader(rt, np.array([70000.0, -np.inf]), 2, convert=at.Convert("float16", scale=0.5))
    assert values(batch) == [35008, -np.inf]
    with pytest.raises(ValueError, match="value 255000, which does not fit in float16"):
        rt.stack([np.uint8(255)], convert=at.Convert("float16", scale=1000)).wait()


def test_jax_does_not_wrap_wide_integers(cpu):
    jax = pytest.importorskip("jax")
    for source in np.array([5, 2**32 + 5]), [5, 2**32 + 5]:
        batches = iter(at.DataLoader(cpu, source, 1, framework="jax"))
        assert next(batches).tolist() == [5]
        with pytest.raises(ValueError, match="4294967301, which does not fit in int32.*jax_enable_x64"):
            next(batches)
    with jax.enable_x64():
        assert next(iter(at.DataLoader(cpu, np.array([2**40]), 1, framework="jax"))).tolist() == [2**40]


@both_loaders
def test_a_list_longer_than_the_length_is_an_error(cpu, open_loader):
    lists = [[1], [1, 2, 3]]
    for source in {"ids": lists}, [{"ids": ids} for ids in lists]:
        with pytest.raises(ValueError, match="'ids'.* 1 has 3 items.*length is 2.*truncate=True"):
            list(open_loader(cpu, source, 2, convert={"ids": at.Pad(length=2)}))
        [batch] = open_loader(cpu, source, 2, convert={"ids": at.Pad(length=2, truncate=True)})
        assert values(batch) == {"ids": [[1, 0], [1, 2]]}


@both_loaders
def test_conversions_chain(cpu, open_loader):
    lists, chain = [[2], [4, 6]], [at.Pad(0, mask="mask"), at.Convert("float16", scale=0.5)]
    for source in {"ids": lists}, [{"ids": ids} for ids in lists]:
        [batch] = open_loader(cpu, source, 2, convert={"ids": chain})
        assert values(batch) == {"ids": [[1, 0], [2, 3]], "mask": [[True, False], [True, True]]}
        assert batch["ids"].dtype == torch.float16
    with pytest.raises(TypeError, match="cannot follow another conversion"):
        list(open_loader(cpu, {"ids": np.ones((2, 2))}, 2, convert={"ids": chain[::-1]}))


# Samples


def refill(buffer, wrap):
    def make(index):
        buffer[:] = type(buffer)([index] * len(buffer)) if isinstance(buffer, list) else index
        return wrap(buffer)

    return make


SHARED = collections.OrderedDict()
REFILLS = {
    "array": lambda: refill(np.zeros(2), lambda buffer: buffer),
    "view": lambda: refill(np.zeros(4), lambda buffer: {"x": buffer[:2]}),
    "read-only view": lambda: refill(np.zeros(1), lambda buffer: (np.broadcast_to(buffer, 2),)),
    "tensor": lambda: refill(torch.zeros(2), lambda buffer: Pair(buffer[:], 0)),
    "tensor in a dict": lambda: refill(torch.zeros(2), lambda buffer: {"x": buffer, "y": 0}),
    "large tensor": lambda: refill(torch.zeros(30_000), lambda buffer: buffer[1:]),
    "tensor on an array": lambda: refill(np.zeros(30_000), torch.from_numpy),
    "array on a tensor": lambda: refill(torch.zeros(2), torch.Tensor.numpy),
    "list": lambda: refill([0], lambda buffer: {"x": buffer}),
    "mapping": lambda: lambda index: SHARED.update(x=index) or SHARED,
}


def first_numbers(batch):
    while isinstance(batch, dict | list | tuple):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return batch.reshape(len(batch), -1)[:, 0].tolist()


@both_loaders
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", [Plain, Stream])
@pytest.mark.parametrize("refilled", REFILLS)
def test_a_sample_has_the_values_that_it_was_returned_with(cpu, open_loader, kind, refilled):
    batches = list(open_loader(cpu, kind(10, REFILLS[refilled]()), 4))
    assert [number for batch in batches for number in first_numbers(batch)] == list(range(10))


def test_a_collate_may_refill_its_result(cpu):
    out = np.zeros(2)
    loader = ours(cpu, Plain(8), 2, collate=lambda samples: np.copyto(out, samples) or out)
    assert values(list(loader)) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("new", [np.zeros, torch.zeros, lambda size: np.zeros(size)[::-1]])
def test_a_new_large_sample_is_not_copied(cpu, new):
    def address(sample):
        return sample.data_ptr() if isinstance(sample, torch.Tensor) else sample.ctypes.data

    def make(index):
        sample = new(30_000)
        return sample, address(sample)

    loader = ours(cpu, Plain(2, make), 2, collate=lambda samples: [address(x) == was for x, was in samples])
    assert list(loader) == [[True, True]]


def mapped(encoded):
    memory = mmap.mmap(-1, len(encoded))
    memory[:] = encoded
    return memory


@both_loaders
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, mapped, lambda b: array.array("B", b)])
def test_encoded_images_come_in_any_buffer(cpu, open_loader, kind):
    images, convert = [kind(png(50)), kind(png(200, 40))], {"image": at.Image(8, dtype="uint8")}
    for source in {"image": images}, [{"image": image} for image in images]:
        [batch] = open_loader(cpu, source, 2, convert=convert)
        assert batch["image"][:, 0, 0, 0].tolist() == [50, 200]


@both_loaders
def test_columns_whose_memory_has_moved_are_refused(cpu, open_loader):
    rows = torch.arange(40.0)
    batches = iter(open_loader(cpu, {"x": rows}, 2))
    next(batches)
    rows.share_memory_()
    with pytest.raises(BufferError, match="moved or freed"):
        next(batches)


def test_so_is_a_sample_of_such_columns():
    dataset = ColumnDataset({"x": (rows := torch.arange(4.0))})
    rows.share_memory_()
    with pytest.raises(BufferError, match="moved or freed"):
        dataset[0]


# Random conversions

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)


def crop(**options):
    return at.Image(8, crop="random_resized", flip=True, dtype="uint8", **options)


def equal_pairs(batch):
    return sum(torch.equal(*pair) for pair in zip(batch["a"], batch["b"], strict=True))


@both_loaders
def test_two_conversions_of_one_column_draw_separately(cpu, open_loader):
    for source in {"a": PIXELS, "b": PIXELS}, [{"a": image, "b": image} for image in PIXELS]:
        [batch] = open_loader(cpu, source, 8, convert={"a": crop(), "b": crop()})
        assert equal_pairs(batch) == 0


@both_loaders
def test_of_two_columns_one_must_say_whether_it_follows(cpu, open_loader):
    source = {"a": PIXELS, "b": PIXELS.copy()}
    with pytest.raises(ValueError, match="like='a' for the same crops, or like=False"):
        list(open_loader(cpu, source, 8, convert={"a": crop(), "b": crop()}))
    for like, equal in ("a", 8), (False, 0):
        [batch] = open_loader(cpu, source, 8, convert={"b": crop(like=like), "a": crop()})
        assert equal_pairs(batch) == equal
    with pytest.raises(ValueError, match="must name another field"):
        open_loader(cpu, source, 8, convert={"b": crop(like="c")})


def test_under_another_loader_conversions_draw_nothing_from_pytorch():
    collate = DataLoader(list(PIXELS), 8, convert=crop()).collate_fn
    before = torch.get_rng_state()
    assert not torch.equal(collate(list(PIXELS)), collate(list(PIXELS)))
    assert torch.equal(torch.get_rng_state(), before)


# The rest


def test_an_async_dataset_has_one_loop_for_all_epochs(cpu):
    class Remote(Plain):
        async def __getitem__(self, index):
            return id(asyncio.get_running_loop())

    with ours(cpu, Remote(2), 2) as loader:
        assert len({loop for _ in range(3) for batch in loader for loop in values(batch)}) == 1


@pytest.mark.parametrize("value", [at.Pad(1, length=2, truncate=True), at.Convert("int8"), crop(like=False)])
def test_a_pickle_names_no_private_module(value):
    stored = pickle.dumps(value)
    assert b"aiotensor." not in stored and repr(pickle.loads(stored)) == repr(value)


async def test_stack_is_one_batch_of_a_loader(rt):
    samples = [
        {"ids": [1, 2], "pair": (png(50), 0.5), "name": "a", "state": rt.tensor([1], on_device=True)},
        {"ids": [3], "pair": (png(200), 1.5), "name": "b", "state": np.array([2])},
    ]
    convert = {"ids": at.Pad(0, mask="mask"), ("pair", 0): at.Image(1, mode="L", dtype="uint8")}
    batch = rt.stack(samples, convert=convert, on_device=True)
    [loaded] = at.DataLoader(rt, samples, 2, convert=convert)
    assert type(batch["pair"]) is tuple
    assert values(batch) == values(loaded)
    assert values(batch) == {
        "ids": [[1, 2], [3, 0]],
        "mask": [[True, True], [True, False]],
        "pair": [[[[[50]]], [[[200]]]], [0.5, 1.5]],
        "name": ["a", "b"],
        "state": [[1], [2]],
    }


def test_an_extra_pass_does_not_take_the_epochs_from_a_user_who_sets_them(cpu):
    dataset = Listening(1)
    loader = ours(cpu, dataset, 1)
    for epoch in range(4):
        dataset.set_epoch(epoch)
        assert values(list(loader)) == [[epoch]]
        if epoch == 1:
            list(loader)


def test_columns_that_have_shrunk_are_not_read_past_their_end():
    loader = DataLoader(columns := {"x": np.arange(1000)}, 1000)
    columns["x"] = np.arange(10)
    with pytest.raises(ValueError, match="had 1000 rows.*now have 10"):
        list(loader)
