"""rt.run with the arrays of PyTorch and JAX."""

import asyncio
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import aiotensor as at

jax.config.update("jax_platforms", "cpu")

both_sides = pytest.mark.parametrize("on_device", [False, True])
GRID = np.arange(24, dtype="float32").reshape(4, 6)


@both_sides
async def test_torch_reads_and_writes_views_in_place(rt, on_device):
    t = rt.tensor(GRID, torch.bfloat16, on_device=on_device)

    def step(column, rest):
        column.copy_(rest.amax(0))
        return column.dtype, column.stride(), rest.stride()

    described = await rt.run(step, t[:, 0], t[:, 1:].T, writes=[t[:, 0]], framework="torch")
    assert described == (torch.bfloat16, (6,), (1, 6))
    assert_array_equal((await t.numpy()).astype("float32"), GRID[:, [5, 1, 2, 3, 4, 5]])


def test_a_models_output_can_be_wrapped_with_its_strides(rt):
    hidden = rt.run(torch.nn.Identity(), rt.tensor(GRID), framework="torch").wait(30).clone()
    first = rt.wrap(hidden[:, 0])
    assert torch.from_dlpack(first).data_ptr() == hidden.data_ptr()
    assert_array_equal(rt.tensor(first, on_device=True).numpy().wait(30), GRID[:, 0])


@both_sides
async def test_jax_takes_any_view(rt, on_device):
    t, frozen = rt.tensor(GRID, on_device=on_device), rt.wrap(bytes([1, 2]))
    arrays = await rt.run(lambda *xs: [x + 0 for x in xs], t, t[1:], t[:, ::2], t.T, frozen, framework="jax")
    for array, expected in zip(arrays, [GRID, GRID[1:], GRID[:, ::2], GRID.T, [1, 2]], strict=True):
        assert isinstance(array, jax.Array)
        assert_array_equal(array, expected)


@jax.jit
def slow_sum(x):
    # The input is read last, long after the call has returned.
    delay = jax.lax.fori_loop(0, 8, lambda _, m: jnp.tanh(m @ m), jnp.full((256, 256), x[0]))
    return (x * jnp.minimum(delay[0, 0] + 9, 1)).sum()


@pytest.mark.parametrize("is_returned", [True, False])
async def test_a_later_write_waits_for_what_jax_has_dispatched(rt, is_returned):
    t, results = rt.full(1 << 16, 1), []

    def step(x):
        results.append(slow_sum(x))
        return results[0] if is_returned else None

    ran = rt.run(step, t, framework="jax")
    t.fill(7)
    await ran
    assert results[0].is_ready() and results[0] == 1 << 16
    t.free()
    async with asyncio.timeout(30):  # JAX's thread lets go of its input some time after the result is ready
        while rt.stats().host.in_use:
            gc.collect()
            await asyncio.sleep(0)


def test_jax_cannot_write_a_tensor(rt):
    t = rt.full(1 << 10, 1)
    with pytest.raises(ValueError, match="copy_from"):
        rt.run(pytest.fail, t, writes=t[:2], framework="jax")
    assert t.copy_from(rt.run(jnp.negative, t, framework="jax").wait(30)).wait(30).numpy().wait(30)[0] == -1


@both_sides
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
async def test_an_argument_that_torch_changes_unasked_fails_until_it_is_overwritten(rt, on_device, mode):
    rows, other, gate = rt.tensor(-GRID, on_device=on_device), rt.zeros(1), rt.event()
    await rows.to_host()
    changing = rt.run(mode()(lambda _, x: x[1:].relu_().sum()), other, rows[1], framework="torch", after=gate)
    beside = rows[1].numpy(after=(second := rt.event()))
    gate.set_result()
    with pytest.raises(RuntimeError, match=r"changed tensor \d+ in place, but it is not in writes="):
        await changing
    second.set_result()
    for read in beside, rows[1].numpy():
        with pytest.raises(at.DependencyError):
            await read
    assert_array_equal(await rows[2:].numpy(), -GRID[2:])
    assert await other.numpy() == 0
    rows[1] = 5
    assert (await rows[1].numpy() == 5).all()


async def test_a_later_overwrite_outlasts_such_a_failure_and_a_new_shape_is_no_write(rt):
    t, gate = rt.full(2, -1), rt.event()
    changing = rt.run(torch.relu_, t, framework="torch", after=gate)
    t.fill(3)
    gate.set_result()
    with pytest.raises(RuntimeError, match="in place"):
        await changing
    assert await rt.run(lambda x: x.unsqueeze_(0).tolist(), t, framework="torch") == [[3, 3]]
