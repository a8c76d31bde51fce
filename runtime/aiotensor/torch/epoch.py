"""One pass over a loader: its draws from the generators, the choice of a feed, and a resume."""

from dataclasses import dataclass
from typing import Any

from aiotensor.data.generators import Snapshot
from aiotensor.data.position import Loop
from aiotensor.data.resuming import Resumable, cannot_resume
from aiotensor.pipeline.receipts import Receipts
from aiotensor.torch.announced import AnnouncedEpoch
from aiotensor.torch.feeds.base import Delivery, Feed
from aiotensor.torch.feeds.in_process import InProcessFeed
from aiotensor.torch.feeds.native import NativeFeed
from aiotensor.torch.feeds.processes import ProcessFeed
from aiotensor.torch.fetch import BatchFetcher, Recipe
from aiotensor.torch.native import native_rows
from aiotensor.torch.options import LoaderOptions
from aiotensor.torch.order import Tasks, draw_seed, iterate_sampler
from aiotensor.torch.placement import Placement
from aiotensor.torch.resume import HOW_TO_START_AGAIN, Bookmark, Progress, Restored, Seed, WorkerPlace
from aiotensor.torch.workers.pool import WorkerPool
from aiotensor.torch.workers.worker import BeginPass


@dataclass
class PersistentWorkers:
    """What `persistent_workers` carries from one pass to the next. The native feed has only the seed."""

    seed: Seed | None = None
    pool: WorkerPool | None = None

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()


