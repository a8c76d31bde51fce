"""`into=`, `slices=`, `dtype=` and `framework=` give what indexing and `astype` give, from every format."""

import random

import numpy as np
import pytest

import aiotensor as at
from aiotensor.files import decoding, transfer

from .arrays import Foreign, numbers, plain


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


async def test_into_fills_in_place_and_the_whole_tree_is_returned(rt, path):
    saved = {"model": {"w": numbers(3, 4), "b": numbers(4), "n": numbers()}, "optimizer": [numbers(5), 7]}
    await at.save(path, saved)
    model = {
        "w": np.zeros((3, 4), "f2"),
        "b": rt.empty(4, "int32", on_device=True),
        "n": Foreign(np.zeros(())),
    }
    loaded = await at.load(rt, path, into={"model": model, "ignored": 1})
    assert all(loaded["model"][name] is model[name] for name in model)
    expected = [
        saved["model"][name].astype(dtype) for name, dtype in zip("wbn", ("f2", "i4", "f8"), strict=True)
    ]
    assert plain([model["w"], model["b"], model["n"].array]) == plain(expected)
    assert plain(loaded["optimizer"]) == plain(saved["optimizer"])


async def test_into_takes_no_memory(limited, path):
    await at.save(path, {"a.b": numbers(1000, 100)})
    into = {"a": {"b": np.zeros((100, 1000)).T}}
    assert (await at.load(limited(0), path, into=into))["a.b"] is into["a"]["b"]
    np.testing.assert_array_equal(into["a"]["b"], numbers(1000, 100))


@pytest.mark.parametrize("on_device", [False, True])
async def test_strided_tensors_save_and_load_in_a_pool_that_is_full(limited, path, on_device):
    values = numbers(64, 64)
    rt = limited(values.nbytes, memory_timeout=5)
    tensor = await rt.tensor(values, on_device=on_device)
    await at.save(path, {"left": tensor[:, :32], "right": tensor[:, 32:].T})
    assert await at.dumps({"left": values[:, :32], "right": values[:, 32:].T}) == path.read_bytes()
    assert await at.dumps({"left": tensor[:, :32], "right": tensor[:, 32:].T}) == path.read_bytes()
    await at.load(rt, path, into={"left": tensor[:, 1::2], "right": tensor[:, ::2].T})
    assert plain([tensor[:, 1::2], tensor[:, ::2]]) == plain([values[:, :32], values[:, 32:]])


async def test_every_wrong_name_and_shape_is_reported_at_once_and_nothing_is_touched(rt, path):
    await at.save(path, {"good": numbers(2), "weight": numbers(2, 3), "bias": numbers(3), "x": numbers(4)})
    into = {"good": np.zeros(2), "wieght": np.zeros((2, 3)), "bias": np.zeros(4), "x": np.zeros(4)}
    with pytest.raises(ValueError, match="5 names or shapes do not match") as caught:
        await at.load(rt, path, into=into, slices={"gone": 0, "weight": np.s_[5], "x": np.s_[:2]})
    caught.match(r"into\['wieght'\]: none .* did you mean 'weight'")
    caught.match(r"into\['bias'\] has shape \(4,\), but the stored 'bias' has \(3,\)")
    caught.match(r"into\['x'\] has shape \(4,\), but the slice of 'x' has \(2,\)")
    caught.match(r"slices: none .* 'gone'")
    caught.match(r"slices\['weight'\] is no index into shape \(2, 3\)")
    assert not any(array.any() for array in into.values())
    assert rt.stats().host.peak == 0


async def test_one_name_of_a_tie_is_enough(rt, path):
    weight = numbers(4)
    await at.save(path, {"in": weight})
    tied = np.zeros(4, "f4")
    await at.load(rt, path, into={"out": tied[:], "in": tied})
    assert plain(tied) == plain(weight)

    await at.save(path, {"in": weight, "out": weight})
    first, second, only = (np.zeros(4, "f4") for _ in range(3))
    await at.load(rt, path, into={"in": first, "out": second})
    assert (await at.load(rt, path, into={"out": only}))["in"] is only
    assert plain([first, second, only]) == plain([weight] * 3)


async def test_names_limits_what_goes_into(rt, path):
    await at.save(path, {"a": numbers(2), "b": numbers(2)})
    into = {"a": np.zeros(2, "f4"), "b": np.zeros(2, "f4")}
    assert list(await at.load(rt, path, into=into, names=["b"])) == ["b"]
    assert plain(into) == plain({"a": np.zeros(2, "f4"), "b": numbers(2)})


