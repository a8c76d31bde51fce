"""The `map` stage: which items are in flight, in what order they leave, and what an error does."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from aiotensor.pipeline.functions import is_async as is_async
from aiotensor.pipeline.stages.base import STRIDE, Stage, deliverable
from aiotensor.pipeline.stages.map_workers import Workers, WorkItem
from aiotensor.pipeline.task_group import TaskGroup


def _label(error: BaseException, item: Any) -> None:
    """Set `error.item`, unless the error's own class or author has given it one."""
    fields = vars(error)  # its class may be frozen
    if "_item_is_from_pipeline" in fields or not hasattr(error, "item"):
        fields.update(item=item, _item_is_from_pipeline=True)


class Map(Stage):
    """Gives items to its `Workers` as jobs, and moves their results to `ready`."""

    def __init__(
        self,
        name: str,
        group: TaskGroup,
        upstream: Stage,
        *,
        fn: Callable[[Any], Any],
        concurrency: int,
        ordered: bool,
        on_error: Callable[[Exception], object] | None,
    ) -> None:
        # Twice the concurrency: each worker finds its next item waiting, and one slow item
        # does not at once idle the others.
        super().__init__(name, group, upstream, 2 * concurrency)
        self.concurrency = concurrency
        self._upstream = upstream
        self._ordered = ordered
        self.keeps_order = ordered
        self._on_error = on_error
        self._threaded = not is_async(fn)
        self._workers = Workers(name, group, fn, concurrency, stop_at_error=on_error is None)
        self._jobs: dict[int, WorkItem] = {}
        self._admitted = self._unfinished = self._next_out = 0

    def step(self) -> bool:
        workers, upstream = self._workers, self._upstream
        if workers.interrupted:
            self.end(RuntimeError(f"Pipeline: a task of {self.name} was cancelled from outside the pipeline"))
            return True
        moved = bool(workers.finished)
        if moved:
            self._collect()
            if self.ended:
                return True
        self._fit_window()
        room = self.capacity - len(self._jobs) - len(self.ready)
        if room > 0:
            if self._unfinished < self.concurrency:
                upstream.flush_overdue()
            if upstream.ready:
                self._admit(min(room, len(upstream.ready), STRIDE))
                moved = True
        if self._threaded:
            workers.staff_threads(self._unfinished)
        if workers.for_tasks:
            workers.staff_tasks()
        if not self._jobs and upstream.spent:
            self.end(upstream.error)
            return True
        return moved

    def _admit(self, count: int) -> None:
        jobs, take = self._jobs, self._upstream.ready.popleft
        submit = self._workers.for_threads.put if self._threaded else self._workers.for_tasks.append
        for position in range(self._admitted, self._admitted + count):
            jobs[position] = job = WorkItem(position, take())
            submit(job)
        self._admitted += count
        self._unfinished += count

    def _collect(self) -> None:
        finished, jobs = self._workers.finished, self._jobs
        for _ in range(min(len(finished), STRIDE)):
            job = finished.popleft()
            self._busy_seconds += job.seconds
            job.began = 0.0
            if job.error is not None:
                self._report(job, job.error)
            if job.awaitable is not None:
                self._workers.for_tasks.append(job)
                continue
            job.done = True
            self._unfinished -= 1
            if self._ordered and job.position != self._next_out:
                continue
            while True:
                del jobs[job.position]
                if job.error is not None:
                    self.end(job.error)
                    return
                if not job.skipped:
                    self.ready.append(job.value)
                    self._items += 1
                else:
                    self._tally(job.position + 1)
                if not self._ordered:
                    break
                self._next_out += 1
                following = jobs.get(self._next_out)
                if following is None or not following.done:
                    break
                job = following

    def _report(self, job: WorkItem, error: BaseException) -> None:
        """Pass a job's error to `on_error` and skip the job, or else start no job after it."""
        if job.skipped:  # so this error is an async on_error's own
            error = deliverable(error, f"on_error of {self.name}")
        else:
            self._failed += 1
            error = deliverable(error, self.name)
            if self._on_error is not None and isinstance(error, Exception):
                label = partial(_label, error, job.value)
                try:
                    label()
                    outcome = self._on_error(error)
                except BaseException as raised:
                    if raised is not error and raised.__context__ is None:
                        object.__setattr__(raised, "__context__", error)  # its class may be frozen
                    error = deliverable(raised, f"on_error of {self.name}")
                else:
                    job.skipped = True
                    job.error = job.value = None
                    if isinstance(outcome, Awaitable):
                        # Items that awaited one failed future share one error, so each handler relabels it.
                        job.awaitable, job.on_resume = outcome, label
                    return
        job.error = error
        self._workers.last_wanted = min(self._workers.last_wanted, job.position)
        self._upstream.discard()

    def _halt(self) -> None:
        self._workers.halt()

    def release(self) -> None:
        for job in self._jobs.values():
            if isinstance(job.awaitable, Coroutine):
                job.awaitable.close()  # It never started, and would warn of that.
        self._jobs.clear()
        self._workers.for_tasks.clear()
        self._workers.finished.clear()

    def _waiting(self) -> tuple[float, float]:
        idle = max(1 - self._unfinished / self.concurrency, 0.0)
        full = len(self._jobs) + len(self.ready) >= self.capacity
        return (0.0, idle) if full else (idle, 0.0)

    def _unfinished_seconds(self, now: float) -> float:
        return sum(max(now - job.began, 0.0) for job in list(self._jobs.values()) if job.began)
