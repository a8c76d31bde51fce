"""The interface between a pass and whatever makes its batches."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from aiotensor.torch.resume import WorkerPlace


class Delivery(NamedTuple):
    """A batch, or the error in its place. As in PyTorch, the pass may go on after an error."""

    number: int | None  # None for an error that uses up no batch, such as a timeout
    batch: Any = None
    error: BaseException | None = None
    worker: int = 0
    mark: Any = None  # of that worker's copy of the dataset, after this batch


class Feed(ABC):
    @abstractmethod
    def next(self) -> Delivery | None:
        """Block for the next delivery. None after the last."""

    def at_rest(self) -> list[WorkerPlace]:
        """After the last delivery: where each copy of the dataset would begin its next pass."""
        return []

    def interrupt(self) -> None:  # noqa: B027
        """Have a `next` that another thread is in return soon. Only `close` may follow."""

    def close(self) -> None:  # noqa: B027
        """Drop what was made ahead."""


def timed_out(seconds: float | None, what: str) -> RuntimeError:
    return RuntimeError(
        f"DataLoader timed out after {seconds} seconds, waiting for {what}. If a batch can take that long, "
        "pass a larger timeout="
    )
