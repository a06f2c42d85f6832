"""Enters a Trainer's fit loop at the very point where a checkpoint was saved.

Most checkpoints are saved inside a hook, before their step or epoch has ended. Lightning guesses the point
from its counters, and leaves out the rest: a validation, a plateau scheduler's step, a row of the log. Here
Lightning's own methods run that rest.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from lightning_distinit.compat import lightning_hooks
from lightning_distinit.compat.patching import patch_method


class Point(str, Enum):
    """Where a fit can go on exactly. Checkpoints hold these values."""

    BATCH_END = "on_train_batch_end"
    BEFORE_VALIDATION = "before validation"
    VALIDATION_END = "on_validation_end"
    BETWEEN_BATCHES = "between batches"
    EPOCH_END = "on_train_epoch_end"
    BETWEEN_EPOCHS = "between epochs"
    FIT_END = "on_train_end"

    @property
    def is_outside_epochs(self) -> bool:
        return self in (Point.BETWEEN_EPOCHS, Point.FIT_END)


@dataclass(frozen=True)
class Counters:
    """What Lightning's progress says of the training."""

    has_begun: bool
    is_in_epoch: bool
    has_batches_left: bool
    batches: int
    """Those of this epoch that have been trained on."""
    unfinished: int
    """Those that were fetched, but not trained on to the end."""
    total: int


def counters_of(trainer: Any) -> Counters:
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    return Counters(
        has_begun=batches.total.ready > 0,
        is_in_epoch=epochs.started > epochs.processed,
        has_batches_left=not loop.epoch_loop._num_ready_batches_reached(),
        batches=batches.current.processed,
        unfinished=batches.current.ready - batches.current.processed,
        total=batches.total.ready,
    )


def has_begun(checkpoint: dict[str, Any]) -> bool:
    """Whether a checkpoint can resume a fit that had got as far as its first batch."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
    return "lr_schedulers" in checkpoint and progress.get("total", {}).get("ready", 0) > 0


def around_fit_loop(undo: ExitStack, trainer: Any, run: Callable[[Callable[[], None]], None]) -> None:
    """Call ``run(original)`` in place of the fit's loop."""
    original = trainer.fit_loop.run
    patch_method(undo, trainer.fit_loop, "run", lambda: run(original))


def around_validation(undo: ExitStack, trainer: Any, run: Callable[[Callable[[], Any]], Any]) -> None:
    """Call ``run(original)`` in place of each of the fit's validations, and of its sanity check."""
    validation, original = trainer.fit_loop.epoch_loop.val_loop, trainer.fit_loop.epoch_loop.val_loop.run
    patch_method(undo, validation, "run", lambda: run(original))


def before_manual_step(undo: ExitStack, trainer: Any, action: Callable[[], None]) -> None:
    """Call ``action`` before each ``training_step`` of a model that optimizes manually."""
    manual = trainer.fit_loop.epoch_loop.manual_optimization
    original = manual.run

    def run(*args: Any) -> Any:
        action()
        return original(*args)

    patch_method(undo, manual, "run", run)


def before_first_batch(undo: ExitStack, trainer: Any, action: Callable[[], None]) -> None:
    """Call ``action`` once, when Lightning has settled its counters and is about to fetch a batch."""
    batches, only_once = trainer.fit_loop.epoch_loop, undo.enter_context(ExitStack())
    start = batches.on_run_start

    def on_run_start(fetcher: Any) -> None:
        only_once.close()
        action()
        start(fetcher)

    patch_method(only_once, batches, "on_run_start", on_run_start)


def saved_steps(trainer: Any, saver: object, path: str) -> dict[str, list[Any]]:
    """What each ``ModelCheckpoint`` knows of its last save, and leaves out of its state."""
    return {
        one.state_key: [
            trainer.global_step if one is saver else one._last_global_step_saved,
            path if one is saver else str(one._last_checkpoint_saved),
            getattr(one, "_defer_save_until_validation", False) and one is not saver,
        ]
        for one in _model_checkpoints(trainer)
    }


