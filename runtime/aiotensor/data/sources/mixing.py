"""Reads a `Mix`: where each epoch lies in its endless order, and how a state goes on under other weights.

The order's rows are numbered from the start of epoch 0. A mark says that the present `weights` have held
from row `start`, how many rows each source had given `before` that, and how many it has given `since`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from aiotensor._native.loader.mixing import MixOrder
from aiotensor._native.loader.order import SampleOrder
from aiotensor._native.loader.queue import PendingBatch
from aiotensor.batches.rows import Samples
from aiotensor.data.order import IndexRange, as_key
from aiotensor.data.position import Place
from aiotensor.data.resuming import Mark
from aiotensor.data.samplers import sampler_share
from aiotensor.data.sources.base import SPARES, IndexedSource, Marks, Picks, Settings, spares_among
from aiotensor.data.sources.columns import ColumnSamples, ColumnSource
from aiotensor.data.sources.dataset import DatasetSource
from aiotensor.data.sources.mix import FINEST, Mix

_VERSION = 1  # of a mark, and of the order that it stands for
_STRETCH_ROWS = 1024  # of all ranks, worked out at a time: few enough that the workers do not run dry


def open_mix(mix: Mix, settings: Settings) -> IndexedSource:
    if settings.collate is None:
        return _MixedColumns(mix, settings, mix._columns)
    return _MixedSamples(mix, settings, ColumnSamples(settings.batches.engine, mix._columns), False)


def _without_sampler(settings: Settings) -> Settings:
    """A `DistributedSampler` says whose share to read, and whether and how to shuffle."""
    sampling, sampler = settings.sampling, settings.sampler
    if sampling.cumulative_weights is not None:
        raise ValueError("DataLoader: a Mix sets the order itself, so give the weights of its sources to Mix")
    if sampler is None:
        return settings
    share = sampler_share(sampler)
    if share is None or type(sampler).__iter__.__qualname__ != "DistributedSampler.__iter__":
        raise ValueError(
            f"DataLoader: a Mix sets the order itself, so it takes no {type(sampler).__name__}. Pass "
            "shuffle=, and rank= with world_size="
        )
    own: Any = sampler
    sampling = replace(sampling, shuffle=sampling.shuffle or bool(own.shuffle))
    sampling = replace(sampling, seed=as_key("seed", (sampling.seed + own.seed) % 2**64))
    if sampling.world_size == 1:
        sampling = replace(sampling, **share._asdict())
    return replace(settings, sampling=sampling, sampler=None)


class _Mixing(IndexedSource):
    has_fixed_steps = False

    def __init__(self, mix: Mix, settings: Settings, *arguments: Any) -> None:
        super().__init__(_without_sampler(settings), *arguments)
        self._mix = mix
        self._sampler: Any = settings.sampler
        self._sampler_epoch = 0
        nothing = [0] * len(mix._sizes)
        self._first = {"version": _VERSION, "weights": mix._weights, "start": 0, "before": nothing}
        self._latest: Mark = self._first  # with the last change of weights

    @property
    def length(self) -> int:
        return self._row(1, 0, self.settings.sampling.joint_size)

    def _row(self, epoch: int, batch: int, joint_size: int) -> int:
        row = (epoch * -(-len(self._mix) // joint_size) + batch) * joint_size
        if row > 2 * FINEST:
            raise ValueError(f"DataLoader: a Mix has 2**61 rows, and epoch {epoch} is past them")
        return row

    def asked_epoch(self) -> int | None:
        if self._sampler is None or self._sampler.epoch == self._sampler_epoch:
            return None
        self._sampler_epoch = int(self._sampler.epoch)
        return self._sampler_epoch

    def _order_at(self, mark: Mark) -> MixOrder:
        sampling = self.settings.sampling
        order = MixOrder(self._mix._sizes, mark["weights"], mark["before"], sampling.shuffle, sampling.seed)
        order.restore(mark.get("since", [0] * len(mark["weights"])))
        return order

    def _moved(self, mark: Mark, row: int) -> Mark:
        """The mark for another row. Going back before a change of weights forgets the earlier ones."""
        if row < mark["start"]:
            mark = self._first | {"weights": mark["weights"]}
        (order := self._order_at(mark)).seek(row - mark["start"])
        return mark | {"since": order.counts()}

    def marks_at(self, place: Place) -> Marks:
        row = self._row(place.epoch, place.batch, self.settings.sampling.joint_size)
        return place.mark or {"mix": self._moved(self._latest, row)}

    def configuration(self) -> dict[str, Any]:
        return {"mix": {"source_sizes": list(self._mix._sizes), "length": len(self._mix)}}

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        joint_size, saved_size = self.settings.sampling.joint_size, state["batch_size"] * state["world_size"]
        mark, epoch = self._checked(state.get("mix_state")), state["epoch"]
        if (row := self._row(epoch, state["batch"], saved_size)) > self._row(epoch + 1, 0, saved_size):
            raise ValueError(f"load_state_dict: batch {state['batch']} is past the end of an epoch")
        if mark["start"] + sum(mark["since"]) != row:  # the user has changed the epoch or the batch
            mark = self._moved(mark, row)
        if mark["weights"] != self._mix._weights:
            given = [before + since for before, since in zip(mark["before"], mark["since"], strict=True)]
            mark = self._first | {"before": given, "since": [0] * len(given)}
        # With another batch size the order goes on unbroken, from the nearest batch.
        batch = -(-min(state["batch"] * saved_size, self.length) // joint_size)
        start = self._row(epoch, batch, joint_size) - sum(mark["since"])
        return {**state, "batch": batch, "mix_state": mark | {"start": start}}

    def _checked(self, mark: Any) -> Mark:
        if isinstance(mark, Mapping) and mark.get("version") != _VERSION:
            raise ValueError(
                f"load_state_dict: the Mix's state has version {mark.get('version')!r}; this release reads "
                f"version {_VERSION}"
            )
        match mark:
            case {"start": int(start), "weights": [*weights], "before": [*before], "since": [*since]} if (
                len(weights) == len(before) == len(since) == len(self._mix._sizes)
                and all(type(n) is int and 0 <= n <= 2 * FINEST for n in (*weights, *before, *since))
                and abs(start) <= 2 * FINEST
                and (total := sum(weights)) <= 2 * FINEST
                and all(abs(n * total - w * sum(since)) < total for w, n in zip(weights, since, strict=True))
            ):
                return self._first | {"start": start, "weights": weights, "before": before, "since": since}
        raise ValueError(f"load_state_dict: the Mix's state is damaged: {mark!r:.300}")

    def restore(self, marks: Marks) -> None:
        self._latest = marks["mix"]

    def _stretches(
        self, epoch: int, first: int, saved: Marks
    ) -> Iterator[tuple[int, SampleOrder, list[Marks]]]:
        """Some batches at a time: the first one's number, this rank's order, and the marks after each."""
        sampling = self.settings.sampling
        self._latest = mark = self.marks_at(Place(epoch, first, saved))["mix"]
        order, keyed = self._order_at(mark), SampleOrder(0, seed=sampling.seed, epoch=epoch)
        batches, most = self.length // sampling.joint_size, max(_STRETCH_ROWS // sampling.joint_size, 1)

        def stretch(number: int) -> tuple[int, SampleOrder, list[Marks]]:
            share = sampling.batch_size, sampling.rank, sampling.world_size
            rows, counts = order.take(
                keyed, number * sampling.joint_size, min(most, batches - number), *share
            )
            return number, rows, [{"mix": mark | {"since": since}} for since in counts]

        return map(stretch, range(first, batches, most))

    def _picks(self, order: SampleOrder, epoch: int, first: int, saved: Marks) -> Iterator[Picks]:
        size, head = self.settings.sampling.batch_size, None
        if self.settings.keeps_steps:
            head = self._order_at(self._first).take(order, 0, 1, SPARES, 0, 1)[0].rows(0, SPARES).tolist()
        return (
            Picks(
                number + i,
                IndexRange(rows, range(i * size, (i + 1) * size)),
                marks,
                None if head is None else spares_among(head, number + i, size),
            )
            for number, rows, stretch in self._stretches(epoch, first, saved)
            for i, marks in enumerate(stretch)
        )


class _MixedSamples(_Mixing, DatasetSource):
    """For a `collate` of the user's."""


class _MixedColumns(_Mixing, ColumnSource):
    def __init__(self, mix: Mix, settings: Settings, columns: Mapping[Any, Any]) -> None:
        super().__init__(mix, settings, columns)
        if not self._columns.blocks:  # a row of each shows now whether the sources agree
            for number, size in enumerate(mix._sizes):
                if size:
                    self._columns.draft(
                        Samples(SampleOrder(0).of_rows([sum(mix._sizes[:number])], [0]), 0, 1)
                    )

    def _uniform_batches(
        self, order: SampleOrder, epoch: int, first: int, saved: Marks
    ) -> Iterator[PendingBatch]:
        size = self.settings.sampling.batch_size
        return (
            batch
            for number, rows, marks in self._stretches(epoch, first, saved)
            for batch in self._columns.marked_batches(rows, number, size, marks)
        )
