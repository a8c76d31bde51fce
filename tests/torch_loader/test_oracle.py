"""Changing the import changes no batch, and no draw from a generator."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from torch.utils import data

from aiotensor.torch import DataLoader
from tests.torch_loader import oracle
from tests.torch_loader.oracle import DATASETS, ORDERS, assert_as_pytorch, assert_same, forking

STREAMS = ("stream",)


def check_random_case(seed, workers, method="fork", datasets=DATASETS, orders=ORDERS):
    choose = random.Random(seed).choice
    dataset, order = choose(list(datasets)), choose(list(orders))
    options = {"collate_fn": choose([None, None, None, oracle.as_given, oracle.around_default])}
    if dataset in STREAMS:
        order = "sequential"
    if order != "batch sampler":
        options["batch_size"] = choose([None, 1, 4, 4, 5, 23, 30])
        options["drop_last"] = options["batch_size"] is not None and choose([False, True])
    if workers:
        options |= {
            "num_workers": workers,
            "multiprocessing_context": method,
            "prefetch_factor": choose([None, 1, 3]),
            "persistent_workers": choose([False, True]),
            "worker_init_fn": choose([None, None, oracle.reseed]),
        }
    # When a worker's stream ends, how far PyTorch reads the others' ahead is a matter of timing.
    is_racy = dataset in STREAMS and options.get("persistent_workers")
    try:
        assert_as_pytorch(
            lambda: {"dataset": DATASETS[dataset](), **ORDERS[order](), **options},
            stops=(None, None if is_racy else 2, None),
        )
    except Exception as error:
        error.add_note(f"{dataset}, {order}, {options}")
        raise


@pytest.mark.parametrize("order", ORDERS)
def test_without_workers(order):
    for seed in range(5):
        check_random_case(f"{order} {seed}", 0, orders=[order])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dataset", ["tensors", "nested tensors"])
def test_natively(dataset, order):
    options = {} if order == "batch sampler" else {"batch_size": 5}
    assert_as_pytorch(lambda: {"dataset": DATASETS[dataset](), **ORDERS[order](), **options})


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [20, 23])
@pytest.mark.parametrize("stop", [4, 5])
def test_a_shuffling_generator_makes_its_last_draw_at_the_same_moment(length, drop_last, stop):
    options = {"dataset": oracle.tensors(length), "batch_size": 5, "drop_last": drop_last}
    assert_as_pytorch(lambda: options | ORDERS["generator"](), stops=(stop, None))


@pytest.mark.parametrize(
    ("dataset", "order", "persistent"),
    [
        ("augmented", "lazy", True),
        ("augmented", "shuffle", False),
        ("nested tensors", "generator", True),
        ("tensors", "lazy", True),
        ("stream", "sequential", True),
    ],
)
def test_with_workers(dataset, order, persistent):
    options = forking(2, batch_size=3, persistent_workers=persistent)
    stops = (None, None) if dataset == "stream" else (2, None)
    assert_as_pytorch(lambda: {"dataset": DATASETS[dataset](), **ORDERS[order](), **options}, stops=stops)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(36))
def test_the_sweep_with_workers(seed):
    check_random_case(seed, 1 + seed % 3, datasets=[list(DATASETS)[seed % len(DATASETS)]])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    options = {"batch_size": 4, "num_workers": 2, "persistent_workers": True, "worker_init_fn": oracle.reseed}

    def train(kind, context):
        given = {"dataset": oracle.Augmented(), "shuffle": True, "multiprocessing_context": context}
        return oracle.train(kind, lambda: options | given)

    # PyTorch's batches do not depend on the method, and each new interpreter takes seconds to import it.
    assert_same(train(DataLoader, method), train(data.DataLoader, "fork"))


def test_getitems_may_take_keys_that_are_no_list():
    class Sliced(oracle.Numbers):
        def __getitems__(self, keys):
            return list(range(self.length))[keys]

    assert_as_pytorch(lambda: {"dataset": Sliced(), "batch_sampler": [slice(3), slice(5, 9)]})


def test_a_collate_that_stops_ends_only_its_own_workers_stream():
    def collate(samples):
        return next(item for item, _ in samples if item >= 100)

    options = forking(2, dataset=oracle.Stream(), batch_size=2, collate_fn=collate)
    assert_as_pytorch(lambda: options, stops=[None])


def test_it_has_every_argument_and_attribute():
    ours, theirs = (inspect.signature(kind.__init__).parameters for kind in (DataLoader, data.DataLoader))
    spelled = [[(p.name, p.kind, p.default) for p in found.values()] for found in (ours, theirs)]
    added = ["runtime", "convert"] if torch.__version__ >= "2.6" else ["in_order", "runtime", "convert"]
    assert spelled[0][: -len(added)] == spelled[1] and list(ours)[-len(added) :] == added
    loader, original = (kind(range(10), 3, shuffle=True) for kind in (DataLoader, data.DataLoader))
    assert isinstance(loader, data.DataLoader) and len(loader) == len(iter(loader)) == 4
    for name, value in vars(original).items():
        assert type(getattr(loader, name)) is type(value)
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 4


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 1},
        {"shuffle": True, "sampler": [1]},
        {"persistent_workers": True},
        {"sampler": [0, 99]},
        {"sampler": [0.5]},
        {"batch_sampler": [[]]},
    ],
    ids=str,
)
def test_bad_arguments_raise_what_pytorch_raises(options):
    def error_of(kind):
        with pytest.raises(Exception) as caught:
            list(kind(oracle.tensors(), **options))
        return caught.type

    assert error_of(DataLoader) is error_of(data.DataLoader)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_loader_can_be_copied_while_it_is_read(duplicate):
    loader = DataLoader(oracle.tensors(), 4)
    batches = iter(loader)
    next(batches)
    assert_same(list(duplicate(loader)), list(data.DataLoader(oracle.tensors(), 4)))


def test_a_stream_that_outruns_its_length_is_warned_of():
    class Short(oracle.Stream):
        def __len__(self):
            return 2

    loader = DataLoader(Short())
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="reported to be 2"):
        list(loader)


def test_the_profiler_sees_the_wait():
    with torch.autograd.profiler.profile() as profile:
        next(iter(DataLoader(range(4))))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events)
