"""Where a loader is, though several loops may read it at once, such as a peek inside a training loop."""


class Position:
    """Each loop is known by a token. Once their epoch has finished, the loops over it no longer move this."""

    def __init__(self, epoch: int, batch: int = 0, restored: bool = False) -> None:
        self.epoch = epoch
        self.batch = batch
        self.restored = restored  # and no batch has been delivered since
        self._batches: int | None = None  # of the whole epoch
        self._loops: dict[object, int] = {}  # those that are open, with their next batch

    def rewind(self) -> None:
        if not self.restored:
            self.batch = 0

    def settle(self) -> None:
        """Move on if every batch has been delivered: a loop need not ask for one more to finish."""
        if self.batch and self.batch == self._batches and not self.restored:
            self._move_on()

    def enter(self, batches: int | None) -> object:
        self.rewind()
        self._batches, loop = batches, object()
        self._loops[loop] = self.batch
        return loop

    def advance(self, loop: object, batch: int) -> None:
        if loop in self._loops:
            self._loops[loop] = self.batch = batch
            self.restored = False

    def finish(self, loop: object) -> None:
        if loop in self._loops:
            self._move_on()

    def leave(self, loop: object) -> None:
        if self._loops.pop(loop, None) is None:
            return
        if others := list(self._loops.values()):
            self.batch = others[-1]
        else:
            self.settle()

    def _move_on(self) -> None:
        self.epoch, self.batch, self.restored, self._loops = self.epoch + 1, 0, False, {}
