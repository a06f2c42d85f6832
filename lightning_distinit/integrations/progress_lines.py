"""Lightning's default progress bar, as a line every half minute, for output that is no terminal."""

import io
import sys
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from lightning_distinit.compat import lightning_setup
from lightning_distinit.integrations import packages

if TYPE_CHECKING:

    class _Bar(Any):  # type: ignore[misc]
        """Stands for the ``TQDMProgressBar`` of either of Lightning's packages."""

else:
    _Bar = object

_SECONDS_BETWEEN_LINES = 30.0
_FORMAT = "{desc}{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


def replace_default_bar(undo: ExitStack, trainer: Any, bar: Any) -> None:
    """``bar`` is the one that Lightning has added. It stays if the user has changed or replaced it since."""
    package = packages.package_of(type(trainer))
    is_watched = lightning_setup.is_interactive(package.fabric) or (sys.stdout and sys.stdout.isatty())
    if is_watched or not trainer.is_global_zero or bar is None or bar is not trainer.progress_bar_callback:
        return
    is_lightnings = type(bar).__module__.startswith(f"{package.name}.")
    if is_lightnings and bar.is_enabled and bar.refresh_rate == type(bar)().refresh_rate:
        lines = package.ours("_ProgressLines")()
        _swap(trainer, bar, lines)
        undo.callback(_swap, trainer, lines, bar)


def _swap(trainer: Any, old: object, new: object) -> None:
    trainer.callbacks[:] = [new if one is old else one for one in trainer.callbacks]


class ProgressLinesMixin(_Bar):
    """Keeps tqdm's bars, which users' code may reach for, but they draw nothing and cost a step nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_at = time.monotonic()

    def init_train_tqdm(self) -> Any:
        tqdm = packages.package_of(type(self)).load("callbacks.progress.tqdm_progress", "Tqdm")
        return tqdm(disable=self.is_disabled, file=_Nowhere(), bar_format=_FORMAT, smoothing=0)

    init_sanity_tqdm = init_validation_tqdm = init_test_tqdm = init_predict_tqdm = init_train_tqdm

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if self._advance(self.train_progress_bar, index):
            self.train_progress_bar.set_postfix(self.get_metrics(trainer, module))
            self._print(self.train_progress_bar)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        super().on_train_epoch_end(trainer, module)
        self._print(self.train_progress_bar)

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *at: int) -> None:
        if self._advance(self.val_progress_bar, at[0]):
            self._print(self.val_progress_bar)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "validate":  # In a fit, the epoch's line shows the result.
            self._print(self.val_progress_bar)
        super().on_validation_end(trainer, module)

    def on_test_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *at: int) -> None:
        if self._advance(self.test_progress_bar, at[0]):
            self._print(self.test_progress_bar)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._print(self.test_progress_bar)
        super().on_test_end(trainer, module)

    def on_predict_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *at: int) -> None:
        if self._advance(self.predict_progress_bar, at[0]):
            self._print(self.predict_progress_bar)

    def on_predict_end(self, trainer: Any, module: Any) -> None:
        self._print(self.predict_progress_bar)
        super().on_predict_end(trainer, module)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """For ``LightningModule.print``. tqdm's bar would drop what comes between two loops."""
        print(*args, **kwargs)

    def _advance(self, bar: Any, index: int) -> bool:
        """Returns whether a line is due."""
        bar.n = index + 1
        return bool(self.is_enabled) and time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES

    def _print(self, bar: Any) -> None:
        self._printed_at = time.monotonic()
        if self.is_enabled and not bar.disable:
            with suppress(OSError, ValueError):  # The pipe is broken or closed, or the disk is full.
                print(bar, flush=True)


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)
