"""`Channel`: trees of tensors between two processes, through shared memory."""

import asyncio
import logging
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Self, TypeAlias

from aiotensor._native.bindings.view import wrap_array
from aiotensor._native.ipc.mapping import release_dropped
from aiotensor.dtypes import Array
from aiotensor.errors import ClosedError, FormatError
from aiotensor.events import WaitEvent
from aiotensor.interop.frameworks import FrameworkName, as_framework
from aiotensor.ipc import forks, messages
from aiotensor.ipc.link import Link, check_socket
from aiotensor.ipc.shared_memory import Arena, PeerArena, create_memory, footprint
from aiotensor.runtime import Runtime
from aiotensor.system_limits import as_size
from aiotensor.tensor import Tensor

# Seconds between a waiting sender's reminders to the receiver. They lengthen as the wait does.
_FIRST_REMINDER, _LONGEST_REMINDER = 0.001, 0.1
_WARNING_SECONDS = 5.0  # that a sender waits for memory which a waiting receiver holds

logger = logging.getLogger("aiotensor")


# The offset and the footprint of each block that will never be posted, and the copies into it.
_Abandoned: TypeAlias = list[tuple[int, int, list[WaitEvent[None]]]]


class _Unsent:
    """A message's block, from the call of `send` until it is posted. It takes no capacity until then."""

    def __init__(self, offset: int, block: Array, abandoned: _Abandoned) -> None:
        self.offset = offset
        self.block = block
        self.footprint = footprint(block.nbytes)
        self.copies: list[WaitEvent[None]] = []
        self._abandoned = abandoned

    def abandon(self) -> None:
        if self.offset:
            self._abandoned.append((self.offset, self.footprint, self.copies))
            self.offset = 0

    __del__ = abandon  # its coroutine may be dropped or cancelled before it has begun


