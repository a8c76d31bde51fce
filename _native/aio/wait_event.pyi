import asyncio
from collections.abc import Callable
from typing import TypeVar

from typing_extensions import disjoint_base

_Result = TypeVar("_Result")

# It is a future to asyncio by its methods; the base is here so that asyncio's functions take it when typed.
@disjoint_base
class WaitEvent(asyncio.Future[_Result]):
    def __init__(self) -> None: ...
    def wait(self, timeout: float | None = None) -> _Result: ...

@disjoint_base
class UserEvent(WaitEvent[_Result]):
    def set_result(self, value: _Result | None = None) -> None: ...
    def set_exception(self, error: type | BaseException) -> None: ...

def answering(event: WaitEvent[Callable[[], _Result]]) -> WaitEvent[_Result]: ...
def has_unseen_failure(event: WaitEvent[_Result]) -> bool: ...