def restore_saved_steps(trainer: Any, steps: dict[str, list[Any]]) -> None:
    for one in _model_checkpoints(trainer):
        if saved := steps.get(one.state_key):
            one._last_global_step_saved, one._last_checkpoint_saved, one._defer_save_until_validation = saved


def hooks_that_need_no_batch(trainer: Any) -> set[str]:
    """Those whose ``on_train_batch_end`` can be called although the batch and its outputs are gone."""
    stock = lightning_hooks.callback_class(trainer, "ModelCheckpoint").on_train_batch_end
    return {one.state_key for one in _model_checkpoints(trainer) if type(one).on_train_batch_end is stock}


def _model_checkpoints(trainer: Any) -> list[Any]:
    kind = lightning_hooks.callback_class(trainer, "ModelCheckpoint")
    return [one for one in trainer.callbacks if isinstance(one, kind)]


def _needs_epoch_start(trainer: Any, callback: Any) -> bool:
    if isinstance(callback, lightning_hooks.callback_class(trainer, "StochasticWeightAveraging")):
        # It makes its scheduler there. In its extra last epoch it would erase the batch norm statistics.
        return bool(trainer.current_epoch <= callback.swa_end)
    names = ("ProgressBar", "GradientAccumulationScheduler")
    return isinstance(callback, tuple(lightning_hooks.callback_class(trainer, name) for name in names))


