"""The loader over Python sources: what the batches hold, in what order, and what an error does."""

import asyncio
import collections
import dataclasses
import enum
import json
import sqlite3
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import aiotensor as at

Pair = collections.namedtuple("Pair", "x y")


class Plain:
    def __init__(self, count, make=lambda index: index):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Async(Plain):
    async def __getitem__(self, index):
        for _ in range(-index % 3):  # so that later samples overtake earlier ones
            await asyncio.sleep(0)
        return self.make(index)


class Batched(Plain):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


class AsyncBatched(Plain):
    async def __getitems__(self, indices):
        await asyncio.sleep(0)
        return [self.make(index) for index in indices]


class Stream(data.IterableDataset):
    def __init__(self, count, make=lambda index: index):
        self.count, self.make = count, make

    def __iter__(self):
        return (self.make(index) for index in range(self.count))


class AsyncStream:
    def __init__(self, count, make=lambda index: index):
        self.count, self.make = count, make

    async def __aiter__(self):
        for index in range(self.count):
            yield self.make(index)


DATASETS = [Plain, Async, Batched, AsyncBatched]
STREAMS = [Stream, AsyncStream]


def values(batch):
    if isinstance(batch, at.Tensor):
        return batch.numpy().wait().tolist()
    if isinstance(batch, torch.Tensor):
        return batch.tolist()
    if isinstance(batch, dict):
        return {key: values(part) for key, part in batch.items()}
    return [values(part) for part in batch] if isinstance(batch, tuple | list) else batch


async def epoch(loader):
    return [values(batch) async for batch in loader]


def only_batch(rt, samples, **options):
    (batch,) = at.DataLoader(rt, samples, len(samples), **options)
    return batch


def failing(*bad, error=KeyError):
    def make(index):
        if index in bad:
            raise error(index)
        return index

    return make


# Kinds of source


@pytest.mark.parametrize("kind", DATASETS + STREAMS)
async def test_every_source_gives_its_samples_in_order(rt, kind):
    loader = at.DataLoader(rt, kind(7), 3)
    assert await epoch(loader) == await epoch(loader) == [[0, 1, 2], [3, 4, 5], [6]]
    assert await epoch(at.DataLoader(rt, kind(7), 3, drop_last=True, prefetch=0)) == [[0, 1, 2], [3, 4, 5]]
    assert await epoch(at.DataLoader(rt, kind(0), 3)) == []


@pytest.mark.parametrize("kind", DATASETS + STREAMS)
def test_plain_for_reads_every_source(rt, kind):
    loader = at.DataLoader(rt, kind(5), 2)
    assert values(list(loader)) == values(list(loader)) == [[0, 1], [2, 3], [4]]
    assert loader.epoch == 2


async def test_under_a_running_loop_plain_for_refuses_only_async_sources(rt):
    for kind in Plain, Batched, Stream:
        assert values(list(at.DataLoader(rt, kind(3), 2))) == [[0, 1], [2]]
    for kind in Async, AsyncBatched, AsyncStream:
        with pytest.raises(RuntimeError, match="use `async for`"):
            iter(at.DataLoader(rt, kind(3), 2))


@pytest.mark.parametrize("kind", DATASETS)
async def test_the_order_is_the_columns_whatever_the_concurrency(rt, kind):
    options = {"shuffle": True, "seed": 3, "rank": 1, "world_size": 2}
    expected = await epoch(at.DataLoader(rt, np.arange(101), 8, **options))
    for concurrency in 1, 3, 20:
        assert await epoch(at.DataLoader(rt, kind(101), 8, concurrency=concurrency, **options)) == expected


@pytest.mark.parametrize("kind", [Plain, Batched, Stream])
async def test_without_concurrency_the_source_stays_on_the_consumer_s_thread(rt, kind):
    database = sqlite3.connect(":memory:")  # it refuses any other thread
    source = kind(5, lambda index: database.execute("select 2 * ?", [index]).fetchone()[0])
    loader = at.DataLoader(rt, source, 2, concurrency=0, collate=lambda samples: rt.tensor(samples))
    assert await epoch(loader) == values(list(loader)) == [[0, 2], [4, 6], [8]]
    loader.load_state_dict(loader.state_dict() | {"batch": 2})
    assert await epoch(loader) == [[8]]
    database.close()


