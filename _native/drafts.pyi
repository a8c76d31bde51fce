from typing import Self

from typing_extensions import disjoint_base

from aiotensor._native.recipes import Procedure

@disjoint_base
class Destination:
    def __new__(cls, path: bytes) -> Self: ...

@disjoint_base
class Draft(Procedure):
    def __new__(cls, destination: Destination, name: bytes, header: bytes) -> Self: ...

@disjoint_base
class Commit(Procedure):
    def __new__(cls, draft: Draft) -> Self: ...
