"""Starts worker processes, talks to them without ever blocking on one, and ends them."""

import itertools
import math
import os
import pickle
import select
import signal
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from aiotensor.errors import ClosedError, add_note
from aiotensor.ipc.shared_memory import create_memory
from aiotensor.threads import GRACE
from aiotensor.torch.fetch import Recipe
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.order import Task
from aiotensor.torch.workers import forks, pickling
from aiotensor.torch.workers.blocks import Unpacker
from aiotensor.torch.workers.worker import LENGTH, BeginPass, Setup, WorkerFailure, frame, serve

_LONGEST_POLL = 86_400  # seconds; poll() takes an int of milliseconds


class Reply(NamedTuple):
    ticket: int
    load: Callable[[], Any] | None
    mark: Any  # of the worker's dataset after the batch; or if its stream has ended, a WorkerPlace

    @property
    def has_ended(self) -> bool:
        """Whether the worker's stream had no batch left for this task."""
        return self.load is None

    def open(self) -> Any:
        """The batch. If the worker raised an exception, this raises its like, with the traceback as text."""
        assert self.load is not None
        if isinstance(batch := self.load(), WorkerFailure):
            batch.error.reraise()
        return batch


class _Child:
    """The parent's handle on one worker."""

    def __init__(self, context: Any, setup: Setup) -> None:
        self.number = setup.worker[0]
        self.is_gone = False
        self.unsent = bytearray()
        self._unread = bytearray()
        self._memory = Unpacker(create_memory())
        self.link, their_link = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        forks.close_in_children(self.link, self._lifeline, their_link, their_lifeline)
        try:
            with their_link, their_lifeline, forks.passing_on(their_link, their_lifeline):
                for end in (self.link, their_link, their_lifeline):
                    end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                socket.send_fds(self.link, [b"m"], [self._memory.descriptor])
                self.link.setblocking(False)
                self.process = context.Process(
                    target=serve, args=(setup, their_link, their_lifeline), daemon=True
                )
                self.process.start()
        except BaseException as error:
            self._release()
            if isinstance(error, AttributeError | TypeError | pickle.PicklingError):
                add_note(
                    error,
                    "DataLoader: workers that are not forked get the dataset, collate_fn and worker_init_fn "
                    "by pickle. Define those at the top of a module, or pass multiprocessing_context='fork'",
                )
            raise

    def send(self, message: Any) -> None:
        self.unsent += frame(pickling.dumps(message))
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.link.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:  # reading finds that it has gone, after its last replies
            self.unsent.clear()

    def read(self) -> list[Reply]:
        try:
            data = self.link.recv(1 << 16)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.is_gone = not data
        self._unread += data
        replies, unread = [], self._unread
        while len(unread) >= LENGTH.size and len(unread) >= (
            end := LENGTH.size + LENGTH.unpack_from(unread)[0]
        ):
            ticket, parcel, mark = pickle.loads(unread[LENGTH.size : end])
            del unread[:end]
            replies.append(Reply(ticket, parcel and self._memory.claim(parcel), mark))
        return replies

    def describe(self) -> str:
        return f"worker {self.number} (pid {self.process.pid})"

    def exit_message(self) -> str:
        self.process.join(GRACE)
        code = self.process.exitcode
        if code is None or code >= 0:
            cause = f"with exit code {code}. Whatever it printed, above, may say why"
        else:
            name = next((known.name for known in signal.Signals if known == -code), -code)
            cause = f"because it was killed by signal {name}"
            if code == -signal.SIGKILL:
                cause += ". If the system ran out of memory, lower num_workers or prefetch_factor"
        return f"DataLoader {self.describe()} exited unexpectedly, {cause}"

    def hang_up(self) -> None:
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)

    def end(self, deadline: float) -> None:
        self.process.join(max(deadline - time.monotonic(), 0))
        if self.process.exitcode is None:
            self.process.kill()
            self.process.join()
        self._release()

    def _release(self) -> None:
        self.link.close()
        self._lifeline.close()
        self._memory.close()


def _end_all(children: list[_Child], owner: int) -> None:
    if os.getpid() != owner:
        return
    for child in children:
        child.hang_up()
    deadline = time.monotonic() + GRACE  # for the batches that they are in the middle of
    while children:
        children.pop().end(deadline)
    forks.release_inherited()


class WorkerPool:
    """A loader's worker processes. They end when it is closed or dropped, and with this process."""

    def __init__(self, options: LoaderOptions, first_pass: BeginPass) -> None:
        self._children: list[_Child] = []
        self._tickets = itertools.count()
        self._death: str | None = None
        self._is_interrupted = False
        self._owner = os.getpid()
        self._end = weakref.finalize(self, _end_all, self._children, self._owner)
        try:
            for number in range(options.num_workers):
                worker = number, options.num_workers
                setup = Setup(Recipe.of(options), options.worker_init, worker, first_pass)
                self._children.append(_Child(options.context, setup))
        except BaseException:
            self.close()
            raise

    def can_serve(self, options: LoaderOptions) -> bool:
        """Whether the workers are all there for another pass."""
        is_whole = len(self._children) == options.num_workers and not any(c.is_gone for c in self._children)
        return is_whole and not self._is_interrupted and os.getpid() == self._owner

    def begin_pass(self, message: BeginPass) -> None:
        """Workers first finish the tasks that they have, as PyTorch's do, which moves their generators."""
        for child in self._children:
            child.send(message)

    def submit(self, worker: int, task: Task | None) -> int:
        """Returns the ticket that the reply will have. None asks for the generators as the pass began."""
        ticket = next(self._tickets)
        self._children[worker].send((ticket, task))
        return ticket

    def describe(self, worker: int) -> str:
        return self._children[worker].describe()

    def check(self) -> None:
        """Raise if a worker has gone, and end the others."""
        if self._is_interrupted:
            raise ClosedError("DataLoader: the iterator was closed")
        if gone := [child for child in self._children if child.is_gone]:
            self._death = gone[0].exit_message()
            self.close()
        if self._death is not None:
            raise RuntimeError(self._death)

    def receive(self, timeout: float | None) -> list[Reply]:
        """The replies that have come. It returns none only if the time has run out or a worker has gone."""
        forks.release_inherited()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        children = {child.link.fileno(): child for child in self._children}
        replies: list[Reply] = []
        while children and not replies and not any(child.is_gone for child in children.values()):
            links = select.poll()
            for link, child in children.items():
                links.register(link, select.POLLIN | (select.POLLOUT if child.unsent else 0))
            left = max(deadline - time.monotonic(), 0)
            for link, events in links.poll(1000 * min(left, _LONGEST_POLL)):
                if events & select.POLLOUT:
                    children[link].flush()
                if events & ~select.POLLOUT:
                    replies += children[link].read()
            if not left:
                break
        return replies

    def interrupt(self) -> None:
        """Wake a `receive` on another thread. The pool is then good only for closing."""
        self._is_interrupted = True
        for child in list(self._children):
            child.hang_up()

    def close(self) -> None:
        self._end()
