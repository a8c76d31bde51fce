"""Batches that worker processes make. Tasks go to the workers in turn, as in PyTorch."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from aiotensor.threads import ThreadPool
from aiotensor.torch.feeds.base import Delivery, Feed, timed_out
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.order import Task, Tasks
from aiotensor.torch.placement import Placement, on_current_stream
from aiotensor.torch.resume import Progress, WorkerPlace
from aiotensor.torch.workers.pool import Reply, WorkerPool


@dataclass(slots=True)
class _Assignment:
    """A task that a worker has been given, until the consumer has its batch."""

    task: Task
    worker: int
    reply: Reply | None = None
    placed: Future[Any] | None = None


class ProcessFeed(Feed):
    """Which worker makes which batch decides the random numbers that it gets, so that must be PyTorch's."""

    def __init__(
        self,
        options: LoaderOptions,
        pool: WorkerPool,
        tasks: Tasks,
        place: Placement,
        reports_to: Progress | None,
        turn: int,
    ) -> None:
        """`reports_to` is told how the workers' generators stood at the start. Worker `turn` begins."""
        self._options = options
        self._pool = pool
        self._tasks = tasks
        self._place = place
        self._placer = ThreadPool(1, "placement") if place.is_needed else None
        self._slots: dict[int, _Assignment] = {}  # by ticket, oldest first
        self._active = set(range(options.num_workers))  # those whose stream has not ended
        self._turn = turn
        self._left_at: dict[int, WorkerPlace] = {}  # by worker
        self._asked: dict[int, int] = {}  # the workers that have yet to report their generators, by ticket
        if reports_to is not None:
            self._asked = {pool.submit(worker, None): worker for worker in range(options.num_workers)}
            reports_to.in_workers = [{} for _ in self._asked]
        self._reports_to = reports_to
        for _ in range(options.lookahead):
            self._dispatch()

    def _dispatch(self) -> None:
        if not self._active or (task := self._tasks.next()) is None:
            return
        count = self._options.num_workers
        turns = [worker for i in range(count) if (worker := (self._turn + i) % count) in self._active]
        worker = turns[0]
        if not self._options.in_order:
            worker = min(turns, key=[slot.worker for slot in self._slots.values()].count)
        self._turn = worker + 1
        self._slots[self._pool.submit(worker, task)] = _Assignment(task, worker)

    def _collect(self, timeout: float | None) -> bool:
        replies = self._pool.receive(timeout)
        for reply in replies:
            if (slot := self._slots.get(reply.ticket)) is not None:  # or it is of an abandoned pass
                slot.reply = reply
            elif reply.ticket in self._asked and self._reports_to is not None:
                self._reports_to.in_workers[self._asked.pop(reply.ticket)] = reply.open()
        return bool(replies)

    def _ready(self) -> int | None:
        """The ticket of the reply to deliver next, if that has come."""
        for ticket, slot in self._slots.items():
            if slot.reply is not None:
                return ticket
            if self._options.in_order:
                break
        return None

    def next(self) -> Delivery | None:
        while self._slots:
            while self._asked or (ticket := self._ready()) is None:
                self._pool.check()
                if not self._collect(self._options.timeout):
                    self._pool.check()
                    slots = self._slots.values()
                    late = next((slot for slot in slots if slot.reply is None), next(iter(slots)))
                    what = f"batch {late.task.number} from {self._pool.describe(late.worker)}"
                    raise timed_out(self._options.timeout, what)
            slot = self._slots.pop(ticket)
            assert slot.reply is not None
            if slot.reply.has_ended:
                self._active.discard(slot.worker)
            if mark := slot.reply.mark:
                self._left_at[slot.worker] = mark if slot.reply.has_ended else WorkerPlace(0, mark)
            self._dispatch()
            if not slot.reply.has_ended:
                return self._outcome(slot, slot.reply)
        return None

    def _outcome(self, slot: _Assignment, reply: Reply) -> Delivery:
        try:
            batch = self._place(reply.open()) if slot.placed is None else slot.placed.result()
        except Exception as error:
            return Delivery(slot.task.number, error=error, worker=slot.worker)
        if self._placer is not None:
            self._place_next(self._placer)
        return Delivery(slot.task.number, batch, worker=slot.worker, mark=reply.mark)

    def _place_next(self, placer: ThreadPool) -> None:
        """Have the next batch pinned or uploaded while the consumer works on this one."""
        self._collect(0)
        if (ticket := self._ready()) is not None:
            slot, place = self._slots[ticket], self._place
            if (reply := slot.reply) and not reply.has_ended and slot.placed is None:
                slot.placed = placer.submit(on_current_stream(lambda: place(reply.open())))

    def at_rest(self) -> list[WorkerPlace]:
        workers = range(self._options.num_workers if self._left_at else 0)
        return [self._left_at.get(worker, WorkerPlace()) for worker in workers]

    def interrupt(self) -> None:
        self._pool.interrupt()

    def close(self) -> None:
        self._slots.clear()
        if self._placer is not None:
            self._placer.shutdown(wait=False, cancel_futures=True)