class LoaderPass:
    """It holds no reference to the user's iterator, so that dropping the iterator can stop the pass."""

    def __init__(self, options: LoaderOptions, bookmark: Bookmark, workers: PersistentWorkers) -> None:
        # These are AssertionErrors in PyTorch too.
        if options.timeout and not options.num_workers:
            raise AssertionError("DataLoader: timeout is for workers, and needs num_workers > 0")
        if options.num_workers and not options.lookahead:
            raise AssertionError("DataLoader: prefetch_factor must be greater than 0")
        self.options = options
        self._bookmark = bookmark
        self._position = bookmark.position
        self._workers = workers
        self._placement = Placement(options)
        self._generators = options.generators()
        self._announced = AnnouncedEpoch(options)
        self._feed: Feed | None = None
        self.loop: Loop | None = None
        self._receipts: Receipts | None = None
        self._before_resume: Snapshot = {}  # the loader's own generators, for a look to put back
        self._is_over = False
        # A resume waits for the first batch to be asked for: Lightning announces the epoch after `iter()`.
        if bookmark.restored is None:
            self._begin()

    def defer(self, receipts: Receipts) -> None:
        """From now on a pipeline reads this pass, and a batch counts only once it has left that."""
        self._receipts = receipts
        if self.loop is not None:
            self.loop.defer(receipts)

    # Beginning

    def _begin(self) -> None:
        restored, options, workers = self._bookmark.restored, self.options, self._workers
        saved = None if restored is None else restored.progress
        try:
            if restored is not None:
                self._before_resume = self._generators.own_snapshot()
                workers.close()  # persistent ones may have been through this place already
            if restored and saved and saved.epoch in (None, self._announced.get()):
                self._resume(restored, saved)
            else:
                seed, at_rest = (restored.seed, restored.at_rest) if restored else (workers.seed, [])
                inherited = seed.following() if seed and options.persistent else None
                places = at_rest if len(at_rest) == self._copies else [WorkerPlace()] * self._copies
                self._open_feed(self._open_tasks(inherited, options.num_workers > 0), places)
        except BaseException:
            self.close()
            raise
        self._progress.epoch = self._announced.get()
        self.loop = self._position.begin(None)
        self.loop.place.mark = self._progress
        self.loop.defer(self._receipts)

    @property
    def _copies(self) -> int:
        """Of the dataset."""
        return max(self.options.num_workers, 1)

    def _open_tasks(self, inherited: Seed | None, has_workers: bool) -> Tasks:
        """Make PyTorch's calls to the sampler and the generators, in PyTorch's order."""
        options = self.options
        self._progress = Progress(inherited, has_workers, self._generators.snapshot())
        self._progress.by_worker = [0] * self._copies if options.is_stream else []
        self._row_map = None if self._workers.pool else native_rows(options)
        keys = iterate_sampler(options, rows := self._row_map.length if self._row_map else 0)
        self._seed = inherited or Seed(draw_seed(options.generator), 0)
        self._workers.seed = self._bookmark.seed = self._seed
        if has_workers and inherited is None:  # PyTorch starts the sampler anew once its workers are up
            keys = iterate_sampler(options, rows)
        return Tasks(keys, options, self._progress, self._bookmark.lock)

    def _open_feed(self, tasks: Tasks, places: list[WorkerPlace], turn: int = 0) -> None:
        options, workers, seed, progress = self.options, self._workers, self._seed, self._progress
        progress.marks = {worker: place.mark for worker, place in enumerate(places) if place.mark}
        if self._row_map is not None:
            self._feed = NativeFeed(options, self._row_map, tasks, seed, self._placement)
        elif not options.num_workers:
            fetcher = BatchFetcher(Recipe.of(options), seed, places[0])
            self._feed = InProcessFeed(tasks, fetcher, self._placement)
        else:
            if workers.pool is not None and workers.pool.can_serve(options):
                workers.pool.begin_pass(BeginPass(seed, places))
            else:
                workers.close()
                workers.pool = WorkerPool(options, BeginPass(seed, places))
            # The order of a stream may depend on its workers' generators, which only at first the seed gives.
            reports_to = progress if options.is_stream and seed.passes else None
            self._feed = ProcessFeed(options, workers.pool, tasks, self._placement, reports_to, turn)

    def _resume(self, restored: Restored, saved: Progress) -> None:
        """Begin the saved pass again, with the generators as they were then, and take it to its place."""
        options, generators, places = self.options, self._generators, saved.places(self._copies)
        turn, at_first_draw = saved.next_worker(self._copies), saved.at_first_draw or {}
        # The mark of a sampler or a stream, in this process, that goes on from a state of its own.
        own = places[0].mark if options.is_stream else saved.sampler_marks.get(saved.batch, {})
        is_restored = Resumable.is_restored_by(own) and not (options.is_stream and options.num_workers)
        with generators.preserved():
            generators.restore(saved.at_start)
            tasks = self._open_tasks(saved.inherited, saved.has_workers)
            progress = self._progress
            if options.is_stream:
                progress.by_worker, progress.batch = list(saved.by_worker), sum(saved.by_worker)
                if not is_restored:
                    self._open_feed(tasks, places, turn)
            generators.restore(at_first_draw)
            progress.at_first_draw = generators.snapshot()
            if isinstance(self._feed, InProcessFeed):
                self._feed.fetcher.catch_up()
            elif not (options.is_stream or is_restored):
                tasks.replay(saved)
                if restored.checksum not in (None, progress.checksum()):
                    raise cannot_resume("sampler", HOW_TO_START_AGAIN)
        if is_restored and not own.get("has_ended"):  # it may draw its order again, from its attributes
            before = saved.at_start if options.is_stream else at_first_draw
            generators.restore({name: state for name, state in before.items() if "." in name})
        if is_restored and not options.is_stream:
            tasks.skip_to(saved)
        if self._feed is None:
            self._open_feed(tasks, places, turn)

    # Running

    def fetch(self) -> Delivery | None:
        """Block for the next delivery, on any one thread. It does not count until it is delivered."""
        if self._is_over:
            return None
        try:
            if self._feed is None:
                self._begin()
            assert self._feed is not None
            delivery = self._feed.next()
        except Exception as error:
            return Delivery(None, error=error)
        if delivery is None:
            self._release()
        return delivery

    def _count(self, loop: Loop, number: int, worker: int, mark: Any) -> None:
        self._progress.count(number, worker, mark)
        self._progress.epoch = self._announced.get()
        loop.count(self._progress.batch, self._progress)

    def deliver(self, delivery: Delivery | None) -> Any:
        """Count a delivery as the consumer's, and return its batch or raise."""
        if delivery is None:
            if self.loop is not None and self._feed is not None:
                outlast = self.options.persistent or not self.options.num_workers
                self._bookmark.at_rest = self._feed.at_rest() if outlast else []
                self._bookmark.sampler_at_rest = self._progress.sampler_at_rest()
                self.loop.finish()
            raise StopIteration
        if delivery.number is not None and self.loop is not None:
            self.loop.deliver(self._count, self.loop, delivery.number, delivery.worker, delivery.mark)
        if delivery.error is None:
            return delivery.batch
        try:
            raise delivery.error
        finally:
            del delivery  # or the error's traceback would hold the error, and the workers with it

    # Ending

    def interrupt(self) -> None:
        """Have a `fetch` on another thread return soon."""
        self._is_over = True
        if self._feed is not None:
            self._feed.interrupt()

    def _release(self) -> None:
        self._is_over = True
        if self._feed is not None:
            self._feed.close()
        if not self.options.persistent:
            self._workers.close()

    def leave(self) -> None:
        if self.loop is not None:
            self.loop.leave()
            if self._position.upcoming is self.loop.start:  # it was a look at a restored place
                before, self._before_resume = self._before_resume, {}
                self._generators.restore(before)

    def close(self) -> None:
        self.leave()
        self._release()