@dataclass(frozen=True)
class Restart:
    """One entry into the loop."""

    trainer: Any
    point: Point
    pending: list[str]
    """Those whom the hook at that point had not reached."""
    has_data_left: bool
    """Even after an epoch's end there is some, if ``max_time`` or ``should_stop`` has cut the epoch short."""
    restore: Callable[[], None]
    """Brings back the data's position, the generators and the metrics, after the hooks that begin a fit."""
    on_error: Callable[[str], None]
    """Told of a hook that fails because it needs something from the part that this process didn't run."""

    def run(self, original: Callable[[], None]) -> None:
        """In place of the fit loop's ``run``, once it has its loaders."""
        loop = self.trainer.fit_loop
        if not loop.max_batches or self.trainer.limit_train_batches == 0:
            return
        if self.point is Point.FIT_END and loop.done:
            self.restore()
            return
        torch.set_grad_enabled(True)
        if self.point is Point.EPOCH_END:
            loop.epoch_progress.total.processed -= 1
            loop.epoch_progress.current.processed -= 1
        before = counters_of(self.trainer).total
        loop.on_run_start()
        if self.point.is_outside_epochs:
            self._forget_restart()
            self._set_last_sampler_epoch()
            self.restore()
        else:
            self._finish_epoch()
        if loop.done:
            with ExitStack() as meanwhile:
                if counters_of(self.trainer).total == before:
                    lightning_hooks.restrict(
                        meanwhile, self.trainer, Point.FIT_END.value, None, self.on_error
                    )
                loop.on_run_end()
            return
        with ExitStack() as meanwhile:
            patch_method(meanwhile, loop, "on_run_start", lambda: None)
            original()

    def _set_last_sampler_epoch(self) -> None:
        """Persistent workers go on from the epoch that has ended, so its order is needed once more."""
        loop = self.trainer.fit_loop
        set_epoch = sys.modules[type(loop).__module__]._set_sampler_epoch
        for loader in loop._combined_loader.flattened:
            set_epoch(loader, max(0, loop.epoch_progress.current.processed - 1))

    def _finish_epoch(self) -> None:
        trainer, loop, batches = self.trainer, self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop
        self._begin_epoch_again()
        before = counters_of(trainer).total
        with ExitStack() as meanwhile:
            start = batches.on_run_start
            patch_method(meanwhile, batches, "reset", lambda: None)
            patch_method(
                meanwhile, batches, "on_run_start", lambda fetcher: self._finish_step(start, fetcher)
            )
            loop.advance()
        with ExitStack() as meanwhile:
            if counters_of(trainer).total == before:
                names = self.pending if self.point is Point.EPOCH_END else None
                lightning_hooks.restrict(meanwhile, trainer, Point.EPOCH_END.value, names, self.on_error)
                self._allow_missing_monitors(meanwhile)
            loop.on_advance_end()

    def _allow_missing_monitors(self, undo: ExitStack) -> None:
        """A metric is missing at the epoch's end if it was lost, or if the hook that logs it has failed."""

        def guard(owner: Any, name: str, label: str) -> None:
            method = getattr(owner, name)

            def call(*args: Any, **kwargs: Any) -> None:
                try:
                    method(*args, **kwargs)
                except Exception as error:
                    if type(error).__name__ != "MisconfigurationException":
                        raise
                    self.on_error(f"{label} raised {error!r}")

            patch_method(undo, owner, name, call)

        guard(self.trainer.fit_loop.epoch_loop, "update_lr_schedulers", "A scheduler's step")
        for one in _model_checkpoints(self.trainer):
            guard(one, Point.EPOCH_END.value, type(one).__name__)

    def _begin_epoch_again(self) -> None:
        """Since 2.5 Lightning leaves out ``on_train_epoch_start`` here, which some of its callbacks need."""
        trainer, loop = self.trainer, self.trainer.fit_loop
        epochs = loop.epoch_progress.state_dict()
        # An epoch that had ended and now goes on needs the hook, and Lightning would have called it too.
        is_reopened = self.has_data_left and not loop.restarting
        if hasattr(loop, "_restart_stage") and not is_reopened:
            loop._restart_stage = "restarted_mid_epoch"
            for one in filter(lambda one: _needs_epoch_start(trainer, one), trainer.callbacks):
                one.on_train_epoch_start(trainer, trainer.lightning_module)
        loop.on_advance_start()
        loop.epoch_progress.load_state_dict(epochs)

    def _finish_step(self, start: Callable[[Any], None], fetcher: Any) -> None:
        trainer, batches = self.trainer, self.trainer.fit_loop.epoch_loop
        self.restore()
        batches._restarting = True  # Or Lightning would make a new iterator.
        start(fetcher)
        self._forget_restart()
        trainer._logger_connector._first_loop_iter = False  # Or `self.log` would reset what was restored.
        if self.point is Point.BATCH_END:
            self._finish_batch()
        with ExitStack() as meanwhile:
            if self.point in (Point.BEFORE_VALIDATION, Point.VALIDATION_END):
                patch_method(meanwhile, batches, "_should_check_val_fx", lambda *_: True)
            if self.point is Point.VALIDATION_END:
                patch_method(meanwhile, batches.val_loop, "run", self._finish_validation)
            if self.point not in (Point.BETWEEN_BATCHES, Point.EPOCH_END):
                batches.on_advance_end(fetcher)

    def _finish_batch(self) -> None:
        trainer, batches, hook = self.trainer, self.trainer.fit_loop.epoch_loop, Point.BATCH_END.value
        with ExitStack() as meanwhile:
            names = hooks_that_need_no_batch(trainer).intersection(self.pending)
            lightning_hooks.restrict(meanwhile, trainer, hook, names, self.on_error)
            lightning_hooks.call_callbacks(trainer, hook, None, None, batches.batch_idx)
        trainer._logger_connector.on_batch_end()
        batches.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def _finish_validation(self) -> None:
        trainer, validation = self.trainer, self.trainer.fit_loop.epoch_loop.val_loop
        trainer._logger_connector.epoch_end_reached()
        with ExitStack() as meanwhile, torch.no_grad():
            lightning_hooks.restrict(meanwhile, trainer, self.point.value, self.pending, self.on_error)
            validation._on_evaluation_model_eval()
            validation._on_evaluation_end()
            validation._on_evaluation_model_train()

    def _forget_restart(self) -> None:
        loop = self.trainer.fit_loop
        batches = loop.epoch_loop
        for one in (
            loop,
            batches,
            batches.val_loop,
            batches.automatic_optimization,
            batches.manual_optimization,
        ):
            one._restarting = False
            getattr(one, "on_iteration_done", str)()
