"""NumPy's scalars are plain values, although they have `__dlpack__` since NumPy 2.6."""

import io

import ml_dtypes
import numpy as np
import PIL.Image
import pytest

import aiotensor as at


async def test_a_checkpoint_gives_them_back_as_pythons(rt, tmp_path):
    state = {"loss": np.float32(0.5), "step": np.int64(3), "classes": list(np.array(["cat", "dog"]))}
    await at.save(tmp_path / "run.safetensors", state, rt=rt)
    loaded = await at.load(rt, tmp_path / "run.safetensors")
    assert repr(loaded) == "{'loss': 0.5, 'step': 3, 'classes': ['cat', 'dog']}"


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
async def test_they_keep_their_dtype_as_a_source(rt, kind):
    alone, listed = await rt.tensor(kind(2)).numpy(), await rt.tensor([kind(2), kind(3)]).numpy()
    assert (alone.dtype, alone.shape, alone.item()) == (kind, (), 2)
    assert (listed.dtype, listed.tolist()) == (kind, [2, 3])


@pytest.mark.parametrize("scalar", [np.str_("cat"), np.datetime64(1, "s")])
def test_one_that_is_no_number_is_refused_for_its_dtype(rt, scalar):
    with pytest.raises(TypeError, match="dtype"):
        rt.tensor(scalar)


async def test_an_image_may_be_numpys_bytes(rt):
    file = io.BytesIO()
    PIL.Image.new("RGB", (4, 4), (255, 0, 255)).save(file, "PNG")
    ours, theirs = [
        await rt.stack([kind(file.getvalue())], convert=at.Image(4)).numpy() for kind in (np.bytes_, bytes)
    ]
    assert ours.any() and (ours == theirs).all()