@pytest.mark.parametrize("source", [Plain(40, lambda _: torch.rand(3)), np.arange(40.0)], ids=type)
def test_without_concurrency_a_seed_repeats_a_run(rt, source):
    class Sampler:
        def __iter__(self):
            return (torch.randint(40, ()).item() for _ in range(40))

    def run(batches):
        torch.manual_seed(0)
        return [(values(batch), torch.rand(()).item()) for batch in batches]

    def by_hand():
        indices = iter(Sampler())
        for _ in range(10):
            yield [source[index].tolist() for index in [next(indices) for _ in range(4)]]

    assert run(at.DataLoader(rt, source, 4, sampler=Sampler(), concurrency=0)) == run(by_hand())


async def test_without_concurrency_stopping_closes_a_stream_and_does_not_finish_its_epoch(rt):
    loader = at.DataLoader(rt, Plain(9, failing(3, error=asyncio.CancelledError)), 2, concurrency=0)
    batches = aiter(loader)
    await anext(batches)
    with pytest.raises(asyncio.CancelledError):
        await anext(batches)
    assert await anext(batches, None) is None and loader.epoch == 0

    stream = (index for index in range(9))
    loader = at.DataLoader(rt, stream, 2, concurrency=0)
    next(iter(loader))
    assert stream.gi_frame is None
    with pytest.raises(ValueError, match="async source"):
        at.DataLoader(rt, Async(1), 1, concurrency=0)


async def test_torch_s_wrappers_may_hold_async_datasets(rt):
    joined = data.ConcatDataset([Async(3), data.Subset(Async(9), [8, 7])])
    assert await epoch(at.DataLoader(rt, data.Subset(joined, [4, 0, 3]), 2)) == [[7, 0], [8]]


def test_a_coroutine_is_not_taken_for_a_sample(rt):
    with pytest.raises(TypeError, match="coroutine"):
        only_batch(rt, Plain(2, Async(2).__getitem__))


def test_a_dataset_may_have_only_getitems(rt):
    class Batches:
        def __len__(self):
            return 2

        def __getitems__(self, indices):
            return indices

    assert values(only_batch(rt, Batches())) == [0, 1]


def test_integers_are_never_rounded(rt):
    ids = [2**63 + 1, 1234567890123456789]
    assert values(only_batch(rt, ids)) == ids
    assert values(only_batch(rt, [ids, ids])) == [ids, ids]
    assert [values(batch) for batch in at.DataLoader(rt, {"id": ids}, 2)] == [{"id": ids}]
    with pytest.raises(ValueError, match="field 'id'.*out of bounds"):
        only_batch(rt, [{"id": 2**63}, {"id": -1}])


def test_what_a_collate_gives_stays_as_it_is_if_it_has_no_array(rt):
    plain = collections.UserDict(ids=[[1, 2], [3]])
    array, kept = only_batch(rt, [1], collate=lambda samples: (np.array(samples), plain))
    assert values(array) == [1] and kept is plain


def test_convert_takes_torch_s_vectors(rt):
    convert = at.Convert(mean=torch.tensor([1.0, 2]), std=torch.tensor([2.0, 4]), axis=0)
    assert values(only_batch(rt, [[3, 10]], convert=convert)) == [[1, 2]]


def test_concurrency_is_the_number_of_samples_under_way(rt):
    together, threads = threading.Barrier(4, timeout=30), set()

    def make(index):
        threads.add(threading.get_ident())
        together.wait()
        return index

    loader = at.DataLoader(rt, Plain(16, make), 8, concurrency=4)
    assert values(list(loader)) == [list(range(8)), list(range(8, 16))]
    assert len(threads) == 4


async def test_async_samples_are_awaited_side_by_side(rt):
    together = asyncio.Barrier(6)

    class Meeting(Plain):
        async def __getitem__(self, index):
            await together.wait()
            return index

    assert len(await epoch(at.DataLoader(rt, Meeting(12), 2, concurrency=6))) == 6


