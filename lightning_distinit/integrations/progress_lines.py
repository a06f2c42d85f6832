"""Lightning's default progress bar, as a line every half minute, for output that is no terminal.

The bar stays the same object, because users' code may reach for it. Rich's draws nothing in a file until the
run ends. tqdm's is made to draw nothing at all.
"""

import io
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

from lightning_distinit.compat import lightning_setup
from lightning_distinit.compat.patching import patch_method
from lightning_distinit.integrations import packages

_SECONDS_BETWEEN_LINES = 30.0
_FORMAT = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"

#: Each loop's name in the hooks, its name in the bar's attributes, and the hook at its end.
_LOOPS = (
    ("train", "train", "on_train_epoch_end"),
    ("validation", "val", "on_validation_end"),
    ("test", "test", "on_test_end"),
    ("predict", "predict", "on_predict_end"),
)


def are_wanted(trainer: Any, bar: Any) -> bool:
    """``bar`` is the one that Lightning has added. The user may have changed or replaced it since."""
    package = packages.package_of(type(trainer))
    is_watched = lightning_setup.is_interactive(package.fabric) or os.isatty(1)
    if is_watched or not trainer.is_global_zero or bar is None or bar is not trainer.progress_bar_callback:
        return False
    is_lightnings = type(bar).__module__.startswith(f"{package.name}.")
    has_own_hooks = any(name.startswith(("on_", "init_")) for name in vars(bar))
    return is_lightnings and not has_own_hooks and bar.refresh_rate == type(bar)().refresh_rate


def print_lines(undo: ExitStack, trainer: Any, bar: Any) -> None:
    tqdm = packages.package_of(type(trainer)).load("callbacks.progress.tqdm_progress", "Tqdm")
    printer, is_tqdm = _Printer(trainer, bar, tqdm), hasattr(bar, "init_train_tqdm")
    for loop in ("sanity", *(names[0] for names in _LOOPS)):
        patch_method(undo, bar, f"init_{loop}_tqdm", lambda: tqdm(disable=bar.is_disabled, file=_Nowhere()))
    for loop, short, end in _LOOPS:
        hook = f"on_{loop}_batch_end"
        update = partial(_count, bar, f"{short}_progress_bar") if is_tqdm else getattr(bar, hook)
        patch_method(undo, bar, hook, partial(_call_both, update, partial(printer.after_batch, loop, short)))
        patch_method(undo, bar, end, partial(_call_both, getattr(bar, end), partial(printer.at_end, loop)))


def _call_both(first: Callable[..., None], second: Callable[..., None], *args: Any) -> None:
    first(*args)
    second(*args)


def _count(bar: Any, name: str, trainer: Any, module: Any, outputs: Any, batch: Any, *at: int) -> None:
    """All of tqdm's hook that is needed. Drawing would cost each step some time."""
    getattr(bar, name).n = at[0] + 1


@dataclass
class _Pass:
    """One pass through a loader. It is timed from the end of its first batch, wherever it has resumed."""

    label: str
    total: float
    first: int
    began: float
    done: int = 0


class _Printer:
    """Follows the passes, and prints one's line when that is due."""

    def __init__(self, trainer: Any, bar: Any, tqdm: Any) -> None:
        self._trainer, self._bar, self._tqdm = trainer, bar, tqdm
        self._passes: dict[str, _Pass] = {}
        self._printed_at = time.monotonic()

    def after_batch(self, loop: str, short: str, *args: Any) -> None:
        index, loader, now = args[4], (*args, 0)[5], time.monotonic()
        if not self._bar.is_enabled:
            return
        if index == 0 or loop not in self._passes:
            self._passes[loop] = _Pass(*self._describe(loop, short, loader, index + 1), index + 1, now)
        self._passes[loop].done = index + 1
        self._write(loop if now - self._printed_at >= _SECONDS_BETWEEN_LINES else None)

    def at_end(self, loop: str, *_: Any) -> None:
        is_in_epochs_line = loop == "validation" and self._trainer.state.fn == "fit"
        self._write(loop if loop in self._passes and not is_in_epochs_line else None)
        self._passes.pop(loop, None)

    def _describe(self, loop: str, short: str, loader: int, done: int) -> tuple[str, float]:
        trainer, bar = self._trainer, self._bar
        if loop == "train":  # With only max_steps, the bar's total is the steps that are left.
            total = min(trainer.num_training_batches, done + bar.total_train_batches)
            return f"Epoch {trainer.current_epoch}", total
        name = getattr(bar, "sanity_check_description" if trainer.sanity_checking else f"{loop}_description")
        totals = trainer.num_sanity_val_batches if trainer.sanity_checking else None
        totals = totals or getattr(trainer, f"num_{short}_batches")
        return f"{name} DataLoader {loader}", totals[loader] if isinstance(totals, list) else totals

    def _write(self, loop: str | None) -> None:
        """It flushes even without a line, as tqdm's bar does, so that a kill loses none of the script's."""
        line = self._line(loop) if loop and self._bar.is_enabled else ""
        with suppress(OSError, ValueError, AttributeError):  # It is broken, closed or full, or can't flush.
            print(line, end="\n" if line else "", flush=True)

    def _line(self, loop: str) -> str:
        one, trainer, tqdm = self._passes[loop], self._trainer, self._tqdm
        metrics = self._bar.get_metrics(trainer, trainer.lightning_module) if loop == "train" else {}
        shown = (
            f"{name}={tqdm.format_num(x) if isinstance(x, Number) else x}" for name, x in metrics.items()
        )
        self._printed_at = time.monotonic()
        line: str = tqdm.format_meter(
            one.done,
            one.total if math.isfinite(one.total) else None,
            self._printed_at - one.began,
            prefix=one.label,
            bar_format=_FORMAT,
            postfix=", ".join(shown),
            initial=one.first,
        )
        return line


class _Nowhere(io.TextIOBase):
    """A file that keeps nothing."""

    def write(self, text: str) -> int:
        return len(text)
