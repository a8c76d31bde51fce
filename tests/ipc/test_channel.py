"""`Channel`, with both ends in one process: what arrives, when a send waits, and what cancelling leaves."""

import asyncio
import gc
import math
import os
import random
import socket

import numpy as np
import pytest

import aiotensor as at
from aiotensor.dtypes import DLPACK_ELEMENTS
from tests.ipc.channels import connected, shared_memory
from tests.pipeline.stages import turns, until

KIB = 1024


def filled(value, kib=600):
    return np.full(kib * KIB, value, np.uint8)


async def waiting(call):
    """A task for `call`, which must not be able to end yet."""
    task = asyncio.create_task(call)
    await turns()
    assert not task.done()
    return task


class TestMessages:
    async def test_a_tree_arrives_as_it_was_sent(self, rt):
        plain = {"a": [None, True, 2**80, -math.inf, 0.1], 3: ("é\ud800\udc00😀", {}, [])}
        tied = rt.tensor([1, 2, 3])
        async with connected(rt) as (sender, receiver):
            await sender.send([plain, tied, tied, np.float32(2), np.array(5), np.zeros((0, 3))])
            same, first, second, scalar, zero_d, empty = await receiver.receive()
            await receiver.send(None)
            assert await sender.receive() is None
        assert same == plain and scalar == 2 and first is second
        assert (await first.numpy()).tolist() == [1, 2, 3]
        assert (await zero_d.numpy()).tolist() == 5 and empty.shape == (0, 3)

    @pytest.mark.parametrize("on_device", [False, True])
    async def test_every_dtype_from_either_side(self, rt, on_device):
        arrays = [np.arange(1, 7).reshape(2, 3).astype(dtype) for dtype in DLPACK_ELEMENTS]
        async with connected(rt) as (sender, receiver):
            await sender.send([rt.tensor(array, on_device=on_device) for array in arrays])
            received = await receiver.receive("numpy")
        assert [(a.dtype, a.shape, a.tobytes()) for a in received] == [
            (a.dtype, a.shape, a.tobytes()) for a in arrays
        ]

    async def test_any_layout_and_any_runtimes_tensor(self, rt, make_runtime):
        values = np.arange(200_000, dtype=np.int32).reshape(400, 500)
        other = make_runtime()
        torn = rt.tensor(values, on_device=True)
        async with torn[:7].on_host(write=True):
            pass  # now some rows are current only on the host, and the rest only on the device
        arrays = [values.T, values[::-3], values.astype(">i4"), np.broadcast_to(values[0], (3, 500))]
        async with connected(rt) as (sender, receiver):
            await sender.send([*arrays, other.tensor(values, on_device=True), torn])
            np.testing.assert_equal(await receiver.receive("numpy"), [*arrays, values, values])

    @pytest.mark.torch
    async def test_pytorch_tensors_go_in_and_come_out(self, rt):
        import torch

        sent = {"w": torch.randn(4, 3, requires_grad=True).T, "b": torch.ones(3, dtype=torch.bfloat16)}
        async with connected(rt) as (sender, receiver):
            await sender.send(sent)
            torch.testing.assert_close(await receiver.receive("torch"), sent)

    async def test_strided_views_go_in_and_a_received_tensor_goes_to_the_device(self, rt):
        values = np.arange(24.0).reshape(4, 6)
        tensor = rt.tensor(values, on_device=True)
        async with connected(rt) as (sender, receiver):
            await sender.send([tensor.T, tensor[1:, ::2]])
            received = await receiver.receive()
        uploaded = [await rt.tensor(t, on_device=True).numpy() for t in received]
        np.testing.assert_equal(uploaded, [values.T, values[1:, ::2]])

    async def test_the_sender_may_reuse_its_array_and_the_receiver_may_write(self, rt):
        array = filled(1)
        async with connected(rt) as (sender, receiver):
            await sender.send(array)
            array[:] = 2
            received = await receiver.receive("numpy")
        received += 5
        assert (received == 6).all() and rt.stats().host.peak == 0

    async def test_concurrent_sends_keep_their_order_behind_a_pending_write(self, rt):
        gate = rt.event()
        async with connected(rt) as (sender, receiver):
            sends = [await waiting(sender.send(tree)) for tree in (rt.full(2, 7, after=gate), "second")]
            gate.set_result()
            assert (await receiver.receive("numpy")).tolist() == [7, 7]
            assert await receiver.receive() == "second"
            await asyncio.gather(*sends)

    async def test_many_small_messages_do_not_wait_for_the_receiver(self, rt):
        async with connected(rt) as (sender, receiver):
            for number in range(2000):
                await sender.send(number)
            assert [await receiver.receive() for _ in range(2000)] == list(range(2000))


