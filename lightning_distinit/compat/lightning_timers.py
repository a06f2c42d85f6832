"""Lightning's callbacks that broadcast rank 0's reading of the clock after every step."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_distinit.compat.lightning_hooks import inherits
from lightning_distinit.compat.patching import patch_method

HOOK = "on_train_batch_end"


def timed_callbacks(trainer: Any) -> Iterator[tuple[Any, Callable[[], float]]]:
    """Each with a function that gives its seconds left. Until those are up, its hook does nothing else."""
    is_automatic = trainer.lightning_module.automatic_optimization  # Or Lightning may ignore the interval.
    for one in trainer.callbacks:
        if inherits(trainer, one, "Timer", HOOK, "_check_time_remaining", "time_elapsed", "time_remaining"):
            if getattr(one, "_interval", None) == "step" and one.time_remaining() is not None:
                yield one, one.time_remaining
        elif is_automatic and inherits(trainer, one, "ModelCheckpoint", HOOK):
            has_interval = getattr(one, "_train_time_interval", None) and hasattr(one, "_last_time_checked")
            if has_interval and not getattr(one, "_every_n_train_steps", None):
                yield one, partial(_seconds_to_checkpoint, one)


def before_validation(undo: ExitStack, trainer: Any, call: Callable[[], None]) -> None:
    """On every rank, unlike ``on_validation_start``, which a rank without validation data skips."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    original = loop.run

    def run(*args: Any, **kwargs: Any) -> Any:
        call()
        return original(*args, **kwargs)

    patch_method(undo, loop, "run", run)


def _seconds_to_checkpoint(callback: Any) -> float:
    if callback._last_time_checked is None:
        return 0.0
    return float(
        callback._last_time_checked + callback._train_time_interval.total_seconds() - time.monotonic()
    )
