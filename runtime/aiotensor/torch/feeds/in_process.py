"""`num_workers=0`: the dataset is called when a batch is asked for, on the thread that asks."""

from aiotensor.torch.feeds.base import Delivery, Feed
from aiotensor.torch.fetch import BatchFetcher, StreamEnded
from aiotensor.torch.order import Tasks
from aiotensor.torch.placement import Placement
from aiotensor.torch.resume import WorkerPlace


class InProcessFeed(Feed):
    def __init__(self, tasks: Tasks, fetcher: BatchFetcher, place: Placement) -> None:
        self._tasks = tasks
        self.fetcher = fetcher
        self._place = place

    def next(self) -> Delivery | None:
        if (task := self._tasks.next()) is None:
            return None
        try:
            return Delivery(task.number, self._place(self.fetcher.fetch(task)), mark=self.fetcher.mark)
        except StreamEnded:
            return None
        except Exception as error:
            return Delivery(task.number, error=error)

    def at_rest(self) -> list[WorkerPlace]:
        return [WorkerPlace(0, self.fetcher.mark)] if self.fetcher.mark else []