class Channel:
    """Sends trees of tensors to another process on this machine, and receives that process's.

    A tree is an array, or dicts, lists and tuples of trees, None, bool, int, float and str. Sending copies
    its arrays once, into shared memory, and the receiver's tensors stand on that memory. It has no name, so
    nothing outlives the two processes, and nothing is unpickled. Messages arrive whole and in order.

    Any number of tasks may use a channel, on one event loop. Close it with `async with` or `aclose()`.

    Args:
        rt: The runtime that makes the copies and owns the received tensors.
        sock: A connected Unix stream socket, with a Channel at its other end. The channel closes it.
        capacity: The most memory that this side's sent messages may take, in bytes or as text. A message
            takes its share until the peer has received it and dropped all of its arrays.

    Example:
        ours, theirs = socket.socketpair()  # give `theirs` to the other process, then close it here
        async with at.Channel(rt, ours) as channel:
            await channel.send({"id": 7, "pixels": batch})
            reply = await channel.receive(framework="torch")
    """

    def __init__(self, rt: Runtime, sock: socket.socket, *, capacity: int | str = "256MiB") -> None:
        if not isinstance(rt, Runtime):
            raise TypeError(f"Channel: the first argument must be a Runtime, got {type(rt).__name__}")
        self._engine = rt._engine
        self._engine.check_open(b"Channel")
        check_socket(sock)
        self._capacity = as_size("Channel", "capacity", capacity)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watched = -1  # the descriptor that the loop watches
        self._sending, self._receiving = asyncio.Lock(), asyncio.Lock()
        self._news = asyncio.Event()
        self._inbox: deque[Array] = deque()
        self._peer: PeerArena | None = None
        self._stalled_since = 0.0
        self._reminder: asyncio.TimerHandle | None = None
        self._has_warned = False
        self._closed = ""  # once closed on this side, how
        self._ended = False  # by either side: the socket and the memory have been let go
        self._fault = ""  # what went wrong, unless the peer simply left

        # `send` may be called on any thread, as in `run_coroutine_threadsafe(channel.send(tree), loop)`.
        self._arena_lock = threading.RLock()
        self._unsent_bytes = 0
        self._abandoned: _Abandoned = []

        memory = create_memory()
        self._arena = Arena(memory, keep=self._capacity)
        self._link = Link(sock, memory)
        _channels.add(self)

    def send(self, tree: Any) -> Coroutine[Any, Any, None]:
        """Copy `tree`, as it is at this call, into shared memory. Await the result to pass it on.

        That waits while `capacity` is taken. If it raises or is cancelled, the peer gets nothing of this
        message. The arrays may be Tensors, on either side of any device, or another library's, which are
        read before the call returns, as in `rt.tensor`.

        Raises:
            TypeError: `tree` holds something else. This is raised at the call.
            ValueError: The message is larger than `capacity`. This is raised at the call.
            ConnectionError: The peer has gone.
            ClosedError: The channel was closed on this side.
        """
        message = messages.Outgoing(self._engine, tree)
        if footprint(message.nbytes) > self._capacity:
            raise ValueError(
                f"send: the message takes {footprint(message.nbytes)} bytes, so it can never fit in the "
                f"channel's capacity of {self._capacity}; raise capacity=, or send it in parts"
            )
        unsent = self._allocate(message.nbytes)
        if isinstance(unsent, _Unsent):
            try:
                message.write(unsent.block, unsent.copies)
            except BaseException:
                unsent.abandon()
                raise
            finally:
                del unsent.block
        return self._send(unsent)

    def _allocate(self, nbytes: int) -> _Unsent | ValueError | None:
        """A new block. Or the damage that was found, or None if the channel has ended."""
        if self._ended:  # perhaps by a fork, which may have left the lock held
            return None
        with self._arena_lock:
            if self._ended:
                return None
            try:
                self._free_abandoned()
                offset = self._arena.allocate(nbytes)
            except ValueError as damage:
                return damage
            self._unsent_bytes += footprint(nbytes)
            return _Unsent(offset, self._arena.array(offset), self._abandoned)

    async def _send(self, message: _Unsent | ValueError | None) -> None:
        if not isinstance(message, _Unsent):
            self._attach("send")
            self._check_connected()
            raise self._broken(message)
        try:
            self._attach("send")
            async with self._sending:
                if not self._has_room(message):
                    await self._wait_for_room(message)
                for copy in message.copies:
                    if not copy.done():
                        copy.add_done_callback(self._notify)
                    while not copy.done():
                        await self._wait_for_news()
                        self._check_connected()
                    copy.result()
                if self._link.may_have_ended() and self._hear():  # the end may be behind a ring
                    self._hear()
                self._check_connected()
                with self._arena_lock:
                    self._arena.post(message.offset)
                    self._unsent_bytes -= message.footprint
                    message.offset = 0
                self._link.ring()
        except BaseException:
            for copy in message.copies:
                if not copy.done():
                    copy.add_done_callback(self._free_abandoned)
            message.abandon()
            self._free_abandoned()
            raise

    def _free_abandoned(self, _: object = None) -> None:
        """Free the unsent blocks that nothing is writing to any more."""
        for entry in self._abandoned.copy():
            offset, nbytes, copies = entry
            if not all(copy.done() for copy in copies):
                continue
            copies.clear()  # a failed copy's traceback leads back to this list
            if self._ended:
                release_dropped()  # the copies' hold on the memory
                continue
            with self._arena_lock:
                if entry in self._abandoned:  # another thread may have come first
                    self._abandoned.remove(entry)
                    self._arena.free(offset)
                    self._unsent_bytes -= nbytes

    def _in_use(self) -> int:
        """The bytes of the messages that were posted, and have not come back."""
        self._check_connected()
        try:
            with self._arena_lock:
                return self._arena.in_use - self._unsent_bytes
        except ValueError as error:
            raise self._broken(error) from None

    def _broken(self, damage: ValueError | None) -> ConnectionError:
        self._end(damage)
        return ConnectionAbortedError(f"send: {self._fault}")

    def _has_room(self, message: _Unsent) -> bool:
        return self._in_use() + message.footprint <= self._capacity

    async def _wait_for_room(self, message: _Unsent) -> None:
        self._stalled_since, in_use = monotonic(), self._in_use()
        self._remind()  # before the next look, so that a block which comes back after it rings
        try:
            while not self._has_room(message):
                if (now_in_use := self._in_use()) < in_use:
                    self._stalled_since, in_use = monotonic(), now_in_use
                    continue
                await self._wait_for_news()
        finally:
            if self._reminder is not None:
                self._reminder.cancel()
            if not self._ended:
                self._arena.report_stall(None)

    def _remind(self) -> None:
        # What another library or a native thread drops is released only when the receiver next runs.
        if not self._ended:
            stalled = monotonic() - self._stalled_since
            self._arena.report_stall(stalled)
            self._link.ring()
            delay = min(max(stalled / 2, _FIRST_REMINDER), _LONGEST_REMINDER)
            self._reminder = asyncio.get_running_loop().call_later(delay, self._remind)

    async def receive(self, framework: FrameworkName | None = None) -> Any:
        """The next tree. Its arrays are on the host, and stay valid whatever becomes of the peer.

        The message's memory goes back to the sender when all of its arrays have been dropped, so copy the
        ones that you keep for long. `rt.tensor(array, on_device=True)` uploads one. Cancelling loses no
        message.

        Args:
            framework: "numpy", "torch", "jax" or "cupy" gives that library's arrays in place of Tensors.

        Raises:
            EOFError: The peer has gone, and all that it sent has been received.
            FormatError: This message is damaged. The next may be sound.
            ConnectionError: The peer is no channel, or has damaged the shared memory.
            ClosedError: The channel was closed on this side.
        """
        adopt = Tensor if framework is None else as_framework("receive", framework).adopt
        self._attach("receive")
        async with self._receiving:
            release_dropped()
            while not self._has_message():
                self._check_open("receive")
                if self._fault:
                    raise ConnectionAbortedError(f"receive: {self._fault}")
                if self._ended:
                    raise EOFError("receive: the peer has gone, and all of its messages have been received")
                await self._wait_for_news()
            return self._take_message(lambda array: adopt(wrap_array(self._engine, array)))

    def _take_message(self, convert: Callable[[Array], Any]) -> Any:
        # After any other error, such as a dtype that this framework lacks, the message stays in the inbox.
        try:
            tree = messages.read(self._inbox[0], convert)
        except FormatError as error:
            damage = str(error)
        else:
            forks.copy_for_children(self._inbox.popleft())
            return tree
        self._inbox.popleft()
        raise FormatError(damage)  # a new one, since the first one's frames hold the message's memory

    def _has_message(self) -> bool:
        if not self._inbox and not self._ended:
            try:
                self._fill_inbox()
            except (OSError, ValueError) as error:
                self._end(error)
        return bool(self._inbox)

    def _fill_inbox(self) -> None:
        if self._peer is not None:
            self._inbox.extend(map(self._peer.claim, self._peer.take_posted()))

    def _attach(self, operation: str) -> None:
        """Listen to the socket on the running loop, from the first use on."""
        self._check_open(operation)
        loop = asyncio.get_running_loop()
        if self._loop is None and not self._ended:
            self._watch(loop)
            self._hear()
        elif loop is not self._loop and not self._ended:
            raise RuntimeError(f"{operation}: this channel belongs to the event loop that first used it")

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._unwatch()
        loop.add_reader(self._link.incoming.fileno(), self._hear)
        self._loop, self._watched = loop, self._link.incoming.fileno()

    def _unwatch(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._watched)

    def _hear(self) -> bool:
        """Act on what the socket has, and return whether that was a ring."""
        if self._ended:
            return False
        try:
            if self._peer is None:
                if (memory := self._link.read_greeting()) is None:
                    return False
                self._peer = PeerArena(memory, self._link.ring)
                self._watch(asyncio.get_running_loop())
                self._notify()
            if not self._link.read_rings():
                return False
        except (OSError, ValueError) as error:
            self._end(error)
            return False
        self._notify()
        if (stalled := self._peer.stall) is not None:
            self._help_sender(stalled)
        return True

    def _help_sender(self, stalled: float) -> None:
        if self._has_message():  # the sender is only ahead, and collecting garbage would not help it
            release_dropped()
            return
        release_dropped(stalled)
        if stalled > _WARNING_SECONDS and self._receiving.locked() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Channel: receive() is waiting, and the peer has waited %.0f s to send, because arrays of "
                "earlier messages still take its capacity. Drop or copy them, or raise the peer's capacity=",
                stalled,
            )

    def _notify(self, _: object = None) -> None:
        self._news.set()

    async def _wait_for_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _check_open(self, operation: str) -> None:
        if self._closed:
            raise ClosedError(f"{operation}: the channel {self._closed}")

    def _check_connected(self) -> None:
        self._check_open("send")
        if self._fault:
            raise ConnectionAbortedError(f"send: {self._fault}")
        if self._ended:
            raise BrokenPipeError("send: the peer has gone")

    def _end(self, cause: Exception | None = None) -> None:
        """Let go of the socket and the memory. If the peer has left, its last messages are kept."""
        if isinstance(cause, ConnectionError):
            try:
                self._fill_inbox()
                cause = None
            except (OSError, ValueError) as error:
                cause = error
        if cause is not None:
            culprit = "the peer broke the channel" if isinstance(cause, ValueError) else "the channel failed"
            self._fault = f"{culprit}: {cause}"
        self._unwatch()
        if self._loop is not None and not self._loop.is_closed():
            self._notify()
        self._link.hang_up()
        with self._arena_lock:
            self._close_memory()
        release_dropped()  # or the last copy would keep the memory until the runtime's next call

    def _close_memory(self) -> None:
        self._ended = True
        self._arena.close()
        if self._peer is not None:
            self._peer.close()

    def _disown(self) -> None:
        # In a forked child, whose copies of the sockets would hide the parent's death from the peer.
        self._closed = "belongs to the process that this one was forked from"
        self._link.close()
        self._close_memory()
        self._inbox.clear()

    async def aclose(self) -> None:
        """Close the channel. The peer can still receive what was sent, and received arrays stay valid.

        Calls that are waiting, and later ones, raise ClosedError. Unreceived messages are dropped.
        """
        self._closed = self._closed or "is closed"
        if not self._ended:
            self._end()
        self._inbox.clear()

    async def __aenter__(self) -> Self:
        self._attach("Channel")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        state = "closed" if self._closed else "disconnected" if self._ended else "open"
        return f"<Channel {state}, capacity={self._capacity}>"


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _disown_all() -> None:
    for channel in _channels:
        channel._disown()


os.register_at_fork(after_in_child=_disown_all)
