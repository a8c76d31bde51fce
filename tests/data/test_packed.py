"""Packed: what its rows hold, and that a model sees each document alone."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pytest

import aiotensor as at

PAD = 1


@pytest.fixture
def cpu(make_runtime):
    return make_runtime("cpu")


def documents(seed, count, longest):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 99, rng.integers(0, longest + 1)).tolist() for _ in range(count)]


def with_masked_prompts(lists):
    return [[-100] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in lists]


def whole(rt, packed, **options):
    with at.DataLoader(rt, packed, 1000, framework="numpy", **options) as loader:
        (batch,) = loader
    return batch


def pieces_in(batch):
    """The ids and labels of each piece, after a check of the positions and the padding."""
    found = []
    for row in zip(
        *(np.asarray(batch[name]) for name in ("input_ids", "labels", "position_ids")), strict=True
    ):
        borders = np.flatnonzero(row[2] == 0)[1:]
        for ids, labels, positions in zip(*(np.split(column, borders) for column in row), strict=True):
            assert positions.tolist() == list(range(len(ids)))
            if ids[0] == PAD:
                assert set(ids) == {PAD} and set(labels) == {-100}
            else:
                found.append((ids.tolist(), labels.tolist()))
    return sorted(found)


def pieces_of(lists, length, labels=None):
    return sorted(
        (ids[start : start + length], [-100, *targets[start + 1 : start + length]])
        for ids, targets in zip(lists, labels or lists, strict=True)
        for start in range(0, len(ids), length)
    )


async def test_the_longest_go_first_each_into_the_fullest_row(rt):
    packed = at.Packed([[2, 3], [4, 5, 6], [], [7, 8, 9, 10], [11]], 6, pad=PAD)
    (batch,) = [batch async for batch in at.DataLoader(rt, packed, 2)]
    assert batch.pop("use_cache") is False and list(batch) == list(packed)
    assert {name: (await tensor.numpy()).tolist() for name, tensor in batch.items()} == {
        "input_ids": [[2, 3, 7, 8, 9, 10], [4, 5, 6, 11, PAD, PAD]],
        "labels": [[-100, 3, -100, 8, 9, 10], [-100, 5, 6, -100, -100, -100]],
        "position_ids": [[0, 1, 0, 1, 2, 3], [0, 1, 2, 0, 0, 1]],
    }
    assert repr(packed) == "<Packed: 2 rows of 6 tokens, 83.3% full>" and packed.num_rows == 2


FORMS = {
    "lists": lambda lists: lists,
    "arrays": lambda lists: [np.array(ids, np.int16) for ids in lists],
    "chunks": lambda lists: pa.chunked_array([lists[:7], [], lists[7:]], pa.large_list(pa.int32())),
    "slice": lambda lists: pa.array([[5], *lists])[1:],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [1, 7, 64, 700])
def test_every_token_comes_once(cpu, form, length):
    lists = documents(length, 600 if length == 700 else 40, 30)
    labels = with_masked_prompts(lists)
    ids = FORMS[form](lists)
    assert pieces_in(whole(cpu, at.Packed(ids, length, pad=PAD), shuffle=True)) == pieces_of(lists, length)
    packed = at.Packed(ids, length, labels=FORMS[form](labels), pad=PAD, split=True)
    assert pieces_in(whole(cpu, packed)) == pieces_of(lists, length, labels)


@pytest.mark.parametrize("dtype", ["uint16", ">i4"])
@pytest.mark.parametrize("order", "CF")
def test_documents_of_one_length_may_be_an_array(cpu, dtype, order):
    array = np.arange(2, 32).reshape(10, 3).astype(dtype, order=order)
    assert pieces_in(whole(cpu, at.Packed(array, 7, pad=PAD))) == pieces_of(array.tolist(), 7)


def test_a_dataset_keeps_its_selection(cpu):
    datasets = pytest.importorskip("datasets")
    lists = documents(0, 30, 9)
    dataset = datasets.Dataset.from_dict({"ids": lists}).select([20, 3, 3, 11, 29])
    labels = with_masked_prompts(chosen := list(dataset["ids"]))
    for ids in (at.Table(dataset)["ids"], dataset["ids"]):
        packed = pickle.loads(pickle.dumps(at.Packed(ids, 12, labels=labels, pad=PAD)))
        assert pieces_in(whole(cpu, packed)) == pieces_of(chosen, 12, labels)


def test_a_long_document_with_labels_needs_a_choice(cpu):
    lists = [[2, 3], [4, 5, 6, 7, 8]]
    with pytest.raises(ValueError, match=r"document 1 has 5.*split=True.*split=False"):
        at.Packed(lists, 4, labels=lists)
    packed = at.Packed(lists, 4, labels=lists, pad=PAD, split=False)
    assert pieces_in(whole(cpu, packed)) == pieces_of([[2, 3], [4, 5, 6, 7]], 4)


def test_rows_are_nearly_full():
    sizes = np.random.default_rng(0).lognormal(5, 1, 5000).astype(np.int32)
    lists = pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), np.zeros(sizes.sum(), np.uint8))
    assert sizes.sum() / (at.Packed(lists, 1024).num_rows * 1024) > 0.99


def test_it_may_be_mixed_converted_and_given_more_columns(cpu):
    first, second = documents(0, 30, 20), documents(1, 20, 9)
    packs = [at.Packed(lists, 16, pad=PAD) for lists in (first, second)]
    mix = at.Mix([{**packed, "set": np.full(packed.num_rows, n)} for n, packed in enumerate(packs)])
    with at.DataLoader(
        cpu, mix, len(mix), convert={"labels": at.Convert("int32")}, framework="numpy"
    ) as loader:
        (batch,) = loader
    assert batch["use_cache"] is False and batch["labels"].dtype == np.int32
    assert pieces_in(batch) == pieces_of(first + second, 16)
    assert np.array_equal(batch["input_ids"][batch["set"] == 1], whole(cpu, packs[1])["input_ids"])


def test_a_collate_s_samples_say_that_there_is_no_cache(cpu):
    (samples,) = at.DataLoader(
        cpu, at.Packed([[2, 3], [4]], 2), 2, collate=lambda s: [r["use_cache"] for r in s]
    )
    assert samples == [False, False]


def test_a_file_that_is_truncated_is_an_error(cpu, tmp_path):
    np.save(tmp_path / "ids.npy", np.ones((100, 1000), np.int32))
    packed = at.Packed(tmp_path / "ids.npy", 4000)
    os.truncate(tmp_path / "ids.npy", 200)
    with pytest.raises(at.FormatError, match="truncated"):
        whole(cpu, packed)


@pytest.mark.parametrize(
    ("ids", "options", "kind", "message"),
    [
        ([[2, 3], [4]], {"labels": [[2], [3, 4]]}, ValueError, "document 0 has 2 ids, but 1 labels"),
        ([[2, 3], [4]], {"labels": [[2, 3]]}, ValueError, "2 documents, but labels has 1"),
        ([[2, 3], [4]], {"pad": None}, TypeError, "eos_token_id"),
        ([[2, 3], [4]], {"pad": -1}, ValueError, "a token's id"),
        ([[2, 3], [4]], {"split": "no"}, TypeError, "split must be"),
        ([[2, 3], [0.5]], {}, TypeError, "document 1 of ids has .*float64"),
        ([[2, 3], None], {}, TypeError, "document 1 of ids"),
        (pa.array([[2.0], [3.0, 4.0]]), {}, TypeError, "list of integers"),
        (pa.array([[2], None, [3, 4]]), {}, ValueError, "null in row 1"),
        (pa.array(["some", "text"]), {}, TypeError, "tokenize it first"),
        (np.arange(9), {}, TypeError, "at.Tokens"),
        ({"ids": [[2]]}, {}, TypeError, "is one column"),
        (np.zeros((3, 0), int), {}, ValueError, "no tokens"),
    ],
)
def test_bad_arguments_are_refused(ids, options, kind, message):
    with pytest.raises(kind, match=message):
        at.Packed(ids, 4, **options)


@pytest.mark.torch
@pytest.mark.parametrize("workers", [0, 1])
def test_pytorch_s_loaders_give_the_same_batches(workers):
    import torch

    from aiotensor.torch import ColumnDataset, DataLoader

    lists = documents(0, 30, 20)
    packed = at.Packed(lists, 16, pad=PAD)
    for loader in (
        DataLoader(packed, 100, shuffle=True, num_workers=workers),
        DataLoader(
            packed, 100, num_workers=workers, collate_fn=lambda s: torch.utils.data.default_collate(s)
        ),
        torch.utils.data.DataLoader(ColumnDataset(packed), 100, num_workers=workers),
    ):
        (batch,) = loader
        assert batch["use_cache"] is False and batch["labels"].dtype == torch.int64
        assert pieces_in(batch) == pieces_of(lists, 16)


@pytest.mark.torch
@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_model_gives_a_batch_the_loss_of_its_documents_one_by_one(cpu, kind, has_labels):
    import torch

    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    tokens = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    lists = [ids for ids in documents(0, 14, 20) if len(ids) > 1]
    labels = with_masked_prompts(lists) if has_labels else lists
    counts = [sum(label != -100 for label in targets[1:]) for targets in labels]
    alone = [
        model(torch.tensor([i]), labels=torch.tensor([t])).loss for i, t in zip(lists, labels, strict=True)
    ]
    expected = pytest.approx(np.average(alone, weights=counts), rel=1e-5)

    packed = at.Packed(lists, 48, labels=labels if has_labels else None)
    (batch,) = at.DataLoader(cpu, packed, 100, framework="torch")
    assert model(**batch).loss.item() == expected
    del batch["use_cache"]
    assert model(**batch).loss.item() != expected