async def test_an_iterator_gives_one_epoch(rt):
    class Stale:
        samples = (index for index in range(2))

        def __iter__(self):
            return self.samples

    for source in iter([0, 1]), iter(Stream(2)), aiter(AsyncStream(2)), Stale():
        loader = at.DataLoader(rt, source, 2)
        assert await epoch(loader) == [[0, 1]]
        with pytest.raises(RuntimeError, match="is spent"):
            await epoch(loader)


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("uneven", ["repeat", "drop", "keep"])
async def test_ranks_share_a_stream(rt, kind, uneven):
    options = {"world_size": 2, "uneven": uneven}
    first, second = [await epoch(at.DataLoader(rt, kind(5), 2, rank=rank, **options)) for rank in range(2)]
    assert first == [[0, 2]] + ([] if uneven == "drop" else [[4]])
    assert second == [[1, 3]] + ([[4]] if uneven == "repeat" else [])


def test_a_stream_has_no_length_and_no_indices(rt):
    with pytest.raises(TypeError, match="no length"):
        len(at.DataLoader(rt, Stream(3), 2))
    for options in {"shuffle": True}, {"sampler": [0]}, {"on_error": print}:
        with pytest.raises(ValueError, match="stream"):
            at.DataLoader(rt, Stream(3), 2, **options)


# PyTorch's own classes


def tensors(count=10):
    return data.TensorDataset(torch.arange(count * 6.0).reshape(count, 2, 3), torch.arange(count))


class Rewinding(data.IterableDataset):
    def __iter__(self):
        self.samples = iter(tensors())
        return self

    def __next__(self):
        return next(self.samples)


@pytest.mark.parametrize("collate", [None, data.default_collate])
@pytest.mark.parametrize(
    "dataset",
    [
        tensors(),
        data.Subset(tensors(), [7, 1, 3, 3, 9]),
        data.ConcatDataset([tensors(3), tensors(6)]),
        data.StackDataset(a=tensors(), b=[f"name {i}" for i in range(10)]),
        data.ChainDataset([Stream(3), Stream(4)]),
        Rewinding(),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_a_torch_dataset_gives_what_torch_gives(rt, dataset, collate):
    loader, expected = (
        at.DataLoader(rt, dataset, 4, collate=collate),
        values(list(data.DataLoader(dataset, 4))),
    )
    assert values(list(loader)) == values(list(loader)) == expected
    assert loader.state_dict()["epoch"] == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda seeded: data.RandomSampler(range(10), generator=seeded),
        lambda seeded: data.SubsetRandomSampler([1, 3, 5, 7, 9], seeded),
        lambda seeded: data.WeightedRandomSampler(range(10), 23, generator=seeded),
        lambda seeded: data.DistributedSampler(range(10), 3, 1),
        lambda seeded: torch.randperm(10, generator=seeded),
    ],
)
def test_a_torch_sampler_sets_the_order(rt, make):
    for source in tensors(), dict(enumerate(tensors().tensors)):
        ours, theirs = (make(torch.Generator().manual_seed(1)) for _ in range(2))
        loader = at.DataLoader(rt, source, 4, sampler=ours)
        reference = data.DataLoader(tensors(), 4, sampler=theirs)
        assert len(loader) == len(reference)
        for _ in range(2):
            assert [values(batch[1]) for batch in loader] == [values(batch[1]) for batch in reference]


def test_a_samplers_keys_need_not_be_numbers(rt):
    assert values(list(at.DataLoader(rt, Plain(0, len), 2, sampler=["a", "bcd", ""]))) == [[1, 3], [0]]


def test_getitems_may_give_a_finished_batch(rt):
    class Whole(Plain):
        def __getitems__(self, indices):
            return torch.tensor([self.make(index) for index in indices]), "tag"

    options = {"collate": lambda batch: batch, "on_error": lambda error: None}
    assert values(list(at.DataLoader(rt, Whole(4, failing(1)), 4, **options))) == [[[0, 2, 3], "tag"]]
    with pytest.raises(ValueError, match="gave a tuple of 2 for 4 indices"):
        list(at.DataLoader(rt, Whole(4), 4))


# Samples


def test_batches_follow_the_samples(rt):
    def sample(i):
        return {
            "pair": Pair(np.full(2, i), f"n{i}"),
            "deep": ({"ids": [i, 7]}, [np.ones(1), i]),
            "none": None,
        }

    batch = only_batch(rt, [sample(0), sample(1)])
    assert (type(batch["pair"]), type(batch["deep"]), type(batch["deep"][1])) == (Pair, tuple, list)
    assert isinstance(batch["deep"][0]["ids"], at.Tensor)
    assert values(batch) == {
        "pair": [[[0, 0], [1, 1]], ["n0", "n1"]],
        "deep": [{"ids": [[0, 7], [1, 7]]}, [[[1], [1]], [0, 1]]],
        "none": [None, None],
    }


