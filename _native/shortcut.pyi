from typing import TypeVar

from aiotensor._native.event import WaitEvent
from aiotensor._native.view import View

_Value = TypeVar("_Value")

def copy_plainly(target: View, source: View, after: object, value: _Value) -> WaitEvent[_Value] | None: ...
