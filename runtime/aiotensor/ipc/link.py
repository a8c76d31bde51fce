"""A channel's sockets. Messages never cross them: they lie in shared memory, where each appears whole.

Each side sends one greeting over the user's socket, with two descriptors: its memory, and one end of a new
socket pair. A byte on that pair, a *ring*, only means "look at the memory again", so one that finds the pair
full is not needed. The end of that stream means the peer has gone. The user's socket could not tell that,
since a fork or a forgotten `close` leaves copies of it open in other processes.
"""

import array
import os
import select
import socket
import threading
from contextlib import ExitStack, suppress

_GREETING = b"aiotensor channel 1\n"
_WITHOUT_WAITING = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_MOST_READ = 4096  # more than a socket holds of single bytes


def _is_unix_stream(sock: socket.socket) -> bool:
    return (sock.family, sock.type) == (socket.AF_UNIX, socket.SOCK_STREAM)


def check_socket(sock: object) -> None:
    if not isinstance(sock, socket.socket):
        raise TypeError(
            f"Channel: sock must be a socket.socket, got {type(sock).__name__}; socket.socketpair() makes two"
        )
    if not _is_unix_stream(sock):
        raise ValueError(
            f"Channel: sock must be a Unix stream socket, since only those can share memory, got {sock!r}. "
            "Between machines, use at.dumps and at.loads"
        )
    try:
        sock.getpeername()
    except OSError as error:
        raise ValueError(f"Channel: sock must be open and connected ({error.strerror})") from None


class Link:
    """Owns the sockets, and greets the peer with `memory`.

    Nothing here blocks, and only `ring` may be called from another thread.
    """

    def __init__(self, sock: socket.socket, memory: int) -> None:
        self._given = sock
        self.incoming = sock  # to be watched: the user's socket until the greeting, then the peer's pair
        self._hang_ups = select.poll()
        # Keeps `ring` from writing to a descriptor that was just closed. A finaliser may ring inside a ring.
        self._lock = threading.RLock()
        self._outgoing, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(self._outgoing.close)
            self._outgoing.setblocking(False)
            sock.setblocking(False)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [memory, theirs.fileno()]))
            with suppress(ConnectionError):  # what the peer sent before it left can still be read
                sock.sendmsg([_GREETING], [rights], _WITHOUT_WAITING)
            on_failure.pop_all()

    def read_greeting(self) -> int | None:
        """The descriptor of the peer's memory, or None if it has not come yet. This replaces `incoming`.

        Raises:
            ConnectionError: The peer has gone.
            ValueError: It is not a channel.
        """
        descriptors = array.array("i")
        room = socket.CMSG_LEN(2 * descriptors.itemsize)
        try:
            data, rights, flags, _ = self._given.recvmsg(
                len(_GREETING), room, socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT
            )
        except BlockingIOError:
            return None
        for level, kind, content in rights:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                descriptors.frombytes(content)
        if data == _GREETING and len(descriptors) == 2 and self._listen_to(descriptors[1]):
            return descriptors[0]
        for descriptor in descriptors:
            os.close(descriptor)
        if not data:
            raise BrokenPipeError
        if data == _GREETING and flags & socket.MSG_CTRUNC:
            raise OSError("no file descriptor was free for the peer's memory; raise `ulimit -n`")
        raise ValueError(f"it began with {data!r}, and is not an at.Channel of this version")

    def _listen_to(self, descriptor: int) -> bool:
        """Take the descriptor over, if it is the right kind of socket."""
        try:
            incoming = socket.socket(fileno=descriptor)
        except OSError:
            return False
        if not _is_unix_stream(incoming):
            incoming.detach()
            return False
        incoming.setblocking(False)
        self.incoming = incoming
        self._hang_ups.register(incoming, select.POLLRDHUP)
        return True

    def ring(self) -> None:
        """Have the peer look at the shared memory."""
        with self._lock, suppress(OSError):
            self._outgoing.send(b"\0", _WITHOUT_WAITING)

    def read_rings(self) -> bool:
        """Whether the peer has rung. Raises ConnectionError once it has gone."""
        try:
            if self.incoming.recv(_MOST_READ, socket.MSG_DONTWAIT):
                return True
        except BlockingIOError:
            return False
        raise BrokenPipeError

    def may_have_ended(self) -> bool:
        """False if the peer has greeted and is still there. It is quicker than finding nothing to read."""
        return self.incoming is self._given or bool(self._hang_ups.poll(0))

    def hang_up(self) -> None:
        """Tell the peer that this side has gone, even if another process has copies of the sockets."""
        for sock in self._given, self._outgoing:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self.close()

    def close(self) -> None:
        """Close this process's descriptors. It takes no lock, so that a forked child may call it."""
        for sock in self._given, self._outgoing, self.incoming:
            sock.close()
