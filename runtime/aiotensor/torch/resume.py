"""A loader's saved state: how far a pass has come, and what it takes to draw that pass's order again."""

import threading
import zlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from aiotensor.arguments import as_integer
from aiotensor.data.generators import Snapshot, decode, encode
from aiotensor.data.position import Loop, Place, Position
from aiotensor.data.resuming import Mark, has_own_state, restore_own_state
from aiotensor.data.samplers import process_share
from aiotensor.data.sources.base import length_of
from aiotensor.torch.announced import AnnouncedEpoch
from aiotensor.torch.options import LoaderOptions

VERSION = 1
HOW_TO_START_AGAIN = 'set state["pass"] = None'


class Seed(NamedTuple):
    """The base seed of the workers, and how many passes they have made with it before this one."""

    base: int
    passes: int

    def following(self) -> "Seed":
        return Seed(self.base, self.passes + 1)


class WorkerPlace(NamedTuple):
    """Where one copy of the dataset begins a pass."""

    batches: int = 0  # that it has given
    mark: Mark = {}  # noqa: RUF012
    generators: Snapshot = {}  # of a worker, as the pass began  # noqa: RUF012


@dataclass(eq=False)
class Progress:
    """One pass. Batches are numbered in the order in which the sampler gave their keys."""

    inherited: Seed | None  # from the last pass of persistent workers; None if this one drew its own
    has_workers: bool
    at_start: Snapshot
    at_first_draw: Snapshot | None = None
    draws: int = 0  # calls to the sampler's iterator, the one that ended it included
    batch: int = 0  # every batch before this one has been delivered
    later: set[int] = field(default_factory=set)  # and so have these, with `in_order=False`
    by_worker: list[int] = field(default_factory=list)  # the batches delivered from each copy of a stream
    # The generators of each copy as the pass began, if earlier passes of persistent workers had moved them.
    in_workers: list[Snapshot] = field(default_factory=list)
    marks: dict[int, Mark] = field(default_factory=dict)  # of each copy of the dataset, at its last batch
    sampler_marks: dict[int, Mark] = field(default_factory=dict)  # of a stateful one, by its number of draws
    last_keys: Any = None  # the last that were drawn
    epoch: int | None = None  # as announced

    def count(self, number: int, worker: int, mark: Mark | None) -> None:
        if mark:
            self.marks[worker] = mark
        if self.by_worker:  # a stream's batches have no numbers but those of their delivery
            self.by_worker[worker] += 1
            number = self.batch
        self.later.add(number)
        while self.batch in self.later:
            self.later.remove(self.batch)
            self.sampler_marks.pop(self.batch, None)
            self.batch += 1

    def places(self, workers: int) -> list[WorkerPlace]:
        counts, generators = self.by_worker or [0] * workers, self.in_workers or [{}] * workers
        return [WorkerPlace(counts[n], self.marks.get(n, {}), generators[n]) for n in range(workers)]

    def next_worker(self, workers: int) -> int:
        """Whose turn it is. Of a stream's copies, the last to deliver is the last that has given most."""
        if not self.by_worker or not self.batch:
            return self.batch % workers if self.marks else 0
        return len(self.by_worker) - self.by_worker[::-1].index(max(self.by_worker))

    def sampler_at_rest(self) -> Mark:
        """The sampler's own state for the next pass, once it has ended."""
        return next((mark for mark in self.sampler_marks.values() if mark["has_ended"]), {})

    def checksum(self) -> int | None:
        """Of the last keys, if they are integers or text."""
        try:
            array = np.asarray(self.last_keys)
        except (TypeError, ValueError):
            return None
        return zlib.crc32(repr(array.tolist()).encode()) if array.dtype.kind in "iuSU" else None


class Restored(NamedTuple):
    """A state that has been loaded, and waits for the next loop."""

    seed: Seed | None
    progress: Progress | None  # None between passes
    at_rest: list[WorkerPlace]  # where the last pass left those copies of a stream that outlast a pass
    checksum: int | None  # of `progress.last_keys`; None if another rank drew those
    state: dict[str, Any]


def _configuration(options: LoaderOptions) -> dict[str, Any]:
    """What must stay the same for a place in a pass to mean the same."""
    size = getattr(options.batch_sampler, "batch_size", None)
    return {
        "samples": length_of(options.dataset),
        "batch_size": int(size) if isinstance(size, int | np.integer) else None,
        "drop_last": options.drop_last,
        "samplers": [type(sampler).__name__ for sampler in options.samplers],
        "world_size": options.share[1],
        # Each worker has its own copy of a stream, or of a dataset's state.
        "num_workers": options.num_workers if options.is_stream or has_own_state(options.dataset) else None,
    }


def _rank(options: LoaderOptions) -> list[int]:
    return [options.share[0], process_share()[0]]


def _count(name: str, value: Any) -> int:
    return as_integer("the state", name, value, least=0)


def _as_seed(given: Any) -> Seed | None:
    if given is None:
        return None
    base, passes = given
    if max(_count("seed", int(base)), _count("seed", passes)) >= 2**63:
        raise ValueError(f"the seed {given!r:.100} is out of range")
    return Seed(int(base), passes)


def _of_seed(seed: Seed | None) -> list[Any] | None:
    return None if seed is None else [str(seed.base), seed.passes]


def _as_progress(saved: Mapping[str, Any], epoch: int | None) -> Progress:
    return Progress(
        _as_seed(saved["inherited_seed"]),
        bool(saved["has_workers"]),
        decode(saved["at_start"]),
        decode(saved["at_first_draw"]),
        _count("draws", saved["draws"]),
        _count("batch", saved["batch"]),
        {_count("later", number) for number in saved["later"]},
        [_count("by_worker", count) for count in saved["by_worker"]],
        [decode(snapshot) for snapshot in saved["in_workers"]],
        {_count("marks", int(worker)): dict(mark) for worker, mark in saved.get("marks", {}).items()},
        {saved["batch"]: dict(saved["sampler"])} if "sampler" in saved else {},
        epoch=epoch,
    )


