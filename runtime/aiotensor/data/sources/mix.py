"""Mix: several sources, and the share of each. mixing.py reads it."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np

from aiotensor.arguments import as_integer
from aiotensor.batches.joined import join
from aiotensor.batches.rows import Field, Rows
from aiotensor.data.columns.base import Column
from aiotensor.data.columns.given import is_path
from aiotensor.data.columns.tables.recognize import as_table
from aiotensor.data.sources.columns import as_column, common_length
from aiotensor.private_runtimes import private_engine
from aiotensor.trees import is_array

FINEST = 2**60  # weights are integers whose sum is about this at most


def misplaced() -> TypeError:
    return TypeError(
        "Mix: it sets its own order, and has no row at an index, so it can only be the whole source of "
        "at.DataLoader. For PyTorch, use at.DataLoader(rt, mix, batch_size, framework='torch')"
    )


class Mix:
    """A source for training that takes rows from several others, each in its share.

    It is one endless order, which the loader cuts into epochs. Any run of rows has each source's share, to
    within two rows, and no row comes again before all of its source's have come. The loader's `shuffle`
    shuffles within each source. Its state resumes under other weights, batch sizes and ranks.

    Args:
        sources: Columns, such as `Tokens`; or mappings of columns with the same names, such as a `Table`
            or `Packed`. After the loader's conversions they must agree in shape and dtype.
        weights: A number for each source, in proportion to its share of the rows; by default its size.
        length: The rows of an epoch, which the loader rounds up to whole batches of all ranks; by default
            those of all sources together.

    Raises:
        ValueError: The sources' fields differ; or the weights are negative, all zero or not one for each
            source; or an empty source has a weight.

    Example:
        mix = at.Mix([at.Tokens("web_*.bin", 1025), at.Tokens("code_*.bin", 1025)], [0.7, 0.3])
        loader = at.DataLoader(rt, mix, 32, shuffle=True, rank=rank, world_size=world_size)
    """

    def __init__(
        self, sources: Sequence[Any], weights: Iterable[float] | None = None, *, length: int | None = None
    ) -> None:
        if not isinstance(sources, list | tuple):
            raise TypeError(f"Mix: sources must be a list, got {sources!r:.100}")
        if not sources:
            raise ValueError("Mix: the list of sources is empty")
        self._sources = list(sources)
        named = [_columns_of(number, source) for number, source in enumerate(sources)]
        for number, columns in enumerate(named):
            if columns.keys() != named[0].keys():
                has, first = (
                    f"the fields {list(c)}" if None not in c else "no fields" for c in (columns, named[0])
                )
                raise ValueError(
                    f"Mix: source {number} has {has}, but source 0 has {first}. Give each the same ones, as "
                    "in {'input_ids': table['tokens']}"
                )
        self._columns = {name: _JoinedColumn(tuple(columns[name] for columns in named)) for name in named[0]}
        self._sizes = [len(next(iter(columns.values()))) for columns in named]
        if not any(self._sizes):
            raise ValueError("Mix: every source is empty")
        self._weights = _as_weights(self._sizes if weights is None else weights, self._sizes)
        self._length = sum(self._sizes) if length is None else as_integer("Mix", "length", length, 1)
        if self._length > FINEST:
            raise ValueError(f"Mix: length must be at most 2**60, got {length}")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: object) -> NoReturn:
        raise misplaced()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Mix, length=self._length), (self._sources, self._weights)

    def __repr__(self) -> str:
        total = sum(self._weights)
        shares = [
            f"{w / total:.1%} from {size} rows" for w, size in zip(self._weights, self._sizes, strict=True)
        ]
        return f"<Mix: epochs of {self._length} rows, {', '.join(shares):.500}>"


@dataclass(unsafe_hash=True)
class _JoinedColumn(Column):
    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        self._is_remote = any(column._is_remote for column in self.columns)
        self._constants = {k: v for column in self.columns for k, v in column._constants.items()}

    def __len__(self) -> int:
        return sum(map(len, self.columns))

    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.columns[:-1]))]

    def _rows(self, field: Field) -> Rows:
        sources = {number: column._rows(field) for number, column in enumerate(self.columns) if len(column)}
        return join(field, sources, self._starts())

    def _name_row(self, row: int) -> str:
        number, start = max(pair for pair in enumerate(self._starts()) if pair[1] <= row)
        return f"row {row - start} of source {number}"


def _columns_of(number: int, source: Any) -> dict[Hashable, Column]:
    if not isinstance(source, Mapping) and (table := as_table(source)) is not None:
        source = table
    if is_path(source) or is_array(source) or isinstance(source, Column | list):
        source = {None: source}
    if not isinstance(source, Mapping) or not source:
        raise TypeError(
            f"Mix: source {number} must be a column or a mapping of columns, got {source!r:.100}. For a "
            "Hugging Face Dataset, pass at.Table(dataset); in place of another Mix, list its sources"
        )
    given = dict(source)
    # Once for each object, since conversions ask whether two fields are the same data.
    made = {id(column): as_column(private_engine("cpu"), name, column) for name, column in given.items()}
    columns = {name: made[id(column)] for name, column in given.items()}
    common_length(f"Mix: the columns of source {number}", columns)
    return columns


def _as_weights(given: Any, sizes: list[int]) -> list[int]:
    """The smallest integers in the same proportion, so that 0.7 and 0.3 mean just what 7 and 3 do."""
    try:
        numbers = np.asarray(list(given))
        if numbers.ndim != 1 or numbers.dtype.kind not in "iufO" or isinstance(given, Mapping | set):
            raise TypeError
        are_finite = np.isfinite(numbers.astype(np.float64))
    except (TypeError, ValueError):
        raise TypeError(f"Mix: weights must be a list of numbers, got {given!r:.100}") from None
    if len(numbers) != len(sizes):
        raise ValueError(f"Mix: there are {len(numbers)} weights for {len(sizes)} sources")
    for number, (weight, size) in enumerate(zip(numbers, sizes, strict=True)):
        if not are_finite[number] or weight < 0:
            raise ValueError(
                f"Mix: the weight of source {number} is {weight}. A weight is a finite number, 0 or more"
            )
        if weight and not size:
            raise ValueError(f"Mix: source {number} is empty, but has the weight {weight}; give it 0")
    if not numbers.any():
        raise ValueError("Mix: every weight is 0, so there is no source to take rows from")
    exact = [Fraction(str(weight)) for weight in numbers]
    total = sum(exact)
    scale = math.lcm(*((weight / total).denominator for weight in exact))
    if scale > FINEST + len(exact):  # which leaves weights that were rounded here before as they are
        scale = FINEST
    return [math.ceil(weight / total * scale) for weight in exact]
