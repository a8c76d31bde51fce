"""What the loader's batches hold for each kind of Python sample."""

import enum

import numpy as np
import pytest
import torch

import aiotensor as at
from tests.data.python_sources import Pair, Plain, only_batch, values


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
    with pytest.raises(ValueError, match="convert names 'x'; .* fields among"):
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