@pytest.mark.parametrize(
    ("samples", "dtype", "expected"),
    [
        ([True, False], "bool", [True, False]),
        ([1, 2.5], "float64", [1, 2.5]),
        (list(enum.IntEnum("Label", "cat dog")), "int64", [1, 2]),
        ([np.float16(1), np.float16(2)], "float16", [1, 2]),
        ([np.array(1, "u1"), np.uint8(2)], "uint8", [1, 2]),
        ([[[1], [2]], [[3], [4.5]]], "float64", [[[1], [2]], [[3], [4.5]]]),
        ([np.arange(4)[::-2], torch.arange(4)[::2]], "int64", [[3, 1], [0, 2]]),
        ([np.arange(2, dtype=">i4")] * 2, "int32", [[0, 1]] * 2),
        ([torch.arange(4).reshape(2, 2).T], "int64", [[[0, 2], [1, 3]]]),
        ([torch.ones(1, dtype=torch.bfloat16)] * 2, "bfloat16", [[1], [1]]),
        ([torch.ones(1, requires_grad=True)] * 2, "float32", [[1], [1]]),
        ([torch.tensor([1j]), torch.tensor([1j]).conj()], "complex64", [[1j], [-1j]]),
        ([torch.ones(1), torch.tensor([1j]).conj().imag], "float32", [[1], [-1]]),
        ([torch.ones(0)] * 2, "float32", [[], []]),
        ([np.ones(0, "f4")] * 2, "float32", [[], []]),
    ],
)
def test_numbers_and_arrays_of_any_kind_are_stacked(rt, samples, dtype, expected):
    batch = only_batch(rt, samples)
    assert (batch.dtype.name, values(batch)) == (dtype, expected)


def test_tensors_that_only_the_batch_keeps_alive_are_gathered_and_converted(rt):
    source = Plain(600, lambda index: torch.full((3, 200), index, dtype=torch.int16))
    batches = at.DataLoader(rt, source, 300, convert=at.Convert("float32", scale=2))
    gathered = np.concatenate([batch.numpy().wait() for batch in batches])
    assert gathered.shape == (600, 3, 200) and (2 * np.arange(600) == gathered.T).all()


def test_samples_may_be_the_runtimes_own_tensors(rt):
    assert values(only_batch(rt, [rt.full(2, i, on_device=bool(i)) for i in range(2)])) == [[0, 0], [1, 1]]


def test_what_is_not_numeric_comes_as_lists(rt):
    samples = [("a", b"x", ["two", "words"], np.str_("p")), ("b", b"y", [], np.str_("q"))]
    assert only_batch(rt, samples) == (["a", "b"], [b"x", b"y"], [["two", "words"], []], ["p", "q"])


def test_convert_names_fields_by_key_position_or_path(rt):
    half = at.Convert("float16", scale=0.5)
    samples = [(np.full(1, i, "u1"), {"w": i}) for i in (2, 4)]
    batch = only_batch(rt, samples, convert={0: half, (1, "w"): half})
    assert (batch[0].dtype, values(batch)) == ("float16", [[[1], [2]], {"w": [1, 2]}])
    assert values(only_batch(rt, [2, 4], convert=half, collate=np.array)) == [1, 2]
    with pytest.raises(ValueError, match="convert names 'x', but the numeric fields are"):
        only_batch(rt, samples, convert={"x": half})


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (np.ones(2), np.ones(3), r"sample 3 has shape \(3,\) .*sample 2 has shape \(2,\)"),
        (torch.ones(2), torch.ones(2).double(), "sample 3 has .*float64, but sample 2 has .*float32"),
        (np.float32(1), np.int8(1), "sample 3 has .*int8, but sample 2 has .*float32"),
        ([1, 2], [1], r"sample 3 has shape \(1,\) .*sample 2 has shape \(2,\).*pass collate="),
        ([1, 2], [], "sample 3 has a list of 0"),
        ([[1], [2]], [[1], [2, 3]], "lists of uneven length"),
        (1, None, "sample 3 has NoneType None, but sample 2 has int 1"),
        (None, 1, "sample 3 has int 1, but sample 2 has NoneType None"),
        (1, "1", "sample 3 has str '1'"),
        ({"a": 1}, {"b": 1}, r"sample 3 has the fields \['b'\], but sample 2 has the fields \['a'\]"),
        ((1, 2), (1, 2, 3), "sample 3 has a tuple of 3, but sample 2 has a tuple of 2"),
    ],
)
def test_a_mismatch_names_the_field_and_both_values(rt, usual, odd, message):
    batches = iter(at.DataLoader(rt, [{"x": usual}] * 3 + [{"x": odd}], 2))
    next(batches)
    with pytest.raises(ValueError, match=f"field 'x'.*{message}"):
        next(batches)


