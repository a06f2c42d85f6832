"""Finds the fastest L2 fetch size by timing a job's early steps. The size doesn't affect its results."""

import statistics
import time
from collections.abc import Callable

from lightning_distinit.gpu.l2 import SIZES

_WARM_UP_STEPS = 10
_BLOCK_STEPS = 4
_ROUNDS = 5
_MAX_TIME_RATIO = 0.98


class Trial:
    """Compares fetch sizes in rounds, timing a block of steps at the default size and at each candidate.

    A candidate is dropped in the first round in which it is not clearly faster. Most jobs are insensitive to
    the size and finish in a round or two, and a much slower size costs only one block.
    """

    def __init__(
        self,
        usual: int,
        set_size: Callable[[int], object],
        wait_for_gpu: Callable[[], object],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._usual, self._set_size, self._wait_for_gpu, self._clock = usual, set_size, wait_for_gpu, clock
        self._ratios: dict[int, list[float]] = {size: [] for size in SIZES if size != usual}
        self._queue = [usual, *self._ratios]
        self._steps, self._began, self._usual_seconds = -_WARM_UP_STEPS, 0.0, 0.0
        self.choice: int | None = None
        self.speed_up = 1.0

    def after_step(self) -> None:
        """Call after each optimizer step, until there is a ``choice``."""
        self._steps += 1
        if self._steps == _BLOCK_STEPS:
            self._wait_for_gpu()
            self._finish_block(self._queue.pop(0), self._clock() - self._began)
            self._steps = 0
        if self._steps == 0 and self.choice is None:
            self._wait_for_gpu()
            self._set_size(self._queue[0])
            self._began = self._clock()

    def interrupt(self) -> None:
        """Discard the current block and the next step, because something other than training follows."""
        if self.choice is None and self._steps >= 0:
            self._set_size(self._usual)
            self._steps = -1

    def _finish_block(self, size: int, seconds: float) -> None:
        if size == self._usual:
            self._usual_seconds = seconds
        elif seconds < _MAX_TIME_RATIO * self._usual_seconds:
            self._ratios[size].append(self._usual_seconds / seconds)
        else:
            del self._ratios[size]
        if self._queue:
            return
        if any(len(ratios) < _ROUNDS for ratios in self._ratios.values()):
            self._queue = [self._usual, *self._ratios]
            return
        speed_ups = {size: statistics.median(ratios) for size, ratios in self._ratios.items()}
        self.choice = max(speed_ups, key=speed_ups.__getitem__, default=self._usual)
        self.speed_up = speed_ups.get(self.choice, 1.0)
        self._set_size(self.choice)