class TestRefusals:
    async def test_what_can_never_be_sent_is_refused_at_the_call(self, rt):
        freed = rt.zeros(1)
        await freed.free()
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            for tree, error, message in [
                (rt.empty(1 << 40), ValueError, "never fit in the channel's capacity of 1048576"),
                ("x" * (17 << 20), ValueError, "as arrays"),
                ({"x": [object()]}, TypeError, r"tree\['x'\]\[0\] is a object"),
                ({"x": np.array(["text"])}, TypeError, r"(?s)not supported.*while sending tree\['x'\]"),
                (freed, at.ClosedError, "freed"),
            ]:
                with pytest.raises(error, match=message):
                    sender.send(tree)
            await sender.send(1)
            with pytest.raises(ValueError, match="framework"):
                await receiver.receive("pandas")
            assert await receiver.receive() == 1

    async def test_a_failed_tensor_sends_nothing_and_takes_no_capacity(self, rt):
        gate = rt.event()
        failed = rt.zeros(600 * KIB, "uint8", after=gate)
        gate.set_exception(KeyError())
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            with pytest.raises(at.DependencyError):
                await sender.send(failed)
            await sender.send(filled(2))
            assert (await receiver.receive("numpy"))[0] == 2

    def test_bad_arguments_are_named(self, rt):
        one, other = socket.socketpair()
        with one, other, socket.socket() as tcp, socket.socket(socket.AF_UNIX) as unconnected:
            for arguments, error, message in [
                ((None, one), TypeError, "Runtime"),
                ((rt, one.fileno()), TypeError, "socketpair"),
                ((rt, tcp), ValueError, "Unix stream socket"),
                ((rt, unconnected), ValueError, "connected"),
            ]:
                with pytest.raises(error, match=f"Channel: .*{message}"):
                    at.Channel(*arguments)
            with pytest.raises(ValueError, match="Channel: capacity='lots'"):
                at.Channel(rt, one, capacity="lots")


class TestCapacity:
    async def test_a_send_waits_until_the_last_view_is_dropped(self, rt):
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            await sender.send(filled(1))
            second = await waiting(sender.send(filled(2)))
            view = np.asarray((await receiver.receive())[10:20])
            await turns()
            assert not second.done() and (view == 1).all()
            del view
            await asyncio.wait_for(second, 10)

    async def test_memory_comes_back_when_native_code_drops_the_last_reference(self, rt):
        gate = rt.event()
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            await sender.send(filled(1))
            copy = rt.tensor(await receiver.receive(), on_device=True, after=gate)
            second = await waiting(sender.send(filled(2)))
            gate.set_result()
            await asyncio.wait_for(second, 10)
            assert (await copy.numpy() == 1).all()

    @pytest.mark.slow
    @pytest.mark.parametrize("device", ["cpu"])
    async def test_memory_comes_back_from_a_reference_cycle(self, rt):
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            await sender.send(filled(1))
            cycle = [await receiver.receive()]
            cycle.append(cycle)
            gc.collect()  # it is old now, so no collection would come to it soon
            del cycle
            await asyncio.wait_for(sender.send(filled(2)), 30)

    async def test_a_receiver_who_holds_what_it_waits_for_is_told(self, rt, logged, monkeypatch):
        monkeypatch.setattr("aiotensor.ipc.channel._WARNING_SECONDS", 0)
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            await sender.send(filled(1))
            kept = await receiver.receive()
            calls = asyncio.gather(receiver.receive("numpy"), sender.send(filled(2)))
            await until(lambda: logged)
            del kept
            assert (await asyncio.wait_for(calls, 10))[0][0] == 2
        assert "Drop or copy them" in logged.pop().getMessage()

    async def test_a_small_kept_message_does_not_block_a_large_one_that_fits_beside_it(self, rt):
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            await sender.send(filled(1, 500))
            await sender.send(filled(2, 1))
            await receiver.receive()
            kept = await receiver.receive("numpy")
            await asyncio.wait_for(sender.send(filled(3, 1000)), 10)
            assert (await receiver.receive("numpy") == 3).all() and (kept == 2).all()


