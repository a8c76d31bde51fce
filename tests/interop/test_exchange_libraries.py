"""PyTorch and JAX, in and out."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import aiotensor as at
from aiotensor.dtypes import DLPACK_ELEMENTS

jax.config.update("jax_platforms", "cpu")

SHAPES = [(2, 3), (), (0, 3)]
TORCH_DTYPES = [dtype for dtype in DLPACK_ELEMENTS if hasattr(torch, dtype.name)]


def sample(dtype, shape):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def values(tensor):
    return tensor.numpy().wait(30).tolist()


def address(tensor):
    return np.asarray(tensor).ctypes.data


def test_torch_has_the_dtypes_that_matter():
    assert {"bool", "uint64", "bfloat16", "float8_e4m3fn", "float8_e5m2"} <= set(map(str, TORCH_DTYPES))


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_dtype_goes_to_torch_and_back_at_one_address(rt, dtype):
    for shape in SHAPES:
        given = sample(dtype, shape)
        tensor = rt.tensor(given).wait()
        theirs = rt.run(lambda array: array, tensor, framework="torch").wait()
        if torch.__version__ >= "2.13" or "float8" not in dtype.name:
            assert torch.from_dlpack(tensor).dtype == theirs.dtype
        assert (theirs.dtype, theirs.shape) == (getattr(torch, dtype.name), shape)
        assert theirs.tolist() == given.tolist()
        back = rt.wrap(theirs)
        assert (back.dtype, back.shape, np.asarray(back).tobytes()) == (dtype, shape, given.tobytes())
        assert address(tensor) == theirs.data_ptr() == address(back) or not given.size


@pytest.mark.parametrize("dtype", DLPACK_ELEMENTS, ids=str)
def test_every_dtype_goes_to_jax_and_back_at_one_address(rt, dtype):
    with jax.enable_x64():
        for shape in SHAPES:
            given = sample(dtype, shape)
            tensor = rt.tensor(given).wait()
            theirs = jnp.from_dlpack(tensor)
            assert (theirs.dtype, theirs.shape, np.asarray(theirs).tobytes()) == (
                dtype,
                shape,
                given.tobytes(),
            )
            back = rt.wrap(theirs)
            assert (back.dtype, back.shape, np.asarray(back).tobytes()) == (dtype, shape, given.tobytes())
            assert address(tensor) == theirs.unsafe_buffer_pointer() == address(back) or not given.size


def test_offset_views(rt):
    tensor = rt.tensor(np.arange(32, dtype="float32")).wait()
    assert torch.from_dlpack(tensor[3:5]).data_ptr() == address(tensor) + 12
    assert jnp.from_dlpack(tensor[16:]).unsafe_buffer_pointer() == address(tensor) + 64
    assert jnp.from_dlpack(tensor[3:5]).tolist() == [3, 4]  # JAX copies what is not aligned to 64 bytes
    theirs = torch.arange(6)
    rt.wrap(theirs[2:4]).clear().wait(30)
    assert theirs.tolist() == [0, 1, 0, 0, 4, 5]


def test_the_slots_of_a_block_reach_jax_without_a_copy(rt):
    tensors = [rt.full(3, value) for value in range(3)]
    at.combine_tensor_list_contiguous(tensors).wait(30)
    for tensor in tensors:
        assert jnp.from_dlpack(tensor, copy=False).unsafe_buffer_pointer() == address(tensor)


def test_a_jax_array_is_never_written(rt):
    theirs = jnp.arange(3)
    tensor = rt.wrap(theirs)
    with pytest.raises(ValueError, match="read-only"):
        tensor.clear()
    assert not np.from_dlpack(tensor).flags.writeable
    assert jnp.from_dlpack(tensor).unsafe_buffer_pointer() == theirs.unsafe_buffer_pointer()


def test_dtypes_of_both_are_taken_wherever_a_dtype_is(rt):
    for dtype in TORCH_DTYPES:
        for theirs in getattr(torch, dtype.name), getattr(jnp, dtype.name):
            made = [
                rt.empty(1, theirs),
                rt.zeros(1, theirs),
                rt.full(1, 1, theirs),
                rt.tensor([1], theirs),
                rt.zeros(1).astype(theirs),
                rt.zeros(4).view(1, theirs),
                at.TensorArray(rt, 1, theirs),
            ]
            assert {each.dtype for each in made} == {dtype}
    for unknown in torch.qint8, torch.complex32, getattr(torch, "float4_e2m1fn_x2", torch.bits8):
        with pytest.raises(TypeError, match="empty: "):
            rt.empty(1, unknown)


def test_tensor_takes_any_strides(rt):
    base = torch.arange(24, dtype=torch.bfloat16).reshape(4, 6)
    for theirs in base.T, base[1:, ::2], base[1].expand(3, 6), base.unfold(1, 3, 1):
        assert values(rt.tensor(theirs, on_device=True)) == theirs.tolist()
    for theirs in base.T, base[1:, ::2], base.unfold(1, 3, 1):
        assert values(rt.wrap(theirs)) == theirs.tolist()
    with pytest.raises(ValueError, match="not C-contiguous"):
        rt.wrap(base[1].expand(3, 6))
    assert values(rt.wrap(base[:1].T)) == base[:1].T.tolist()  # the stride of a lone element does not count


def test_tensors_that_need_a_gradient(rt):
    weight = torch.ones(2, requires_grad=True)
    assert address(rt.wrap(weight)) == weight.data_ptr()
    assert values(rt.tensor(weight * 2)) == [2, 2]
    assert values(rt.full(1, (weight * 3)[0])) == [3]
    assert values(rt.full(1, torch.tensor(3, dtype=torch.bfloat16))) == [3]


@pytest.mark.parametrize("trainable", [False, True])
def test_a_wrap_outlives_the_conversion_of_its_model(rt, trainable):
    memory = np.ones(4, np.float32)
    weight = torch.nn.Parameter(torch.from_numpy(memory), trainable)
    wrapped, alive = rt.wrap(weight), weakref.ref(memory)
    del memory
    weight.data = weight.data.half()  # as model.half() does
    assert alive() is not None
    assert values(wrapped) == [1] * 4
    assert values(rt.tensor([0.0, weight[0]])) == [0, 1]


def test_lazy_conjugation_and_negation_are_not_lost(rt):
    base = torch.tensor([1 + 2j])
    for lazy, expected in (base.conj(), [1 - 2j]), (base.conj().imag, [-2]):
        assert lazy.is_conj() or lazy.is_neg()
        assert values(rt.tensor(lazy)) == expected
        assert values(rt.stack([lazy])) == values(rt.tensor([lazy])) == [expected]
        with pytest.raises(ValueError, match="rt.tensor"):
            rt.wrap(lazy)


def test_lists_of_their_tensors(rt):
    rows = torch.arange(6, dtype=torch.bfloat16, requires_grad=True).reshape(3, 2)
    for given in (
        list(rows),
        [list(row) for row in rows],
        tuple(jnp.arange(6, dtype="bfloat16").reshape(3, 2)),
    ):
        for tensor in rt.tensor(given), rt.stack(given):
            assert (tensor.dtype.name, values(tensor)) == ("bfloat16", rows.tolist())
    assert values(rt.stack([rows[0], rows[1, :1]], pad_value=9)) == [[0, 1], [2, 9]]
    assert values(rt.tensor(list(torch.arange(3)), "int8")) == [0, 1, 2]


def test_their_tensors_as_sources_and_indices(rt):
    tensor = rt.zeros(4, on_device=True)
    tensor.copy_from(torch.tensor([1.0, 2.0]), index=torch.tensor([3, 0]), source_index=jnp.array([1, 0]))
    slots = at.TensorArray(rt, torch.Size([4]), torch.float32)
    slots.append(tensor)
    slots.append(torch.ones(4))
    assert values(slots.stack()) == [[1, 0, 0, 2], [1, 1, 1, 1]]


def test_each_side_keeps_the_other_s_memory_alive(rt):
    owner = np.ones(4)
    alive, gate = weakref.ref(owner), rt.event()
    copied = rt.tensor(rt.wrap(torch.from_numpy(owner)), after=gate)
    del owner
    assert alive() is not None
    gate.set_result()
    theirs = torch.from_dlpack(copied.wait(30))
    assert alive() is None
    copied.free().wait(30)
    rt.zeros(4, "float64").wait()
    rt.close()
    assert theirs.tolist() == [1] * 4


def test_torch_writes_in_a_lease_or_with_mark_written(rt):
    tensor = rt.zeros(2)
    with tensor.on_host(write=True) as array:
        torch.from_dlpack(array).add_(1)
    torch.from_dlpack(tensor.wait(30)).add_(1)
    tensor.mark_written(on_device=False)
    tensor.to_device(keep_host=False)
    assert values(tensor) == [2, 2]


def test_mixing_up_the_two_kinds_of_tensor_says_which_is_which(rt):
    ours = rt.zeros(2).wait(30)
    with pytest.raises(TypeError, match=r"linear: this is an at.Tensor; pass torch.from_dlpack"):
        torch.nn.Linear(2, 2)(ours)
    with pytest.raises(TypeError, match="is a torch.Tensor, not an at.Tensor"):
        ours.assign(torch.zeros(2))
    if torch.__version__ >= "2.13":  # 2.5 takes it for a sequence
        assert torch.as_tensor(ours).tolist() == [0, 0]
