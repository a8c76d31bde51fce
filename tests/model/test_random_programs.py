"""Rule 2 as a whole: random programs give what NumPy gives when it runs them one call at a time."""

import asyncio
import math
import random
from contextlib import contextmanager

import anyio
import numpy as np
import pytest

import aiotensor as at
from tests.ipc.channels import connected

DTYPES = [np.dtype(name) for name in ("uint8", "int16", "uint32", "int64")]


@contextmanager
def refilled(values):
    """A copy of `values`, which gets others as soon as the block has made its call."""
    source = values.copy()
    yield source
    source += 1


class Program:
    def __init__(self, rt, seed, nbytes, longest=0):
        self.rt = rt
        self.random = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.nbytes = nbytes
        self.longest = longest  # axis of a strided view; 0 leaves those out
        self.pairs = [self.new_pair() for _ in range(3)]
        self.gates = []
        self.reads = []
        self.tasks = []

    def coin(self, chance=0.5):
        return self.random.random() < chance

    def new_pair(self):
        model = self.values.integers(0, 256, self.nbytes, np.uint8)
        with refilled(model) as source:
            return self.rt.tensor(source, on_device=self.coin()), model

    def gate(self):
        if self.coin(0.75):
            return None
        self.gates.append(self.rt.event())
        return self.gates[-1]

    def window(self, count=None):
        tensor, model = self.random.choice(self.pairs)
        dtype = self.random.choice([d for d in DTYPES if (count or 0) * d.itemsize <= self.nbytes])
        room = self.nbytes // dtype.itemsize
        count = self.random.randint(0, room) if count is None else count
        start = self.random.randint(0, room - count)
        return tensor.view(count, dtype, start * dtype.itemsize), model.view(dtype)[start : start + count]

    def strided(self, shape=None, like=None):
        """A view with gaps and its axes in any order, cut out of a larger array somewhere in a tensor."""
        tensor, model = self.random.choice(self.pairs)
        if shape is None:
            shape = [self.random.randint(1, self.longest) for _ in range(self.random.randint(1, 3))]
            while math.prod(shape) > self.nbytes // 8:
                shape[shape.index(max(shape))] //= 2
        dtype = like.dtype if like is not None and self.coin() else self.random.choice(DTYPES)
        room = self.nbytes // dtype.itemsize
        order = self.random.sample(range(len(shape)), len(shape))
        whole, key = [shape[axis] for axis in order], []
        for axis, length in enumerate(list(whole)):
            start, step = self.random.choice([(0, 1), (0, 1), (1, 1), (0, 2), (2, 3)])
            if math.prod(whole) // length * (start + length * step) > room:
                start, step = 0, 1
            whole[axis] = start + length * step
            key.append(slice(start, None, step))
        count = math.prod(whole)
        first = self.random.randint(0, room - count)
        pair = tensor.view(whole, dtype, first * dtype.itemsize), model.view(dtype)[first : first + count]
        return [each.reshape(whole)[tuple(key)].transpose(np.argsort(order)) for each in pair]

    def any_view(self):
        return self.strided() if self.longest and self.coin() else self.window()

    def copy_strided(self):
        tensor, model = self.strided()
        source, values = self.strided(model.shape, model)
        tensor.copy_from(source, after=self.gate())
        model[:] = values.astype(model.dtype)

    def copy_along_an_axis(self):
        tensor, model = self.strided()
        axis = self.random.randrange(model.ndim)
        shape = list(model.shape)
        shape[axis] = self.random.randint(1, shape[axis])
        source, values = self.strided(shape, model)
        count = self.random.randint(0, 2 * model.shape[axis])
        index, source_index = (self.values.integers(-n, n, count) for n in (model.shape[axis], shape[axis]))
        key = (*[slice(None)] * axis, index)
        if self.coin(0.2):
            tensor[key] = model[key] = self.random.randrange(100)
        else:
            tensor.copy_from(source, index=index, source_index=source_index, axis=axis, after=self.gate())
            picked = values.take(source_index, axis).astype(model.dtype)
            for position, row in zip(index, np.moveaxis(picked, axis, 0), strict=True):
                np.moveaxis(model, axis, 0)[position] = row

    def copy_many_rows(self):
        """An index that may be far longer than the axes of the other views."""
        width = self.random.choice([1, 3, 16])
        rows, source_rows = (self.random.randint(1, self.nbytes // 8 // width) for _ in range(2))
        tensor, model = self.strided([rows, width])
        source, values = self.strided([source_rows, width], model)
        if self.coin():
            index, source_index = None, self.values.integers(0, source_rows, rows)
        else:
            index = self.values.permutation(rows)[:source_rows]
            source_index = None if source_rows <= rows else self.values.integers(0, source_rows, rows)
        tensor.copy_from(source, index=index, source_index=source_index, after=self.gate())
        picked = values[... if source_index is None else source_index].astype(model.dtype)
        model[... if index is None else index] = picked

    def convert(self):
        tensor, model = self.strided()
        dtype = self.random.choice(["float32", "float64", model.dtype])
        self.reads.append((tensor.astype(dtype, after=self.gate()).T.numpy(), model.astype(dtype).T))

    def concatenate(self):
        tensor, model = self.strided()
        other, values = self.strided(model.shape, model)
        axis = self.random.randrange(model.ndim)
        if values.dtype == model.dtype:
            with refilled(values) as array:
                joined = self.rt.concatenate([tensor, array, other], axis, on_device=self.coin())
            self.reads.append((joined.numpy(), np.concatenate([model, values, values], axis)))

    def copy_through_a_wrap(self):
        tensor, model = self.strided()
        target, written = self.strided(model.shape, model)
        owner = np.zeros((*model.shape[::-1], 2), model.dtype)
        expected = np.stack([owner[..., 0], model.T], -1)
        wrapped = self.rt.wrap(owner)
        wrapped[..., 1].T.copy_from(tensor, after=self.gate())
        target.copy_from(wrapped[..., 1].T, after=self.gate())
        written[:] = model.astype(written.dtype)
        self.reads.append((wrapped.numpy(), expected))

    def compute(self):
        tensor, model = self.strided()
        source, values = self.strided(model.shape)
        part = np.s_[..., self.random.randrange(model.shape[-1]) :] if self.coin() else ...

        def step(written, read):
            seen = read[part].copy()
            written[part] += seen.astype(written.dtype)
            return seen

        reads = None if self.coin() else [source[part], tensor[part]]
        event = self.rt.run(step, tensor, source, reads=reads, writes=[tensor[part]], after=self.gate())
        self.reads.append((event, step(model, values)))

    def fill(self):
        tensor, model = self.any_view()
        model[:] = value = self.random.randint(0, np.iinfo(model.dtype).max)
        tensor.fill(value, after=self.gate())

    def copy(self):
        tensor, model = self.window()
        source, values = self.window(len(model))
        tensor.copy_from(source, after=self.gate())
        model[:] = values.astype(model.dtype)

    def copy_rows(self):
        (tensor, model), (source, values) = self.window(), self.window()
        if len(model) and len(values):
            index, source_index = (self.values.integers(-len(a), len(a), 6) for a in (model, values))
            tensor.copy_from(source, index=index, source_index=source_index, after=self.gate())
            model[index] = values[source_index].astype(model.dtype)

    def write(self):
        tensor, model = self.any_view()
        values = self.values.integers(0, 100, model.shape, self.random.choice(DTYPES))
        with refilled(values) as source:
            model[:] = source = source[::-1] if self.coin() else source
            tensor.copy_from(source, after=self.gate())

    def stack(self):
        tensor, model = self.any_view()
        with refilled(model) as array:
            samples = [array, self.random.choice([array, tensor])]
            stacked = self.rt.stack(samples, on_device=self.coin(), after=self.gate())
        self.reads.append((stacked.numpy(), np.stack([model, model])))

    def sync(self):
        tensor, _ = self.any_view()
        self.random.choice([tensor.to_host, tensor.to_device])(self.coin(0.7), after=self.gate())

    def read(self):
        tensor, model = self.any_view()
        self.reads.append((tensor.numpy(after=self.gate()), model.copy()))

    def replace(self):
        position = self.random.randrange(len(self.pairs))
        tensor, model = self.random.choice(self.pairs)
        old, self.pairs[position] = self.pairs[position][0], (tensor.clone(after=self.gate()), model.copy())
        self.pairs[position][0].auto_download = self.coin(0.2)
        if self.coin():
            old.free(after=self.gate())

    def open_gate(self):
        if self.gates:
            self.gates.pop(self.random.randrange(len(self.gates))).set_result(None)

    async def lease(self):
        tensor, model = self.any_view()
        write, before, cancelled = self.coin(), model.copy(), self.coin(0.3)
        hold = self.rt.event() if cancelled else self.gate()

        async def body():
            async with tensor.on_host(write, after=hold) as array:
                assert np.array_equal(array, before)
                await asyncio.sleep(0)
                if write:
                    array += 1

        task = asyncio.create_task(body())
        await asyncio.sleep(0)  # the task queues its lease
        if cancelled:
            for _ in range(self.random.randrange(3)):
                self.random.choice([self.read, self.sync, self.open_gate, self.copy])()
            task.cancel()
            await asyncio.wait([task])
            hold.set_result(None)
        else:
            self.tasks.append(task)
            model += write

    def calls(self):
        calls = [self.fill, self.copy, self.copy, self.copy_rows, self.write, self.read, self.replace]
        calls += [self.sync, self.open_gate] * 2 + [self.stack]
        if self.longest:
            calls += [self.copy_strided, self.copy_along_an_axis, self.compute] * 2
            calls += [self.copy_many_rows, self.convert, self.concatenate, self.copy_through_a_wrap]
        return calls

    def waits(self):
        return [self.lease]

    async def run(self, length):
        calls, waits = self.calls(), self.waits()
        for _ in range(length):
            if self.coin(0.1):
                await self.random.choice(waits)()
            else:
                self.random.choice(calls)()
        while self.gates:
            self.open_gate()
        await asyncio.gather(*self.tasks)
        for event, expected in self.reads:
            assert np.array_equal(await event, expected)
        for tensor, model in self.pairs:
            assert np.array_equal(await tensor.numpy(), model)
            assert np.array_equal(np.asarray(await tensor.to_host()), model)


class ProgramWithFiles(Program):
    """It also saves and loads one path, and serialises and sends. None of those is awaited until the end."""

    def __init__(self, rt, seed, nbytes, path, sender):
        super().__init__(rt, seed, nbytes, longest=5)
        self.path, self.sender = path, sender
        self.sent = []
        self.save()

    @contextmanager
    def tensor_or_array(self):
        tensor, model = self.any_view()
        with refilled(model) as array:
            yield self.random.choice([tensor, array]), model.copy()

    def save(self):
        tensor, model = self.random.choice(self.pairs)
        self.stored = model.copy()
        with refilled(model) as array:
            source = self.random.choice([tensor, array])
            self.tasks.append(at.save(self.path, {"x": source}, rt=self.rt, after=self.gate()))

    def load(self):
        async def values(loading):
            return (await loading)["x"]

        loading = at.load(self.rt, self.path, framework="numpy")
        self.reads.append((asyncio.create_task(values(loading)), self.stored))

    def load_into(self):
        tensor, model = self.random.choice(self.pairs)
        self.tasks.append(asyncio.create_task(at.load(self.rt, self.path, into={"x": tensor})))
        model[:] = self.stored

    def dump(self):
        async def values(dumping):
            return await at.loads(self.rt, await dumping, framework="numpy")

        with self.tensor_or_array() as (source, model):
            self.reads.append((asyncio.create_task(values(at.dumps(source))), model))

    def send(self):
        with self.tensor_or_array() as (source, model):
            self.tasks.append(asyncio.create_task(self.sender.send(source)))
        self.sent.append(model)

    async def cancel_a_load(self):
        """Its array has the old values or the new, and keeps whichever it has once the scope is left."""
        array = np.zeros(self.nbytes, np.uint8)
        with anyio.CancelScope() as scope:
            loop = asyncio.get_running_loop()
            loop.call_later(self.random.choice([0, 0.001, 0.002]), scope.cancel)
            await at.load(self.rt, self.path, into={"x": array})
        assert not array.any() or np.array_equal(array, self.stored)
        array[:] = 7
        self.reads.append((asyncio.create_task(asyncio.sleep(0, array)), np.full(self.nbytes, 7)))

    async def cancel_a_send_and_a_lease(self):
        (tensor, _), hold = self.any_view(), self.rt.event()
        with anyio.CancelScope() as scope:
            scope.cancel()
            try:
                await self.sender.send([tensor, self.rt.zeros(1, after=hold)])
            finally:
                async with tensor.on_host(write=True, after=hold) as array:
                    array += 1
        hold.set_result(None)

    def calls(self):
        return super().calls() + [self.save, self.load, self.load_into, self.dump, self.send] * 2

    def waits(self):
        return [self.lease, self.cancel_a_load, self.cancel_a_send_and_a_lease]


@pytest.mark.parametrize(("nbytes", "seeds"), [(512, 6), (600 << 10, 2)], ids=["small", "large"])
async def test_files_messages_and_cancelled_scopes(rt, tmp_path, nbytes, seeds):
    async with connected(rt) as (sender, receiver):
        for seed in range(seeds):
            program = ProgramWithFiles(rt, seed, nbytes, tmp_path / "x.safetensors", sender)
            await program.run(60)
            for expected in program.sent:
                assert np.array_equal(await receiver.receive("numpy"), expected)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
async def test_small_tensors(rt, first_seed):
    for seed in range(first_seed, first_seed + 50):
        await Program(rt, seed, 256).run(80)


@pytest.mark.parametrize("seed", range(3))
async def test_tensors_of_several_chunks(rt, seed):
    await Program(rt, seed, 5 << 20).run(50)


@pytest.mark.parametrize(
    ("nbytes", "longest", "seeds", "length"),
    [(512, 5, 30, 80), (128 << 10, 60, 6, 60), (6 << 20, 900, 1, 50)],
    ids=["few runs", "many runs", "several tiles"],
)
async def test_strided_views_indices_and_functions(rt, nbytes, longest, seeds, length):
    for seed in range(seeds):
        await Program(rt, seed, nbytes, longest).run(length)