class Bookmark:
    """Where one loader is. A place's mark is the `Progress` of its pass, or a `Restored` state."""

    def __init__(self, restored: Restored | None = None) -> None:
        self.position = Position()
        self.position.go_to(Place(0, mark=restored))
        self.seed: Seed | None = None  # of the last pass to begin
        self.at_rest: list[WorkerPlace] = []
        self.sampler_at_rest: Mark = {}
        self.lock = threading.RLock()  # behind a pipeline, another thread draws while a state is taken

    @property
    def restored(self) -> Restored | None:
        restored: Restored | None = self.position.upcoming.mark
        return restored

    def __reduce__(self) -> tuple[type[Self], tuple[Restored | None]]:
        return type(self), (self.restored,)  # a copy of the loader has no loop under way

    def save(self, options: LoaderOptions, loop: Loop | None = None) -> dict[str, Any]:
        """The state of `loop`, or else the loader's."""
        (place := self.position.place if loop is None else loop.place).check_exact()
        if isinstance(progress := place.mark, Restored):
            return deepcopy(progress.state)
        with self.lock:
            return self._state(options, progress)

    def _state(self, options: LoaderOptions, progress: Progress | None) -> dict[str, Any]:
        announced = AnnouncedEpoch(options)
        state: dict[str, Any] = {
            "version": VERSION,
            "epoch": announced.get(),
            "seed": _of_seed(self.seed),
            "generators": encode(options.generators().own_snapshot()),
            "pass": None,
        }
        if self.at_rest:
            state["at_rest"] = [[deepcopy(place.mark), encode(place.generators)] for place in self.at_rest]
            state["rank"] = _rank(options)
        if sampler := progress.sampler_at_rest() if progress and progress.batch else self.sampler_at_rest:
            state["sampler"] = deepcopy(sampler)
        if progress is None or progress.epoch != announced.get():
            return state
        is_complete = not options.is_stream and progress.batch == length_of(options.index_sampler)
        if is_complete and not announced.is_heard:
            return state  # nothing could say later that the epoch is over, and the next would be empty
        state["pass"] = {
            "batch": progress.batch,
            "later": sorted(progress.later),
            "by_worker": list(progress.by_worker),
            "in_workers": [encode(snapshot) for snapshot in progress.in_workers],
            "draws": progress.draws,
            "is_complete": is_complete,
            "loader": _configuration(options),
            "rank": _rank(options),
            "checksum": progress.checksum(),
            "inherited_seed": _of_seed(progress.inherited),
            "has_workers": progress.has_workers,
            "at_start": encode(progress.at_start),
            "at_first_draw": encode(progress.at_first_draw or {}),
        }
        if progress.marks:
            state["pass"]["marks"] = {str(worker): deepcopy(mark) for worker, mark in progress.marks.items()}
        if progress.batch in progress.sampler_marks:
            state["pass"]["sampler"] = deepcopy(progress.sampler_marks[progress.batch])
        return state

    def load(self, options: LoaderOptions, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict: needs what state_dict() gave, got {type(state).__name__}")
        if state.get("version") != VERSION or "pass" not in state:
            raise ValueError(
                f"load_state_dict: this is no state of version {VERSION} of aiotensor.torch.DataLoader: it "
                f"has version {state.get('version')!r} and the keys {list(state)!r:.200}"
            )
        generators, saved = options.generators(), state["pass"]
        try:
            epoch = None if state["epoch"] is None else as_integer("the state", "epoch", state["epoch"])
            seed, own = _as_seed(state["seed"]), decode(state["generators"])
            at_rest = [WorkerPlace(0, dict(mark), decode(its)) for mark, its in state.get("at_rest", ())]
            progress, expected, differences = None, None, []
            # One rank may save for all. Their streams differ, so the others read theirs through.
            is_ours = list((saved or state).get("rank", _rank(options))) == _rank(options)
            at_rest = at_rest if is_ours or not options.is_stream else []
            with generators.preserved():  # to see that they take these states
                generators.restore(own)
                if saved is not None:
                    progress = _as_progress(saved, epoch)
                    for snapshot in (progress.at_start, progress.at_first_draw or {}, *progress.in_workers):
                        generators.restore(snapshot)
                    expected = saved["checksum"] if is_ours else None
                    progress.marks = progress.marks if is_ours or not options.is_stream else {}
                    differences = [
                        f"{key} is {saved['loader'][key]!r} there and {value!r} here"
                        for key, value in _configuration(options).items()
                        if saved["loader"][key] != value
                    ]
                    differences += [f"it has no {name}" for name in own.keys() - generators.snapshot()]
            if differences and saved["is_complete"]:
                progress, differences = None, []  # the next epoch may have any arguments
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"load_state_dict: the state is damaged: {error!r:.300}") from None
        if differences:
            raise ValueError(
                f"load_state_dict: the state was taken in mid-epoch from another loader: "
                f"{'; '.join(differences)}. To start a new epoch instead, {HOW_TO_START_AGAIN}"
            )
        self.sampler_at_rest = deepcopy(state.get("sampler", {}))
        restore_own_state(options.stateful_sampler, self.sampler_at_rest)
        generators.restore(own)
        AnnouncedEpoch(options).restore(epoch)
        self.position.go_to(Place(0, mark=Restored(seed, progress, at_rest, expected, deepcopy(dict(state)))))