async def test_what_cannot_be_filled_is_refused(make_runtime, path):
    rt, frozen = make_runtime(), np.frombuffer(bytes(16))
    await at.save(path, [numbers(2), numbers(2)])
    good = np.zeros(2)
    for error, message, leaf in [
        (TypeError, "is read-only", frozen),
        (TypeError, "is read-only", rt.wrap(frozen)),
        (TypeError, "is broadcast", np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,))),
        (TypeError, "is a set", set()),
        (ValueError, "is another runtime's", make_runtime().empty(2)),
    ]:
        with pytest.raises(error, match=rf"load: into\[1\] {message}"):
            await at.load(rt, path, into=[good, leaf])
    assert not good.any()
    for error, message, options in [
        (TypeError, "must be one; got int8", {"dtype": "int8"}),
        (TypeError, "slices must be like", {"slices": np.s_[:1]}),
        (TypeError, "into must be an array", {"into": "model"}),
        (ValueError, "framework must be one of", {"framework": "pt"}),
        (ValueError, "steps must be positive", {"slices": {"0": np.s_[::-1]}}),
        (ValueError, "only integers, slices", {"slices": {"0": [0, 1]}}),
        (ValueError, "no index into", {"slices": {"0": np.s_[0.5:]}}),
    ]:
        with pytest.raises(error, match=message):
            await at.load(rt, path, **options)


async def test_dtype_converts_only_floating_tensors(rt, path):
    tree = {"w": numbers(300, 300), "half": numbers(3, dtype="f2"), "steps": numbers(2, dtype="i8")}
    await at.save(path, tree)
    loaded = await at.load(rt, path, dtype="bfloat16", framework="numpy", on_device=True)
    assert all(type(array) is np.ndarray and array.flags.writeable for array in loaded.values())
    assert plain(loaded) == plain(tree | {name: tree[name].astype("bfloat16") for name in ("w", "half")})


async def test_a_slice_takes_memory_only_for_itself(limited, path):
    matrix = numbers(1024, 2048)
    await at.save(path, {"rows": matrix, "columns": matrix + 1})
    slices = {"rows": np.s_[256:512], "columns": np.s_[:, 512:1024]}
    loaded = await at.load(limited(matrix.nbytes // 2), path, slices=slices)
    assert plain(loaded) == plain({"rows": matrix[256:512], "columns": matrix[:, 512:1024] + 1})


def random_key(rng, shape):
    def part(extent):
        start = rng.randrange(extent)
        return rng.choice([start, -1, np.s_[:], np.s_[start : start + rng.randrange(9)], np.s_[start::3]])

    parts = [part(extent) for extent in shape]
    cut = rng.randrange(len(parts) + 1)
    return rng.choice([tuple(parts), tuple(parts[:cut]), (..., *parts[cut:]), (None, *parts)])


def random_target(rng, rt, shape):
    dtype = rng.choice(["f4", "f8", "i2"])
    on_device = rng.random() < 0.5
    spaced, backwards = (np.s_[::2],) * len(shape), (np.s_[::-1],) * len(shape)
    return rng.choice(
        [
            lambda: None,
            lambda: np.zeros(shape, dtype),
            lambda: np.zeros(shape, ">" + dtype),
            lambda: np.zeros(shape[::-1], dtype).T,
            lambda: np.zeros([2 * extent for extent in shape], dtype)[(*spaced, ...)],
            lambda: np.zeros(shape, dtype)[(*backwards, ...)],
            lambda: rt.zeros(shape, dtype, on_device=on_device),
            lambda: rt.zeros(shape[::-1], dtype, on_device=on_device).T,
            lambda: rt.zeros([2 * extent for extent in shape], dtype, on_device=on_device)[(*spaced, ...)],
        ]
    )()


@pytest.mark.parametrize("format", ["safetensors", "bytes", "stored", "deflated"])
async def test_random_slices_into_random_targets(rt, tmp_path, monkeypatch, format):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 200)
    monkeypatch.setattr(decoding, "_TILE_BYTES", 256)
    monkeypatch.setattr(decoding, "_LEAST_READ", 16)
    rng, path = random.Random(format), tmp_path / "checkpoint"
    arrays = {}
    for index in range(60):
        shape = [rng.randint(1, 7) for _ in range(rng.randrange(5))]
        arrays[f"t{index}"] = numbers(*shape, dtype=rng.choice(["<f4", ">f8", "i1"])).copy(rng.choice("CF"))
    with open(path, "wb") as file:
        if format in ("stored", "deflated"):
            (np.savez if format == "stored" else np.savez_compressed)(file, **arrays)
        else:
            file.write(await at.dumps(arrays))
    slices = {name: random_key(rng, array.shape) for name, array in arrays.items() if rng.random() < 0.8}
    expected = {name: np.asarray(array[slices.get(name, ...)]) for name, array in arrays.items()}
    into = {name: random_target(rng, rt, array.shape) for name, array in expected.items()}
    if format == "bytes":
        loaded = await at.loads(rt, path.read_bytes(), slices=slices, into=into)
    else:
        loaded = await at.load(rt, path, slices=slices, into=into)
    for name, array in expected.items():
        assert into[name] is None or loaded[name] is into[name]
        assert plain(loaded[name]) == plain(array.astype(loaded[name].dtype)), name


async def test_a_large_slice_with_steps_is_converted(rt, path):
    matrix = numbers(600, 1000)
    await at.save(path, {"whole": matrix, "part": matrix + 1})
    loaded = await at.load(rt, path, slices={"part": np.s_[::2, 3:]}, into={"part": np.zeros((300, 997))})
    assert plain(loaded) == plain({"whole": matrix, "part": matrix[::2, 3:].astype("f8") + 1})
