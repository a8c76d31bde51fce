"""Lets a pipeline's source count an item only when what was made of it has left the pipeline."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar


class BlindRead:
    """A pass whose source takes no receipts. A loader inside that source cannot tell what has left."""

    is_drained = False


blind_read: ContextVar[BlindRead | None] = ContextVar("blind_read", default=None)  # set while it is read


class Receipts:
    """An iterator that has a `_receipts()` method returns one of these, and adds a call for each item."""

    def __init__(self) -> None:
        self.are_in_order = True  # items leave in the order in which they came
        self._calls: deque[Callable[[], object]] = deque()
        self._left = 0
        self._on_close: Callable[[bool], object] | None = None
        self._is_closed = False

    def add(self, call: Callable[[], object]) -> None:
        if not self._is_closed:  # a source's thread may be in the middle of a read when the pipeline stops
            self._calls.append(call)

    def on_close(self, call: Callable[[bool], object]) -> None:
        self._on_close = call
        if self._is_closed:
            self.close(False)

    def have_left(self, count: int) -> None:
        """Hear that the first `count` items have left."""
        while self._left < count and self._calls and not self._is_closed:
            self._left += 1
            self._calls.popleft()()

    def close(self, are_drained: bool) -> None:
        """Hear that no more will, from any thread. With `are_drained`, that is because all have."""
        self._is_closed = True
        call, self._on_close = self._on_close, None
        self._calls.clear()
        if call is not None:
            call(are_drained)
