"""`Channel`, with a peer that is killed, that forks, or that writes nonsense."""

import asyncio
import gc
import json
import mmap
import os
import random
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress

import numpy as np
import pytest

import aiotensor as at
from aiotensor._native.ipc.mapping import new_memfd
from aiotensor.ipc.link import _GREETING, Link
from aiotensor.ipc.messages import Outgoing
from aiotensor.ipc.shared_memory import Arena, create_memory
from tests.ipc.channels import connected, shared_memory
from tests.pipeline.stages import turns

ECHO = """
import socket, sys
import aiotensor as at

async def main():
    async with at.Runtime("cpu") as rt, at.Channel(rt, socket.socket(fileno=int(sys.argv[1]))) as channel:
        while True:
            await channel.send(await channel.receive())

at.run(main())
"""


def echoing(sock):
    return subprocess.Popen([sys.executable, "-c", ECHO, str(sock.fileno())], pass_fds=[sock.fileno()])


@pytest.fixture
def device():
    return "cpu"  # what the peer does has nothing to do with the device


@pytest.mark.parametrize("replies", [0, 1, 20])
async def test_a_killed_peer_leaves_whole_messages_then_errors_and_nothing_else(rt, replies):
    await rt.tensor(np.zeros(1 << 20))  # the loop opens its own descriptors on first use
    gc.collect()
    before, descriptors, kept = shared_memory(), set(os.listdir("/proc/self/fd")), []
    ours, theirs = socket.socketpair()
    with theirs:
        peer = echoing(theirs)

    async def flood():
        with pytest.raises(ConnectionError):
            for number in range(10**9):
                await channel.send(np.full(100_000, number))

    try:
        async with asyncio.timeout(60), at.Channel(rt, ours, capacity="4MiB") as channel:
            flooding = asyncio.create_task(flood())
            while len(kept) < replies:
                kept.append(await channel.receive("numpy"))
            peer.kill()
            with suppress(EOFError):
                while True:
                    kept.append(await channel.receive("numpy"))
            await flooding
            assert ours.fileno() == -1
    finally:
        peer.kill()
        peer.wait()
    assert [np.unique(array).tolist() for array in kept] == [[number] for number in range(len(kept))]
    kept.clear()
    await rt.synchronize()  # the last send's copy may be under way
    await turns()
    gc.collect()
    assert shared_memory() <= before and len(os.listdir("/proc/self/fd")) <= len(descriptors)


async def test_a_killed_peer_is_noticed_although_a_copy_of_its_socket_is_open(rt):
    ours, theirs = socket.socketpair()
    with theirs, echoing(theirs) as peer:
        async with asyncio.timeout(60), at.Channel(rt, ours) as channel:
            await channel.send(1)
            assert await channel.receive() == 1
            peer.kill()
            with pytest.raises(EOFError):
                await channel.receive()


async def test_a_forked_child_holds_no_end_of_the_channel_and_harms_none(rt):
    one, other = socket.socketpair()
    async with at.Channel(rt, one) as sender, at.Channel(rt, other) as receiver:
        if (child := os.fork()) == 0:
            os._exit(0 if one.fileno() == other.fileno() == -1 else 1)
        assert os.waitpid(child, 0)[1] == 0
        await sender.send("still here")
        assert await receiver.receive() == "still here"


class RawPeer:
    """The other end of a channel, which writes whatever it is told to."""

    def __init__(self, sock):
        self.descriptor = create_memory()
        self.arena, self.link = Arena(self.descriptor), Link(sock, self.descriptor)

    def post(self, content):
        offset = self.arena.allocate(len(content))
        self.arena.array(offset)[:] = np.frombuffer(content, np.uint8)
        self.arena.post(offset)
        self.link.ring()
        return offset

    def overwrite(self, offset, word):
        os.pwrite(self.descriptor, word.to_bytes(8, "little"), offset)


@asynccontextmanager
async def raw_peer(rt):
    ours, theirs = socket.socketpair()
    with closing((peer := RawPeer(theirs)).link):
        async with asyncio.timeout(30), at.Channel(rt, ours) as channel:
            yield channel, peer


def message(description):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    return len(text).to_bytes(8, "little") + text + bytes(256)


