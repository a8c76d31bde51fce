"""A block whose work is written to a file as a timeline."""

import os
from pathlib import Path
from types import TracebackType

from aiotensor._native.bindings.engine import Engine
from aiotensor._native.trace.recorder import Recording
from aiotensor.arguments import as_integer
from aiotensor.cancellation import finish
from aiotensor.threads import ThreadPool

_MOST_RECORDS = 2**32 - 1

_writers = ThreadPool(4, "trace", idle_seconds=0)


class Trace:
    """The context manager that `Runtime.trace` returns. It records the block, and writes the file at its end.

    `with` writes on the calling thread, and `async with` on another, so that the loop keeps running.
    """

    def __init__(self, engine: Engine, path: str | os.PathLike[str], max_records: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"trace: needs the path of a file, got {type(path).__name__}")
        self._engine = engine
        self._path = Path(path).absolute()  # the block may change directory
        self._max_records = min(as_integer("trace", "max_records", max_records, least=1), _MOST_RECORDS)

    def __enter__(self) -> None:
        recording = Recording(self._engine, self._max_records)
        try:
            self._path.open("ab").close()  # fail early; emptying an old trace is slow, so `_write` does it
        except BaseException:
            recording.stop()
            raise
        self._recording = recording

    def _write(self, recording: Recording) -> None:
        with self._path.open("wb") as file:
            recording.write(file)

    def __exit__(self, *exception: object) -> None:
        if self._recording.stop():
            self._write(self._recording)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is GeneratorExit:  # a coroutine that is being closed may not wait
            self.__exit__()
        elif self._recording.stop():
            await finish(_writers.submit(self._write, self._recording))
