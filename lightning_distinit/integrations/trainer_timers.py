"""Lets ``max_time`` and ``train_time_interval`` look at the clock only at steps when it may matter.

Each look is a broadcast, which waits for the GPU. Here rank 0 also says how many steps may pass before the
next look. That number falls to 0 as the time runs out, so the callback acts at the same step as without us.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_distinit.compat import lightning_timers
from lightning_distinit.compat.patching import patch_method

_DUE = -1
_MOST_SECONDS = 10.0
#: Steps may suddenly become this many times as slow, and the callback still acts on time.
_MARGIN = 4


def skip_early_checks(undo: ExitStack, trainer: Any) -> None:
    for callback, seconds_left in lightning_timers.timed_callbacks(trainer):
        hook = _SpacedHook(getattr(callback, lightning_timers.HOOK), seconds_left)
        patch_method(undo, callback, lightning_timers.HOOK, hook)
        lightning_timers.before_validation(undo, trainer, hook.stop_skipping)


def steps_to_skip(seconds_left: float, steps: int, seconds: float) -> int:
    """The last ``steps`` took ``seconds``. A few steps say little about many, so it at most doubles them."""
    affordable = min(seconds_left / _MARGIN, _MOST_SECONDS)
    return min(2 * steps, math.floor(affordable * steps / seconds)) if seconds > 0 else 0


class _SpacedHook:
    """All ranks count the same calls, so they agree on which of them broadcast."""

    def __init__(self, hook: Callable[..., None], seconds_left: Callable[[], float]) -> None:
        self._hook, self._seconds_left = hook, seconds_left
        self._steps = self._skips = self._epoch = 0
        self._checked_at = -math.inf

    def stop_skipping(self) -> None:
        """A validation or an epoch's end may take any time, so a look must follow it."""
        self._skips = 0

    def __call__(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._steps += 1
        if self._steps <= self._skips and trainer.current_epoch == self._epoch:
            return
        now, left, self._epoch = time.monotonic(), self._seconds_left(), trainer.current_epoch
        skips = steps_to_skip(left, self._steps, now - self._checked_at)
        self._skips = trainer.strategy.broadcast(skips if left > 0 else _DUE)
        self._steps, self._checked_at = 0, now
        if self._skips == _DUE:
            self._hook(trainer, pl_module, outputs, batch, batch_idx)
