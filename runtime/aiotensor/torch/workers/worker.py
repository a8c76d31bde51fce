"""What a worker process runs: it sets itself up as PyTorch's do, and answers tasks in order."""

import fcntl
import os
import pickle
import random
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from aiotensor.data.generators import Generators, Snapshot
from aiotensor.interop import torch_internals
from aiotensor.torch.fetch import BatchFetcher, Recipe, StreamEnded
from aiotensor.torch.order import Task
from aiotensor.torch.resume import Seed, WorkerPlace
from aiotensor.torch.workers import forks
from aiotensor.torch.workers.blocks import Packer, Parcel

# Each message on the socket is its length and then a pickle. The parent sends a `BeginPass`, or a ticket and
# a `Task`. The worker answers with the ticket, a `Parcel` (None if its stream has ended) and a mark.
LENGTH = struct.Struct("=Q")


def frame(pickled: Any) -> bytes:
    return LENGTH.pack(len(pickled)) + bytes(pickled)


class BeginPass(NamedTuple):
    seed: Seed
    places: Sequence[WorkerPlace]  # of each worker


class WorkerFailure(NamedTuple):
    """Stands in a parcel in place of a batch."""

    error: Any  # PyTorch's ExceptionWrapper, which has the type and the text of the traceback


class Setup(NamedTuple):
    recipe: Recipe
    init: Callable[[int], None] | None
    worker: tuple[int, int]  # its number, and of how many
    first_pass: BeginPass


def _die_with_parent(lifeline: socket.socket) -> None:
    """Have the kernel kill this process when the other end closes, even in a call that holds the GIL.

    PR_SET_PDEATHSIG would follow the thread that started the worker, or the fork server.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        lifeline.recv(1)  # nothing is ever sent, so this returns only if it has closed already
        os._exit(0)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)  # or the parent's event loop would hear of this process's signals
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Ctrl-C goes to the whole group, and is the parent's to act on. SIG_IGN would pass on to subprocesses.
    signal.signal(signal.SIGINT, lambda number, frame: None)


def _seed_generators(seed: Seed, number: int) -> None:
    base = seed.base
    if seed.passes:  # it takes the place of a persistent worker, whose first draws it must not repeat
        base = int(np.random.SeedSequence(list(seed)).generate_state(1, np.uint64)[0]) >> 1
    random.seed(base + number)
    torch.manual_seed(base + number)
    # NumPy's generator is the same as Python's, and must not get the same seed.
    high, low = divmod(base, 2**32)
    np.random.seed(np.random.SeedSequence([number, low, high, 0]).generate_state(4))


class _WorkerState:
    def __init__(self, setup: Setup, packer: Packer) -> None:
        self._setup = setup
        self._packer = packer
        self._fetcher: BatchFetcher | None = None
        self._failure: WorkerFailure | None = None  # of setting up, which every task is answered with
        self._is_set_up = False
        self._at_start: Snapshot = {}  # the generators, as this pass began
        dataset, (number, count), base = setup.recipe.dataset, setup.worker, setup.first_pass.seed.base
        torch.set_num_threads(1)
        _seed_generators(setup.first_pass.seed, number)
        torch_internals.become_worker(number, count, base + number, dataset)
        if torch_internals.collates_tensors_as_usual():
            torch_internals.collate_functions[torch.Tensor] = packer.stack
        try:
            if setup.init is not None:
                setup.init(number)
        except Exception:
            self._failure = self._caught()
        else:
            self._is_set_up = True
            self.begin_pass(setup.first_pass)

    def _caught(self) -> WorkerFailure:
        error = torch_internals.wrap_exception(f"in DataLoader worker process {self._setup.worker[0]}")
        try:
            pickle.dumps(error)
        except Exception:  # its class is local to a function
            error.exc_type = RuntimeError
        return WorkerFailure(error)

    def begin_pass(self, message: BeginPass) -> None:
        if not self._is_set_up:
            return
        recipe, place = self._setup.recipe, message.places[self._setup.worker[0]]
        try:
            if isinstance(recipe.dataset, IterableDataset):
                generators = Generators({"dataset": recipe.dataset})
                generators.restore(place.generators)
                self._at_start = generators.snapshot()
            self._fetcher, self._failure = BatchFetcher(recipe, message.seed, place, self._setup.worker), None
        except Exception:
            self._failure = self._caught()

    def answer(self, task: Task | None) -> tuple[Parcel | None, Any]:
        if task is None:
            return self._packer.pack(lambda: self._at_start), None
        failure = self._failure
        if failure is None and self._fetcher is not None:
            try:
                return self._packer.pack(partial(self._fetcher.fetch, task)), self._fetcher.mark
            except StreamEnded:
                generators = Generators({"dataset": self._setup.recipe.dataset})
                return None, WorkerPlace(0, self._fetcher.mark, generators.snapshot())
            except Exception:
                failure = self._caught()
        return self._packer.pack(lambda: failure), None


def serve(setup: Setup, link: socket.socket, lifeline: socket.socket) -> None:
    """The process's main function. It returns when the parent closes `link`."""
    _die_with_parent(lifeline)
    _reset_signals()
    forks.close_in_children(link, lifeline)
    with link, suppress(ConnectionError):
        _, descriptors, _, _ = socket.recv_fds(link, 1, 1)
        if not descriptors:
            return
        # A program that the dataset starts must not keep them, or this process's death would go unseen.
        for descriptor in (link.fileno(), lifeline.fileno(), descriptors[0]):
            os.set_inheritable(descriptor, False)
        state = _WorkerState(setup, Packer(descriptors[0]))
        while True:
            message = pickle.loads(_read(link, *LENGTH.unpack(_read(link, LENGTH.size))))
            if isinstance(message, BeginPass):
                state.begin_pass(message)
            else:
                ticket, task = message
                link.sendall(frame(pickle.dumps((ticket, *state.answer(task)))), socket.MSG_NOSIGNAL)


def _read(link: socket.socket, nbytes: int) -> bytearray:
    data = bytearray()
    while len(data) < nbytes:
        if not (part := link.recv(min(nbytes - len(data), 1 << 20))):
            raise ConnectionResetError
        data += part
    return data
