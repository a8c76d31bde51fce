"""Which of a table's columns are read."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any


def stored_names(schema: Any) -> list[Hashable]:
    """An Arrow schema's columns, but for those in which pandas has saved an index that had no name."""
    return [name for name in schema.names if not re.fullmatch(r"__index_level_\d+__", name)]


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
