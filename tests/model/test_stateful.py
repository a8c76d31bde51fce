"""Random programs over the whole API give what a serial NumPy model gives, and neither hang nor leak.

The default run is short, and the same each time. With AIOTENSOR_SOAK=1 it tries new programs for minutes.
"""

import ctypes
import gc
import logging
import os
import pickle
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import aiotensor as at
from tests.model.stateful import containers, crowds, leases
from tests.model.stateful.actors import Actors
from tests.model.stateful.model import DEVICE, HOST, NO, Storage, Values
from tests.model.stateful.program import DTYPES, Program, cancel_wait, constant, is_planted

SOAK = os.environ.get("AIOTENSOR_SOAK") == "1"
SEEDS = st.integers(0, 2**32)
MOST_TENSORS = 5


def step(method):
    """A rule that makes its choices from one seed, which is far quicker than drawing each of them."""

    def seeded(self, seed):
        program = self.program
        program.seed(seed)
        while len(program.pairs) > MOST_TENSORS:
            self.give_up(program)
        if program.is_cramped():
            program.settle()
        if not program.pairs:
            self.make(program)
        if program.pairs:
            method(self, program)

    seeded.__name__ = method.__name__
    return rule(seed=SEEDS)(seeded)


def needs(target=None, *sources):
    """The sides that a copy between these windows may allocate."""
    reads = [(source.storage, source.sides_read()) for source in sources]
    return [*reads, (target.storage, target.storage.sides_written())] if target else reads