async def test_a_damaged_message_is_dropped_and_the_next_arrives(rt):
    entries = [
        *(["float32", shape] for shape in ([1000], [-1], [2**70], [0, 2**62], [1.5], [True], [1] * 65, 3)),
        *([dtype, [1]] for dtype in ("object", "O", "float128", "int7", "V8", "i4,i4", 4, None)),
        *(0, -1, True, None, []),
    ]
    damaged = [b"", b"\xff" * 64, *map(message, [b"\xff", b"{", b"[" * 100_000, {}, [1], [{"array": 0}, []]])]
    async with raw_peer(rt) as (channel, peer):
        for content in damaged + [message([{"array": 0}, [entry]]) for entry in entries]:
            peer.post(content)
            with pytest.raises(at.FormatError, match="damaged message") as caught:
                await channel.receive()
            assert peer.arena.in_use == 0 and len(str(caught.value)) < 400
        peer.post(message(["sound", []]))
        assert await channel.receive() == "sound"


async def test_random_damage_gives_a_tree_or_a_format_error(rt):
    outgoing = Outgoing(rt._engine, {"a": [np.arange(6).reshape(2, 3), 1.5], 2: (np.ones(3, "f2"), "text")})
    outgoing.write(sound := np.zeros(outgoing.nbytes, np.uint8), [])
    choose, refused = random.Random(0), 0
    async with raw_peer(rt) as (channel, peer):
        for _ in range(1000):
            content = bytearray(sound)
            content[choose.randrange(150)] = choose.choice(b'0123456789-[]{},"e\xff')
            peer.post(content)
            try:
                repr(await channel.receive("numpy"))
            except at.FormatError:
                refused += 1
    assert 0 < refused < 1000


@pytest.mark.parametrize(
    ("field", "word"), [("top", 8), ("top", 2**64 - 64), ("next", 64), ("next", 1 << 40), ("size", 2**64 - 1)]
)
async def test_damaged_headers_end_the_channel(rt, field, word):
    async with raw_peer(rt) as (channel, peer):
        offset = peer.post(message([1, []]))
        peer.overwrite({"top": 0, "next": offset, "size": offset + 8}[field], word)
        for call in channel.receive(), channel.send(1):
            with pytest.raises(ConnectionError, match="the peer broke the channel"):
                await call


async def test_a_peer_that_returns_what_it_never_had_ends_the_channel(rt):
    async with raw_peer(rt) as (channel, peer):
        with open(peer.link.read_greeting(), "r+b") as file, mmap.mmap(file.fileno(), 64) as header:
            header[8:16] = (128).to_bytes(8, "little")
        with pytest.raises(ConnectionError, match="none was given out"):
            await channel.send(1)


async def test_a_peer_cannot_take_away_the_pages_of_a_received_tensor(rt):
    async with raw_peer(rt) as (channel, peer):
        peer.post(message([{"array": 0}, [["uint8", [100_000]]]]) + bytes(100_000))
        array = await channel.receive("numpy")
        with pytest.raises(PermissionError):
            os.ftruncate(peer.descriptor, 0)
        with mmap.mmap(peer.descriptor, 0) as memory:
            memory.madvise(mmap.MADV_REMOVE)
        assert array.sum() == 0


@pytest.mark.parametrize("greeting", ["text", "unsealed memory", "a pipe for memory", "a pipe for a socket"])
async def test_a_peer_that_is_no_channel_is_named(rt, greeting):
    ours, theirs = socket.socketpair()
    unsealed, sealed, pipe, _ = descriptors = [new_memfd(), create_memory(), *os.pipe()]
    given = {
        "unsealed memory": [unsealed, theirs.fileno()],
        "a pipe for memory": [pipe, theirs.fileno()],
        "a pipe for a socket": [sealed, pipe],
    }
    with theirs:
        if greeting == "text":
            theirs.sendall(b"GET / HTTP/1.1\r\n")
        else:
            socket.send_fds(theirs, [_GREETING], given[greeting])
        async with at.Channel(rt, ours) as channel:
            with pytest.raises(ConnectionError, match=r"not an at\.Channel|sealed"):
                await channel.receive()
    for descriptor in descriptors:
        os.close(descriptor)


async def test_a_message_that_cannot_be_handed_out_is_kept(rt, monkeypatch):
    async with connected(rt) as (sender, receiver):
        await sender.send(np.arange(3))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("aiotensor.ipc.channel.wrap_array", lambda *_: 1 / 0)
            await receiver.receive()
        assert (await receiver.receive("numpy")).tolist() == [0, 1, 2]