def test_a_collate_may_pad_and_return_anything(rt):
    def collate(samples):
        ids = rt.stack(samples, pad_value=-1)
        return {"ids": ids, "lengths": [len(ids) for ids in samples], "most": torch.tensor(ids.shape[1])}

    batch = only_batch(rt, [[1], [2, 3]], collate=collate)
    assert values(batch) == {"ids": [[1, -1], [2, 3]], "lengths": [1, 2], "most": 2}
    assert batch["ids"].sync_status is at.SyncStatus.NEED_SYNC_DEVICE_TO_HOST


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16"])
def test_tensors_in_a_field_that_comes_as_a_list_stay_tensors(rt, dtype):
    def make(index):
        return {"objects": [{"box": rt.full(2, index, dtype)}], "crops": [[rt.full((), 7, dtype)]] * index}

    batch = only_batch(rt, [make(0), make(1)])
    boxes = [objects[0]["box"] for objects in batch["objects"]]
    tensors = [*boxes, batch["crops"][1][0][0]]
    assert {(type(tensor), tensor.dtype.name) for tensor in tensors} == {(at.Tensor, dtype)}
    assert [values(tensor) for tensor in tensors] == [[0, 0], [1, 1], 7]


# Errors


@pytest.mark.parametrize("concurrency", [0, 1])
@pytest.mark.parametrize("stop", [StopIteration, StopAsyncIteration])
async def test_a_collate_cannot_pass_for_the_end_of_the_epoch(rt, concurrency, stop):
    def collate(_):
        raise stop

    with pytest.raises(RuntimeError) as caught:
        await anext(aiter(at.DataLoader(rt, Plain(4), 2, collate=collate, concurrency=concurrency)))
    assert type(caught.value.__cause__) is stop


@pytest.mark.parametrize("kind", DATASETS + STREAMS)
async def test_a_failing_sample_raises_its_own_error_in_its_place(rt, kind):
    loader, seen = at.DataLoader(rt, kind(40, failing(9, 10, 13)), 4, concurrency=3), []
    with pytest.raises(KeyError) as caught:
        async for batch in loader:
            seen += values(batch)
    assert seen == list(range(8))
    assert (caught.value.args, caught.value.__notes__) == ((9,), ["while loading sample 9"])
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (0, 2)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    what: object


def raise_frozen(what):
    raise FrozenError(what)


@pytest.mark.parametrize("kind", DATASETS + STREAMS)
async def test_an_error_that_takes_no_attributes_is_still_the_one_raised(rt, kind):
    with pytest.raises(FrozenError) as caught:
        await anext(aiter(at.DataLoader(rt, kind(4, raise_frozen), 2)))
    assert (caught.value.what, caught.value.__notes__) == (0, ["while loading sample 0"])


@pytest.mark.parametrize("concurrency", [0, 1])
def test_so_is_one_from_collate(rt, concurrency):
    with pytest.raises(FrozenError) as caught:
        list(at.DataLoader(rt, Plain(4), 2, collate=raise_frozen, concurrency=concurrency))
    assert (caught.value.what, caught.value.__notes__) == ([0, 1], ["while collating the samples [0, 1]"])


@pytest.mark.parametrize("kind", DATASETS)
async def test_on_error_hears_of_each_failure_in_order_and_its_batch_is_shorter(rt, kind):
    seen = []
    source = kind(9, failing(1, 3, 4, 5))
    async for batch in at.DataLoader(rt, source, 3, concurrency=2, on_error=lambda e: seen.append(*e.args)):
        seen.append(values(batch))
    assert seen == [1, [0, 2], 3, 4, 5, [6, 7, 8]]


async def test_on_error_may_raise_to_stop(rt):
    def give_up(error):
        raise OSError("enough") from error

    with pytest.raises(OSError, match="enough"):
        await epoch(at.DataLoader(rt, Plain(9, failing(4)), 3, on_error=give_up))


