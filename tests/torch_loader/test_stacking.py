"""Small tensors are stacked as they arrive, and a batch with an odd sample is made in the usual way."""

import numpy as np
import pytest
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import DataLoader
from tests.torch_loader import oracle

ROWS = torch.arange(60.0).view(10, 2, 3)
USUAL = {
    "bare": lambda row: ROWS[row],
    "dict": lambda row: {"x": ROWS[row].bfloat16(), "y": ROWS[row, 0, 0], "name": str(row), "n": row},
    "tuple": lambda row: (ROWS[row], np.int16(row), str(row), ROWS[row] > 20, 0.5),
}
ODD = {
    "strided": lambda x: x.T.contiguous().T,
    "lazily negated": lambda x: torch.complex(x, -x).conj().imag,
    "parameter": torch.nn.Parameter,
    "with a gradient": lambda x: x.clone().requires_grad_(),
    "wider": torch.Tensor.double,
    "of the same width": torch.Tensor.int,
}


class Made(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return self.make(row)


def with_odd(odd, at_row):
    return Made(
        lambda row: {"n": row, "x": odd(ROWS[row]) if row == at_row else ROWS[row], "y": ROWS[row, 0]}
    )


def ours(dataset, **options):
    with at.Runtime("cpu") as rt:
        return list(at.DataLoader(rt, dataset, 4, framework="torch", **options))


@pytest.mark.parametrize("kind", USUAL)
def test_usual_samples_need_no_second_copy(kind, monkeypatch):
    expected = list(data.DataLoader(dataset := Made(USUAL[kind]), 4))
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        monkeypatch.delattr(torch, "stack")
    oracle.assert_same(list(DataLoader(dataset, 4)), expected)
    for concurrency in (0, 1, 3):
        for batch, theirs in zip(ours(dataset, concurrency=concurrency), expected, strict=True):
            if kind == "tuple":  # its batches are tuples, and their text is a list
                theirs = tuple(list(field) if type(field) is tuple else field for field in theirs)
            oracle.assert_same(batch, theirs)


@pytest.mark.parametrize("at_row", [0, 2, 3])
@pytest.mark.parametrize("odd", ODD)
def test_an_odd_sample_is_batched_as_pytorch_does(odd, at_row):
    dataset = with_odd(ODD[odd], at_row)
    oracle.assert_same(list(DataLoader(dataset, 4)), list(data.DataLoader(dataset, 4)))


def test_keys_may_come_in_another_order():
    dataset = Made(lambda row: dict([("x", ROWS[row]), ("y", -ROWS[row])][:: 1 if row % 3 else -1]))
    for batches in (ours(dataset), list(DataLoader(dataset, 4))):
        assert torch.equal(torch.cat([batch["x"] for batch in batches]), ROWS)


@pytest.mark.parametrize("odd", [torch.t_copy, torch.flatten, torch.Tensor.int])
def test_a_sample_of_another_shape_or_dtype_is_named(odd):
    with pytest.raises(ValueError, match="in field 'x', sample 2 has"):
        ours(with_odd(odd, 2))


@pytest.mark.parametrize("at_row", [0, 2, 3])
def test_a_sample_that_fails_is_left_out(at_row):
    first = ours(with_odd(lambda x: 1 / 0, at_row), on_error=lambda error: None)[0]
    kept = [row for row in range(4) if row != at_row]
    assert first["n"].tolist() == kept and torch.equal(first["x"], ROWS[kept])


@pytest.mark.parametrize(("kind", "sample"), [(torch.Tensor, "dict"), (dict, "dict"), (tuple, "tuple")])
def test_a_function_that_is_registered_with_default_collate_is_called(kind, sample, monkeypatch):
    functions = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(functions, kind, lambda batch, collate_fn_map: len(batch))
    dataset = Made(USUAL[sample])
    oracle.assert_same(list(DataLoader(dataset, 4)), list(data.DataLoader(dataset, 4)))
