"""The stages of a load: wait for earlier calls, check the headers, ask for all the memory, then read."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

import numpy as np

from aiotensor import trees
from aiotensor._native.bindings.engine import Engine
from aiotensor._native.bindings.reservation import Reservation
from aiotensor._native.bindings.view import View
from aiotensor.dtypes import Array
from aiotensor.errors import OutOfMemoryError
from aiotensor.files.background import BackgroundLoad, Progress
from aiotensor.files.holds import HeldTensor, Hold
from aiotensor.files.manifest import open_checkpoint
from aiotensor.files.matching import Node
from aiotensor.files.plan import LoadPlan, LoadRequest
from aiotensor.files.transfer import Transfer
from aiotensor.stores.save_order import OrderedLoad
from aiotensor.stores.sources import ByteSource, Location
from aiotensor.stores.turns import taking_a_turn
from aiotensor.tensor import Tensor
from aiotensor.threads import ThreadPool

Result = TypeVar("Result")

_MIXTURE = "The arrays of into now hold a mixture of old and new values, so load again before you use them"

_local_threads = ThreadPool(32, "files")


def begin_load(
    request: LoadRequest, origin: Location | ByteSource, progress: Progress | None
) -> BackgroundLoad[Any]:
    """Take the load's place among the calls on its path and on its Tensors, and start it."""
    hold = None
    if views := {
        node.path: _view_to_fill(request, node) for node in request.into if isinstance(node.value, Tensor)
    }:
        hold = Hold(request.operation, request.engine, views)
    place = OrderedLoad(origin) if isinstance(origin, Location) else None
    return BackgroundLoad(_Load(request, origin, place, hold, progress is not None).run, progress)


def begin_look(location: Location, read: Callable[[ByteSource], Result]) -> BackgroundLoad[Result]:
    """The same for a call that reads only headers."""
    place = OrderedLoad(location)

    def open_and_read() -> Result:
        with contextlib.closing(open_checkpoint(location)) as source:
            return read(source)

    async def look(_: object) -> Callable[[], Result]:
        try:
            await _wait_for_saves(place)
            async with _threads_for(location, None) as threads:
                result = await asyncio.wrap_future(threads.submit(open_and_read))
        finally:
            place.release()
        return lambda: result

    return BackgroundLoad(look)


def _view_to_fill(request: LoadRequest, node: Node) -> View:
    view: View = node.value._view
    where = f"{request.operation}: {trees.spell_path(node.path, 'into')}"
    if view.engine is not request.engine:
        raise ValueError(f"{where} is another runtime's")
    if view.read_only:
        raise TypeError(f"{where} is read-only, so it cannot be filled in place")
    return view


async def _wait_for_saves(place: OrderedLoad | None) -> None:
    if place is not None and place.earlier_saves:
        await asyncio.wait(place.earlier_saves)  # their errors are for those who called them


@contextlib.asynccontextmanager
async def _threads_for(origin: Location | ByteSource, engine: Engine | None) -> AsyncIterator[Executor]:
    async with (
        taking_a_turn(origin, engine) if isinstance(origin, Location) else contextlib.nullcontext() as threads
    ):
        yield threads or _local_threads


class _Load:
    def __init__(
        self,
        request: LoadRequest,
        origin: Location | ByteSource,
        place: OrderedLoad | None,
        hold: Hold | None,
        reports: bool,
    ) -> None:
        self._request, self._origin, self._place, self._hold = request, origin, place, hold
        self._reports = reports

    async def run(self, load: BackgroundLoad[Any]) -> Callable[[], Any]:
        failure = None
        try:
            await _wait_for_saves(self._place)
            held = {} if self._hold is None else await self._hold.acquire()
            async with _threads_for(self._origin, self._request.engine) as threads:
                return await self._read(load, held, threads)
        except BaseException as error:
            failure = str(error)
            if load.has_written:
                _add_to_message(error, _MIXTURE)
            raise
        finally:
            if self._place is not None:
                self._place.release()
            if self._hold is not None:
                await self._hold.release(load.has_written, failure)

    async def _read(
        self, load: BackgroundLoad[Any], held: dict[trees.TreePath, HeldTensor], threads: Executor
    ) -> Callable[[], Any]:
        request = self._request
        source, plan = await asyncio.wrap_future(threads.submit(self._prepare, held))
        try:
            # An open file is safe from later saves. And `progress` may wait for the caller, who must then be
            # free to wait for a save.
            is_open = not source.is_remote and all(read.entry.source is source for read in plan.reads)
            if self._place is not None and (is_open or self._reports):
                self._place.release()
            await _reserve(request.engine, plan, source.path)
            reads, on_write = plan.reads, None
            if plan.fills:
                await _check_values(request.engine, plan, threads)
                reads, on_write = [read._replace(checks=False) for read in reads], load.begin_writing
            await Transfer(request.engine, reads, threads, load.report, on_write).run()
            await asyncio.wrap_future(threads.submit(plan.build))
            return plan.hand_over
        except BaseException:
            for view in plan.new_views:  # the traceback would keep them
                view.free(None)
            raise
        finally:
            source.close()

    def _prepare(self, held: dict[trees.TreePath, HeldTensor]) -> tuple[ByteSource, LoadPlan]:
        """All that can be done before there is memory. It takes time in proportion to the tensors' number."""
        source = open_checkpoint(self._origin) if isinstance(self._origin, Location) else self._origin
        try:
            return source, LoadPlan(source, self._request, held)
        except BaseException:
            source.close()  # the traceback would keep it open
            raise


async def _reserve(engine: Engine, plan: LoadPlan, path: str) -> None:
    # All at once: two loads that each took half of the room would wait for each other.
    try:
        reservation = Reservation(engine, plan.new_views)
        try:
            await reservation.granted
        finally:
            reservation.withdraw()
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error}, or load less of {path} with names= or slices=") from None


async def _check_values(engine: Engine, plan: LoadPlan, threads: Executor) -> None:
    """Before the first write, read what could be refused for its values."""
    await Transfer(engine, [read._replace(writes=False) for read in plan.reads if read.checks], threads).run()
    problems = []
    for check in plan.tie_checks():
        await Transfer(engine, check.reads, threads).run()
        if not await asyncio.wrap_future(threads.submit(_have_same_bytes, *check.values)):
            problems.append(check.problem)
    if problems:
        raise ValueError("\n".join(problems))


def _have_same_bytes(one: Array, other: Array) -> bool:
    return np.array_equal(one.reshape(-1).view(np.uint8), other.reshape(-1).view(np.uint8))


def _add_to_message(error: BaseException, sentence: str) -> None:
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f". {sentence}"
    else:
        error.args = (f"{error}. {sentence}",)