def test_a_batch_that_fails_only_as_a_whole_names_all_its_indices(rt):
    class Fussy(Plain):
        def __getitems__(self, indices):
            (index,) = indices
            return [index]

    with pytest.raises(ValueError, match=r"while loading the samples \[0, 1\]"):
        list(at.DataLoader(rt, Fussy(3), 2))
    errors = []
    assert values(list(at.DataLoader(rt, Fussy(3), 2, on_error=errors.append))) == [[2]]
    assert len(errors) == 1


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
async def test_the_users_stop_iteration_never_ends_an_epoch_quietly(rt, error):
    def reraise(error):
        raise error

    make = failing(2, error=error)
    loaders = [at.DataLoader(rt, kind(4, make), 1) for kind in DATASETS + STREAMS]
    loaders.append(at.DataLoader(rt, Plain(4, make), 1, on_error=reraise))
    loaders.append(at.DataLoader(rt, Plain(4), 1, collate=lambda samples: make(*samples)))
    loaders.append(at.DataLoader(rt, Stream(4), 1, collate=lambda samples: make(*samples)))
    for loader in loaders:
        with pytest.raises(RuntimeError) as caught:
            await epoch(loader)
        assert isinstance(caught.value.__cause__, error)
        assert loader.state_dict()["batch"] == 2


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
async def test_nor_does_one_from_on_error(rt, error):
    loader = at.DataLoader(rt, Plain(4, failing(2)), 1, on_error=lambda _: failing(0, error=error)(0))
    with pytest.raises(RuntimeError, match="on_error raised Stop"):
        await epoch(loader)
    with pytest.raises(RuntimeError, match="on_error raised Stop"):
        list(loader)


def test_errors_of_collate_and_of_the_sampler_come_in_their_place(rt):
    for options, message in [
        ({"collate": lambda samples: [failing(3)(index) for index in samples]}, r"collating .*\[2, 3\]"),
        ({"sampler": map(failing(3), range(6))}, "3"),
    ]:
        batches = iter(at.DataLoader(rt, Plain(6), 2, **options))
        assert values(next(batches)) == [0, 1]
        with pytest.raises(KeyError, match=message):
            next(batches)
        assert next(batches, None) is None


def test_system_exit_in_a_dataset_reaches_the_caller(rt):
    with pytest.raises(SystemExit):
        list(at.DataLoader(rt, Plain(4, failing(2, error=SystemExit)), 1))


# Resuming


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {"shuffle": True}) for kind in DATASETS]
    + [(kind, {"rank": 1, "world_size": 2}) for kind in STREAMS]
    + [(Plain, {"sampler": range(10, 0, -1), "rank": 1, "world_size": 2})],
)
async def test_every_source_resumes_exactly(rt, kind, options):
    loader, whole, states = at.DataLoader(rt, kind(11), 2, **options), [], []
    async for batch in loader:
        whole.append(values(batch))
        states.append(json.dumps(loader.state_dict()))
    for delivered, state in enumerate(states, 1):
        resumed = at.DataLoader(rt, kind(11), 2, **options)
        resumed.load_state_dict(json.loads(state))
        assert await epoch(resumed) == whole[delivered:]
    assert await epoch(resumed) == await epoch(loader)


def test_resuming_fetches_no_earlier_sample(rt):
    loader = at.DataLoader(rt, Plain(10**12, lambda index: index if index > 10**12 - 3 else 1 / 0), 2)
    loader.load_state_dict(loader.state_dict() | {"batch": 10**12 // 2 - 1})
    iter(loader)  # frameworks do this to see whether they can
    assert [values(batch) for batch in loader] == [[10**12 - 2, 10**12 - 1]]


def test_a_state_knows_the_size_of_both_the_data_and_the_sampler(rt):
    state = at.DataLoader(rt, Plain(9), 2, sampler=range(4)).state_dict()
    with pytest.raises(ValueError, match="samples is 9 there and 8 here"):
        at.DataLoader(rt, Plain(8), 2, sampler=range(4)).load_state_dict(state)
    with pytest.raises(ValueError, match="sampler is {'length': 4} there and {'length': 5} here"):
        at.DataLoader(rt, Plain(9), 2, sampler=range(5)).load_state_dict(state)
