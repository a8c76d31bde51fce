"""Which of a table's columns are read, and with which types."""

import importlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aiotensor.extras import require


def stored_names(names: Sequence[str]) -> list[Hashable]:
    """Arrow's columns, but for those in which pandas has saved an index that had no name."""
    return [name for name in names if not re.fullmatch(r"__index_level_\d+__", name)]


def choose_columns(
    owner: str, available: Sequence[Hashable], default: Sequence[Hashable], wanted: list[Hashable] | None
) -> list[Hashable]:
    counts = Counter(available)
    names = list(default) if wanted is None else wanted
    if not names:
        raise ValueError(f"Table: {owner} has no columns")
    for name in names:
        if not counts[name]:
            raise ValueError(f"Table: {owner} has no column {name!r}; it has {list(available)!r:.500}")
        if counts[name] > 1:
            raise ValueError(
                f"Table: {owner} has {counts[name]} columns named {name!r}; rename them, or leave them out "
                "with columns="
            )
    return names


def with_leaves(kind: Any, replace: Callable[[Any], Any]) -> Any:
    """The type with `replace` applied to whatever its lists and structs hold."""
    pa = require("Table", "pyarrow")
    fields = [kind.field(number) for number in range(kind.num_fields)] if pa.types.is_nested(kind) else []
    fields = [field.with_type(with_leaves(field.type, replace)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_large_list(kind):
        return pa.large_list(fields[0])
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(fields[0], getattr(kind, "list_size", -1))
    return replace(kind)


def common_type(kinds: Sequence[Any]) -> Any:
    """The type to which pyarrow promotes them all. Raises its error if there is none."""
    pa = require("Table", "pyarrow")
    if all(kind == kinds[0] for kind in kinds):
        return kinds[0]

    def plain(kind: Any) -> Any:
        """pyarrow does not merge text with its other encodings."""
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)

    schemas = [pa.schema({"values": with_leaves(kind, plain)}) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def load_pandas_types(schema: Any) -> bool:
    """Whether the schema has pandas' periods or intervals. pyarrow knows them for that from then on."""
    if not re.search(rb"pandas\.(period|interval)\0", schema.remove_metadata().serialize()):
        return False
    require("Table", "pyarrow").array(importlib.import_module("pandas").PeriodIndex([], freq="D"))
    return True
