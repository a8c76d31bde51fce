"""`into=`, `slices=`, `dtype=` and `framework=` give what indexing and `astype` give, from every format."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest

import aiotensor as at
from aiotensor import trees
from aiotensor.dtypes import as_dtype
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
    loaded = await at.load(rt, path, into={"model": model})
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
    with pytest.raises(ValueError, match="6 things do not match") as caught:
        await at.load(rt, path, into=into, slices={"gone": 0, "weight": np.s_[5], "x": np.s_[:2]})
    caught.match(r"into\['wieght'\]: none .* did you mean 'weight'")
    caught.match(r"into\['bias'\] has shape \(4,\), but the stored 'bias' has \(3,\)")
    caught.match(r"into\['x'\] has shape \(4,\), but the slice of 'x' has \(2,\)")
    caught.match(r"into has no place for 'weight'")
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
        (ValueError, r"is set\(\), but the file has an array", set()),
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


@pytest.mark.parametrize(
    ("value", "stored", "wanted", "fits"),
    [
        *[
            (0.75, "f4", "i1", False),
            (3, "f4", "i1", True),
            (np.nan, "f2", "i8", False),
            (2, "u1", "?", False),
        ],
        *[
            (2**40, "i8", "i4", False),
            (-1, "i8", "u8", False),
            (2**63, "u8", "i8", False),
            (-5, "i8", "i1", True),
        ],
        *[(1e5, "f4", "f2", False), (1e5, "i4", "f2", False), (1e5, "bfloat16", "f2", False)],
        *[(0.1, "f8", "f2", True), (-np.inf, "f4", "f2", True), (np.nan, "f4", "f2", True)],
        *[(np.inf, "f4", "float8_e4m3fn", False)],
    ],
)
async def test_a_value_that_does_not_fit_is_refused_before_any_write(rt, value, stored, wanted, fits):
    stored, wanted = (as_dtype("test", name) for name in (stored, wanted))
    data = await at.dumps({"first": np.ones(3), "w": np.array([1, value], stored)})
    into = {"first": np.zeros(3), "w": np.zeros(2, wanted)}
    if fits:
        await at.loads(rt, data, into=into)
        assert plain(into["w"]) == plain(np.array([1, value], stored).astype(wanted))
        return
    with pytest.raises(ValueError, match=f"'w' of the data has the value .*does not fit in {wanted}"):
        await at.loads(rt, data, into=into)
    assert not into["first"].any()


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
async def test_dtype_refuses_an_overflow_in_any_layout(rt, tmp_path, write, order):
    write(tmp_path / "a.npz", w=np.array([[1, 2], [3, 1e5]], ">f4", order=order))
    for options in ({"dtype": "float16"}, {"into": {"w": np.zeros((2, 2), "f2")}}):
        with pytest.raises(ValueError, match="100000, which does not fit in float16"):
            await at.load(rt, tmp_path / "a.npz", **options)
    assert not options["into"]["w"].any()


# strict


def layers(count):
    return {f"{index}.weight": np.full(2, index + 1.0) for index in range(count)}


def zeros(tree):
    return trees.map_leaves(tree, np.ndarray, np.zeros_like)


RUN = {"model": layers(2), "ema": [numbers(1), numbers(2)], "options": {"lr": 0.1, "state": {0: numbers(1)}}}


@pytest.mark.parametrize(
    ("into", "message"),
    [
        ({"model": layers(1)}, r"into\['model'\] has no place for 'model.1.weight'"),
        ({"model": layers(3)}, r"into\['model'\]\['2.weight'\]: none of"),
        ({"model": layers(2), "ema": [numbers(1)]}, r"into\['ema'\] has no place for 'ema.1'"),
        ({"model": layers(2), "options": {"lr": 0.2}}, r"\['lr'\] is 0.2, but the file has 0.1"),
        ({"model": layers(2), "options": {"state": {}}}, r"\['state'\] is {}, but the file has"),
        ({"model": layers(2), "step": 1}, "is 1, but the file has nothing"),
    ],
)
async def test_strict_refuses_what_would_be_dropped(rt, into, message):
    data, into = await at.dumps(RUN), zeros(into)
    with pytest.raises(ValueError, match=message):
        await at.loads(rt, data, into=into)
    assert not into["model"]["0.weight"].any()
    assert plain(await at.loads(rt, data, into=into, strict=False)) == plain(RUN)
    assert into["model"]["0.weight"].all()


async def test_strict_reaches_into_a_file_of_dotted_names(rt):
    data = await at.dumps({"model.0.weight": np.ones(2), "model.1.weight": np.ones(2), "other": np.ones(1)})
    with pytest.raises(ValueError, match=r"into\['model'\] has no place for 'model.1.weight', which"):
        await at.loads(rt, data, into={"model": layers(1)})
    assert "other" in await at.loads(rt, data, into={"model": layers(2)})
    with pytest.raises(ValueError, match="none of the 3 tensors"):
        await at.loads(rt, data, into=layers(2), strict=False)


async def test_names_narrows_strict_and_may_name_subtrees(rt):
    data, into = await at.dumps(RUN), {"model": zeros(layers(1)) | {"new": np.zeros(1)}}
    loaded = await at.loads(rt, data, into=into, names=["model.0.weight", "ema", "options.lr"])
    assert plain(loaded) == plain({"model.0.weight": np.ones(2), "ema": RUN["ema"], "options.lr": 0.1})
    assert loaded["model.0.weight"] is into["model"]["0.weight"]


async def test_ties_must_agree(rt):
    tied = np.zeros(2)
    with pytest.raises(ValueError, match="different values for '0.weight' and '1.weight'"):
        await at.loads(rt, await at.dumps(layers(2)), into=dict.fromkeys(layers(2), tied))
    assert not tied.any()
    await at.loads(rt, await at.dumps({"a": np.ones(2), "b": np.ones(2)}), into={"a": tied, "b": tied})
    assert tied.all()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
async def test_the_prefixes_of_wrappers_do_not_count(rt, prefix):
    bare = {"weight": np.ones(1), "module.weight": np.full(1, 2.0)}  # it has a child of that name
    wrapped = {prefix + name: array for name, array in bare.items()}
    for saved, own in [(bare, wrapped), (wrapped, bare)]:
        await at.loads(rt, await at.dumps(saved), into=(into := zeros(own)))
        assert plain(into) == plain(own)


# like= and mapped=


async def test_like_gives_the_classes_of_containers(rt):
    Moments = collections.namedtuple("Moments", "count mean")
    tree = collections.OrderedDict(state=(Moments(3, numbers(2)), collections.Counter([5, 5])))
    data = await at.dumps(tree)
    assert repr(await at.loads(rt, data, like=zeros(tree))) == repr(tree)
    assert type((await at.loads(rt, data))["state"][1]) is collections.Counter
    other = {"state": (collections.namedtuple("Other", "count mean more")(0, numbers(3), 0),)}
    with pytest.raises(ValueError, match=r"(?s)like\['state'\]\[0\] has the fields.*has shape \(3,\)"):
        await at.loads(rt, data, like=other)


async def test_mapped_tensors_are_read_only_and_take_no_memory(limited, tmp_path):
    rt, tree = limited(0), {"w": numbers(30, 40), "n": [numbers(3, dtype="i1"), np.zeros((0, 2))]}
    await at.save(tmp_path, tree, max_shard_size=100)
    loaded = await at.load(rt, tmp_path, mapped=True)
    part = await at.load(rt, tmp_path, mapped=True, slices={"w": np.s_[3:, ::2]}, framework="numpy")
    assert Path("/proc/self/maps").read_text().count(f"{tmp_path}/model-") == 4
    await at.save(tmp_path, 1)
    assert plain(loaded) == plain(tree) and plain(part["w"]) == plain(tree["w"][3:, ::2])
    assert not part["w"].flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        loaded["w"].fill(0)


async def test_what_cannot_be_mapped_is_refused(rt, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=numbers(2))
    np.save(tmp_path / "a.npy", numbers(2))
    for name, options, cause in [
        ("a.npz", {}, "is compressed"),
        ("a.npy", {"dtype": "f2"}, "converted from float32 to float16"),
        ("a.npy", {"on_device": True}, "on the host"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await at.load(rt, tmp_path / name, mapped=True, **options)


# Slices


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
    options = {"slices": slices, "into": into, "strict": False}
    loaded = await (
        at.loads(rt, path.read_bytes(), **options) if format == "bytes" else at.load(rt, path, **options)
    )
    for name, array in expected.items():
        assert into[name] is None or loaded[name] is into[name]
        assert plain(loaded[name]) == plain(array.astype(loaded[name].dtype)), name


async def test_columns_of_long_rows_are_read_row_by_row(rt, tmp_path):
    np.save(tmp_path / "a.npy", cube := numbers(2, 3, 50_000))
    for key in (np.s_[..., 7:1000], np.s_[:, 1:, 20_000:]):
        for dtype in ("f4", "f8"):
            loaded = await at.load(rt, tmp_path / "a.npy", slices={"": key}, dtype=dtype)
            assert plain(loaded) == plain(cube[key].astype(dtype))


async def test_a_large_slice_with_steps_is_converted(rt, path):
    matrix = numbers(600, 1000)
    await at.save(path, {"whole": matrix, "part": matrix + 1})
    loaded = await at.load(
        rt, path, slices={"part": np.s_[::2, 3:]}, into={"part": np.zeros((300, 997))}, strict=False
    )
    assert plain(loaded) == plain({"whole": matrix, "part": matrix[::2, 3:].astype("f8") + 1})


async def test_a_part_that_is_given_for_the_whole_is_told_to_nest(rt):
    with pytest.raises(ValueError, match=r"no place for 'model.0.weight'.*shape of the saved tree"):
        await at.loads(rt, await at.dumps(RUN), into=zeros(layers(2)), names=["model"])
