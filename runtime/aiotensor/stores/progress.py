"""Shows how far long work has come, on a terminal."""

import sys
import threading
import time
from typing import Self

_QUIET_SECONDS = 2.0  # work that ends sooner shows nothing
_REDRAW_SECONDS = 0.2


class ProgressLine:
    """A context manager around work on `total` bytes, or things of another `unit`. 0 is an unknown number."""

    def __init__(self, what: str, total: int, unit: str = "MB") -> None:
        self._what, self._total, self._unit = what, total, unit
        self._done = 0
        self._lock = threading.Lock()
        self._next_draw = time.monotonic() + _QUIET_SECONDS
        self._is_drawn = False

    def advance(self, count: int) -> None:
        """Any thread may call it."""
        with self._lock:
            self._done += count
            if time.monotonic() >= self._next_draw and sys.stderr is not None and sys.stderr.isatty():
                self._draw()

    def _draw(self, end: str = "") -> None:
        self._next_draw, self._is_drawn = time.monotonic() + _REDRAW_SECONDS, True
        scale = 1e6 if self._unit == "MB" else 1
        amount = f"{self._done / scale:,.0f}"
        if self._total > 0:
            amount += f" of {self._total / scale:,.0f} {self._unit} ({self._done / self._total:.0%})"
        else:
            amount += f" {self._unit}"
        print(f"\r{self._what}: {amount}\x1b[K", end=end, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_drawn:
            self._draw("\n")