class Machine(RuleBasedStateMachine):
    def __init__(self, device, actors, unit):
        super().__init__()
        self.options = device, actors, unit
        self.program = self.slots = None

    @initialize(
        room=st.sampled_from([4, 6, 9, 1000]),
        workers=st.integers(1, 3),
        failures=st.sampled_from([0.1, 0, 0.3]),
        drains=st.sampled_from([True, True, True, False]),
        seed=SEEDS,
    )
    def open(self, room, workers, failures, drains, seed):
        gc.collect()
        gc.freeze()  # a program collects often, and need not walk what Hypothesis keeps of earlier ones
        self.program = Program(*self.options, room, workers, failures)
        self.drains = drains
        self.program.seed(seed)
        for _ in range(3):
            self.make(self.program)

    def teardown(self):
        if self.program is None:
            return
        try:
            if self.drains:
                self.program.settle()
                self.program.check_values()
                self.slots = None
                self.program.check_nothing_is_left()
        finally:
            self.program.close()

    # Making tensors, and giving them up

    def make(self, p):
        how = p.random.choice(["tensor", "tensor", "full", "zeros", "empty", "wrap"])
        dtype, side = p.random.choice(DTYPES), HOST if how == "wrap" else p.random.choice([HOST, DEVICE])
        storage = Storage(p.random.choice([p.unit // 2, p.unit, p.unit]), {side}, wrapped=how == "wrap")
        if not p.fits((storage, {side})):
            return
        array = p.noise(storage.nbytes // dtype.itemsize, dtype)
        after, failed = (None, NO) if how in ("empty", "wrap") else p.after()
        options = {"on_device": side == DEVICE, "after": after}
        if how == "tensor":
            tensor = p.rt.tensor(array, **options)
        elif how == "full":
            array[:] = array[0]
            tensor = p.rt.full(array.shape, array[0], dtype, **options)
        elif how == "zeros":
            array[:] = 0
            tensor = p.rt.zeros(array.shape, dtype, **options)
        elif how == "wrap":
            tensor = p.rt.wrap(array.copy())
        else:
            tensor = p.rt.empty(array.shape, dtype, on_device=side == DEVICE)
        if how != "empty":
            storage.whole(dtype).write(Values.of(array).failing(failed))
        p.adopt(tensor, storage)

    def give_up(self, p):
        pair = p.random.choice(p.pairs)
        view, _ = p.window(pair=pair)
        p.forget(pair)
        if p.coin():
            p.observe(view.free(after=p.after()[0]), NO)
            with pytest.raises(at.ClosedError):
                pair.tensor.clear()
        else:
            p.dropped.append(pair.model)

    @step
    def create(self, p):
        self.make(p)

    @step
    def replace(self, p):
        """The old tensor's memory is the likeliest for the new one to get."""
        self.give_up(p)
        self.make(p)

    @step
    def clone(self, p):
        source, model = p.window()
        dtype = p.random.choice([model.dtype, p.random.choice(DTYPES)])
        count = model.size - model.size % 8  # every storage can then be viewed as any dtype
        source, model = source[:count], model.rows(slice(count), 1)
        storage = Storage(count * dtype.itemsize, model.storage.homes)
        if not count or not p.fits(
            *needs(storage.whole(), model), scratch=model.nbytes * (dtype != model.dtype)
        ):
            return
        after, failed = p.after()
        storage.whole(dtype).write(model.read().failing(failed))
        p.adopt(
            source.clone(after=after) if dtype == model.dtype else source.astype(dtype, after=after), storage
        )

    @step
    def stack(self, p):
        dtype, side = p.random.choice(DTYPES), p.random.choice([HOST, DEVICE])
        longest = p.unit // 4 // dtype.itemsize
        (first, first_model), (second, second_model) = p.window(longest, dtype), p.window(longest // 2, dtype)
        storage = Storage(3 * p.unit // 4, {side})
        if not (first and second and p.fits(*needs(storage.whole(), first_model, second_model))):
            return
        array, (after, failed) = p.noise(longest, dtype), p.after()
        parts = [first_model.read(), second_model.read(), constant(longest // 2, 7, dtype), Values.of(array)]
        storage.whole(dtype).write(Values.joined(parts).failing(failed))
        p.adopt(p.rt.stack([first, second, array], pad_value=7, on_device=bool(side), after=after), storage)

    # Writing

    def written(self, p, tensor, model, event, failed):
        storage = model.storage
        if model.size and len(storage.homes) == 1 and not (storage.wrapped or storage.auto_download):
            (status,) = model.statuses()
            assert tensor.sync_status.name == status
            if p.coin(0.2):
                p.observe(tensor.until(at.SyncStatus[status]), failed)
        p.observe(event, failed)

    @step
    def fill(self, p):
        tensor, model = p.window()
        if p.fits(*needs(model)):
            value, (after, failed) = p.noise(1, model.dtype)[0] * p.coin(0.8), p.after()
            event = p.call(lambda: tensor.fill(value, after=after) if value else tensor.clear(after=after))
            model.write(constant(model.size, value, model.dtype).failing(failed))
            self.written(p, tensor, model, event, failed)

    @step
    def copy_from_array(self, p):
        tensor, model = p.window()
        if p.fits(*needs(model)):
            array = p.noise(model.size, p.random.choice(DTYPES))[:: p.random.choice([1, -1])]
            after, failed = p.after()
            event = p.call(lambda: tensor.copy_from(array, after=after))
            self.written(p, tensor, model, event, model.write(Values.of(array).failing(failed)))

    @step
    def copy(self, p):
        tensor, model = p.window()
        source, read = p.window(model.size, p.random.choice([model.dtype, None]))
        if source and p.fits(*needs(model, read), scratch=read.nbytes * (read.dtype != model.dtype)):
            after, failed = p.after()
            event = p.call(lambda: tensor.copy_from(source, after=after))
            self.written(p, tensor, model, event, model.write(read.read().failing(failed)))

    @step
    def copy_rows(self, p):
        (tensor, model), (source, read) = p.window(), p.window()
        width = p.random.randint(1, p.unit // 32)
        rows, source_rows = model.size // width, read.size // width
        if not (rows and source_rows):
            return
        tensor, model = p.window(rows * width, model.dtype)
        source, read = p.window(source_rows * width, read.dtype)
        if not (tensor and source):
            return
        index, source_index = ([p.random.randrange(-n, n) for _ in range(4)] for n in (rows, source_rows))
        last = {row % rows: source_row for row, source_row in zip(index, source_index, strict=True)}
        model, read = model.rows(list(last), width), read.rows(list(last.values()), width)
        if p.fits(*needs(model, read), scratch=read.nbytes):
            after, failed = p.after()
            event = tensor.reshape((rows, width)).copy_from(
                source.reshape((-1, width)), index=index, source_index=source_index, after=after
            )
            p.observe(event, model.write(read.read().failing(failed)))

    @step
    def copy_from_threads_at_once(self, p):
        """Calls that touch no common byte but to read it have one result, whichever comes first."""
        tensor, model = p.window()
        count = model.size // 3
        source, read = p.window(count, model.dtype)
        if not source or read.storage is model.storage or not p.fits(*needs(model, read)):
            return
        after, failed = p.after()
        together = threading.Barrier(3)

        def copy(start):
            together.wait()
            return tensor[start : start + count].copy_from(source, after=after)

        starts = [0, count, 2 * count]
        for start, event in zip(starts, list(p.actors.threads.map(copy, starts)), strict=True):
            p.observe(event, model.rows(slice(start, start + count), 1).write(read.read().failing(failed)))

    # Syncing

    @step
    def sync(self, p):
        self.sync_or_move(p, keep=True)

    @step
    def move(self, p):
        self.sync_or_move(p, keep=False)

    def sync_or_move(self, p, keep):
        tensor, model = p.window()
        storage, side = model.storage, p.random.choice([HOST, DEVICE])
        sync = tensor.to_device if side == DEVICE else tensor.to_host
        if storage.wrapped and side == DEVICE:
            with pytest.raises(ValueError, match="wrapped memory stays"):
                sync(keep)
        elif p.fits((storage, {side})):
            after, failed = p.after()
            note(f"    to side {side}")
            event = p.call(lambda: sync(keep, after=after))
            p.observe(
                event, model.sync(side, failed) if keep or storage.wrapped else storage.move(side, failed)
            )
            if side == DEVICE:
                storage.homes = {DEVICE}

    @step
    def switch_auto_download(self, p):
        tensor, model = p.window()
        tensor.auto_download = model.storage.auto_download = not model.storage.auto_download

    @step
    def watch(self, p):
        (tensor, model), status = p.window(), p.random.choice(list(at.SyncStatus))
        p.watches.append((model.storage, tensor, status, tensor.until(status)))

    # Reading

    @step
    def read(self, p):
        tensor, model = p.window()
        if p.fits(*needs(None, model)):
            after, failed = p.after()
            values, out = model.read(), np.empty(model.size, model.dtype) if p.coin() else None
            p.observe(
                p.call(lambda: tensor.numpy(out, after=after)), max(failed, values.failed), values.check
            )

    @step
    def read_from_another_runtime(self, p):
        tensor, model = p.window()
        if model.size and model.sides_read() == set() and p.fits(scratch=model.nbytes):
            after, failed = p.after()
            values = model.read()
            p.observe(p.other.tensor(tensor, after=after).numpy(), max(failed, values.failed), values.check)

    @step
    def compare(self, p):
        tensor, model = p.window()
        other, other_model = p.window(model.size, model.dtype)
        # An element whose bytes are current on different sides goes through a temporary tensor.
        if not other or not p.fits(*needs(None, model, other_model), scratch=2 * model.nbytes):
            return
        (after, failed), ours, theirs = p.after(), model.read(), other_model.read()

        def check(equal):
            if ours.known.all() and theirs.known.all():
                assert equal == np.array_equal(ours.array, theirs.array)

        p.observe(tensor.equals(other, after=after), max(failed, ours.failed, theirs.failed), check)
        assert other.assign(tensor).is_alias(tensor)

    @step
    def await_tensor(self, p):
        tensor, model = p.window()
        loop = p.random.choice(p.actors.loops)
        if p.coin():
            loop.run(
                cancel_wait(p.random.choice([tensor, p.rt.synchronize(), p.rt.trim()]), p.random.randrange(3))
            )
        else:
            p.waits.append(
                loop.start(leases.join(loop.run(leases.begin(p._await([tensor], model.failed, None)))))
            )

    @step
    def export(self, p):
        """Whenever it is tried, an export gives the values of that point in the program, or nothing."""
        tensor, model = p.window()
        routes = [np.asarray, lambda tensor: pickle.loads(pickle.dumps(tensor))]
        route = p.random.choice(routes + [np.from_dlpack] * (p.rt.device in ("cpu", "emulated")))
        storage, values = model.storage, model.peek()
        assert repr(tensor).startswith("Tensor(")
        try:
            array = route(tensor)
        except at.NotReadyError:
            return
        except RuntimeError as error:
            p.judge(error, values.failed)
            return
        p.judge(None, values.failed)
        values.check(array)
        if p.fits(scratch=storage.nbytes):
            if len(p.exports) == 2:
                del p.reserved[id(p.exports.pop(0)[0])]
            p.exports.append((array, storage, storage.version, values))
            p.reserved[id(array)] = (storage.nbytes, {HOST, DEVICE})

    @step
    def write_through_an_export(self, p):
        """As PyTorch does, which ignores that an export is read-only."""
        tensor, model = p.window()
        if not (model.size and model.failed == NO and p.fits((model.storage, {HOST}))):
            return
        p.observe(tensor.to_host(), model.sync(HOST, NO))
        p.settle()
        exported, array = np.asarray(tensor), p.noise(model.size, model.dtype)
        ctypes.memmove(exported.ctypes.data, array.ctypes.data, array.nbytes)
        after, failed = p.after()
        model.write(Values.of(array).failing(failed), {HOST})
        p.observe(tensor.mark_written(on_device=False, after=after), failed)

    # Leases and collections

    @step
    def lease(self, p):
        leases.hold(p)

    @step
    def cancel_lease(self, p):
        leases.cancel_entry(p)

    @step
    def use_tensor_array(self, p):
        if self.slots is None and p.fits(scratch=p.unit):
            self.slots = containers.Slots(p, p.random.choice([HOST, DEVICE]))
        if self.slots is None:
            return
        slots = self.slots
        for call in p.random.choices([slots.write, slots.read, slots.clear], [6, 3, 1], k=3):
            call()
        if p.coin(0.2):
            self.slots = slots.free()

    @step
    def combine(self, p):
        containers.combine(p)

    # Tasks that compete for memory

    @step
    def allocate_while_holding(self, p):
        crowds.allocate_while_holding(p)

    @step
    def ask_for_much_among_small_requests(self, p):
        if p.coin(0.05):  # a waiter has to age first
            crowds.ask_for_much(p)

    @step
    def drop_late(self, p):
        crowds.drop_late(p)

    # Letting held work go on

    @step
    def release(self, p):
        for _ in range(min(len(p.latches), p.random.randint(1, 4))):
            p.release()

    @step
    def settle(self, p):
        p.settle()
        if p.coin():
            p.check_values()
        else:
            leases.hold_blocking(p)
            p.settle()


@pytest.fixture(autouse=True)
def planted_failures_are_not_logged(logged):
    """Programs drop events unseen, so the runtime is right to report the failures that they planted."""

    def is_news(record):
        return not (record.exc_info and is_planted(record.exc_info[1]))

    logging.getLogger("aiotensor").addFilter(is_news)
    yield
    gc.collect()
    with at.Runtime("cpu") as rt:
        rt.stats()  # any call reports what the collector has just let go of
    logging.getLogger("aiotensor").removeFilter(is_news)


@pytest.mark.slow
@pytest.mark.timeout(3600 if SOAK else 300)
@pytest.mark.parametrize(("unit", "programs"), [(512, 80), (1280 << 10, 3)], ids=["small", "several chunks"])
def test_programs_match_the_serial_model(device, unit, programs):
    options = settings(
        max_examples=programs * (10 if SOAK else 1),
        stateful_step_count=100 if SOAK else 60,
        derandomize=not SOAK,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if SOAK else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with Actors() as actors:
        run_state_machine_as_test(lambda: Machine(device, actors, unit), settings=options)