class TestCallOrder:
    @pytest.mark.parametrize("kib", [1, 600])
    async def test_a_message_has_the_values_of_the_call_even_if_it_waits_for_room(self, rt, kib):
        array, tensor = filled(0, kib), rt.zeros(kib * KIB, "uint8", on_device=True)
        async with connected(rt, capacity=(2 * kib + 1) * KIB) as (sender, receiver):
            sends = []
            for value in range(1, 4):
                sends.append(asyncio.create_task(sender.send([array, tensor])))
                array[:] = tensor[:] = value
            for value in range(3):
                assert all((part == value).all() for part in await receiver.receive("numpy"))
            await asyncio.gather(*sends)

    async def test_a_send_that_has_not_begun_holds_up_no_other(self, rt):
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            late = sender.send(filled(1))
            for _ in range(20):
                sender.send(filled(9)).close()
            await sender.send(filled(2))
            assert (await receiver.receive("numpy") == 2).all()
            await late
            assert (await receiver.receive("numpy") == 1).all()
            assert sender._arena.in_use < 1024 * KIB

    async def test_send_may_be_called_on_another_thread(self, rt):
        loop = asyncio.get_running_loop()
        async with connected(rt) as (sender, receiver):

            def send(value):
                asyncio.run_coroutine_threadsafe(sender.send(filled(value)), loop).result()

            await asyncio.gather(*(asyncio.to_thread(send, value) for value in range(8)))
            received = [np.unique(await receiver.receive("numpy")).item() for _ in range(8)]
            assert sorted(received) == list(range(8))

    async def test_a_forked_child_has_its_own_copy_of_what_was_received(self, rt):
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            await sender.send(filled(1))
            array, (read_end, write_end) = await receiver.receive("numpy"), os.pipe()
            if (child := os.fork()) == 0:
                os.close(write_end)
                os.read(read_end, 1)
                is_whole = (array == 1).all()
                array[:] = 3
                os._exit(0 if is_whole else 1)
            try:
                del array
                await asyncio.sleep(0)
                for _ in range(2):  # the child takes no capacity, and one of these takes its array's place
                    later = None
                    await asyncio.wait_for(sender.send(filled(2)), 10)
                    later = await receiver.receive("numpy")
            finally:
                os.close(write_end)
                os.close(read_end)
            assert os.waitpid(child, 0)[1] == 0 and (later == 2).all()


class TestCancelling:
    async def test_a_send_cancelled_during_its_copy_sends_nothing_and_spoils_nothing(self, rt):
        gate = rt.event()
        async with connected(rt, capacity="1MiB") as (sender, receiver):
            (await waiting(sender.send(rt.full(600 * KIB, 1, "uint8", after=gate)))).cancel()
            await sender.send(filled(2, 100))
            await sender.send(filled(3))  # the abandoned copy still has its block
            gate.set_result()
            await rt.synchronize()
            for value in 2, 3:
                assert (await receiver.receive("numpy") == value).all()

    @pytest.mark.parametrize("seed", range(3))
    async def test_exactly_the_sends_that_returned_arrive(self, rt, seed):
        choose, sent, received = random.Random(seed), [], []

        async def impatiently(call):
            task = asyncio.create_task(call)
            await turns(choose.choice([1, 2, 3, 10, 100]))
            task.cancel()
            await asyncio.wait([task])
            return task

        async def send_all():
            for number in range(100):
                if not (await impatiently(sender.send(filled(number, choose.choice([1, 300]))))).cancelled():
                    sent.append(number)
            await sender.send(filled(255, 1))

        async with connected(rt, capacity="700KiB") as (sender, receiver), asyncio.TaskGroup() as tasks:
            tasks.create_task(send_all())
            while 255 not in received:
                if not (task := await impatiently(receiver.receive("numpy"))).cancelled():
                    received += np.unique(task.result()).tolist()
                del task
        assert received == [*sent, 255] and sent


class TestClosing:
    async def test_the_peer_gets_the_last_messages_and_then_eof_and_nothing_is_left(self, rt):
        gc.collect()
        before = shared_memory()
        one, other = socket.socketpair()
        async with at.Channel(rt, one) as sender:
            await sender.send(filled(1))
            await sender.send("last")
        async with at.Channel(rt, other) as receiver:  # which begins after the sender has gone
            with pytest.raises(ConnectionError, match="peer has gone"):
                await receiver.send(1)
            kept = await receiver.receive()
            assert await receiver.receive() == "last"
            for _ in range(2):
                with pytest.raises(EOFError):
                    await receiver.receive()
        assert (np.asarray(kept) == 1).all() and one.fileno() == other.fileno() == -1
        del kept
        assert shared_memory() <= before

    async def test_a_send_notices_at_once_that_the_peer_has_closed(self, rt):
        async with connected(rt) as (sender, receiver):
            await receiver.send("unread")
            await receiver.aclose()
            with pytest.raises(ConnectionError):
                await sender.send(1)

    @pytest.mark.parametrize("closed", ["here", "there"])
    @pytest.mark.parametrize("held_by", ["capacity", "a pending write"])
    async def test_closing_ends_every_wait(self, rt, closed, held_by):
        gate = rt.event()
        async with connected(rt, capacity="1MiB") as (here, there):
            await here.send(filled(1))
            stuck = filled(2) if held_by == "capacity" else rt.zeros(4, after=gate)
            calls = [await waiting(call) for call in (here.send(stuck), here.send(3), here.receive())]
            await (here if closed == "here" else there).aclose()
            errors = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 10)
            gate.set_result()
        expected = [at.ClosedError] * 3 if closed == "here" else [BrokenPipeError, BrokenPipeError, EOFError]
        assert list(map(type, errors)) == expected

    async def test_a_second_loop_is_refused(self, rt):
        async with connected(rt) as (sender, _):
            with pytest.raises(RuntimeError, match="event loop that first used it"):
                await asyncio.to_thread(asyncio.run, sender.send(1))
