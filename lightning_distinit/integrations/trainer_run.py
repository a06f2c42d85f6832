"""One call of a Trainer's ``fit``, ``validate``, ``test`` or ``predict``, as a ``Run``."""

import logging
import math
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch.utils.data import DataLoader

from lightning_distinit import console
from lightning_distinit.compat import lightning_hooks, lightning_loops, lightning_restart
from lightning_distinit.integrations import packages
from lightning_distinit.integrations.trainer_l2 import TrainerL2
from lightning_distinit.integrations.trainer_progress import TrainerProgress
from lightning_distinit.integrations.trainer_recording import Recording
from lightning_distinit.integrations.trainer_requeue import TrainerRequeue
from lightning_distinit.integrations.trainer_resumption import Resumption
from lightning_distinit.monitor.messages import STOPPED_STATUS, StopAt
from lightning_distinit.options import Options
from lightning_distinit.resume.weights import weights_fingerprint
from lightning_distinit.run.run import SIGTERM, Run, RunConfig
from lightning_distinit.run.workers import shield_workers
from lightning_distinit.session import Session

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_T = TypeVar("_T")
_log = logging.getLogger("lightning_distinit")


class TrainerRun(Run):
    """Knows where a Trainer can stop and resume. All that it changes in the Trainer is undone at its end."""

    def __init__(self, session: Session, trainer: "Trainer", options: Options) -> None:
        super().__init__(session)
        self.trainer, self._options = trainer, options
        self._package = packages.package_of(type(trainer))
        self._stop_exception = self._package.load("utilities.exceptions", "SIGTERMException")
        self._is_fit = trainer.state.fn == "fit"
        self._has_started = False
        self.recording: Recording | None = None
        self._resumption: Resumption | None = None
        self._l2: TrainerL2 | None = None
        self._trained_weights: int | None = None
        """Their fingerprint, during a fit's validation."""
        self._deferred_stop: StopAt | None = None
        self._progress = TrainerProgress(trainer)
        self.config = RunConfig(
            stall_timeout=options.stall_timeout,
            stop_signals={int(signal.SIGTERM): SIGTERM},
            checkpoint=options.preemption_checkpoint if self._is_fit else None,
            flush=self._flush_loggers,
            loop_state=self._progress.loop_state,
        )
        self.requeue = TrainerRequeue(self, trainer)
        if options.failure_guard and not self.is_nested:
            self.requeue.take_over()

    def call(self, function: Callable[[], _T]) -> _T:
        """After an exception the run lasts through Lightning's hooks, until the strategy's teardown."""
        try:
            result = function()
            self._stop_if(self.pass_boundary())
        except BaseException as error:
            if lightning_loops.is_tuners_exit(error):
                self.end()
                raise
            is_sigterm = isinstance(error, self._stop_exception)
            if is_sigterm and self.agreement:  # From a stock Trainer in a hook, it would mean success.
                cast(SystemExit, error).code = STOPPED_STATUS
            self.fail(error, is_stop=self.has_stopped and is_sigterm)
            lightning_loops.skip_checkpoints_if(self.undo, self.trainer, self._cannot_save)
            raise
        self.end()
        return result

    def end(self) -> None:
        if self.agreement:
            lightning_loops.restore_signal_handlers(self.trainer)
        super().end()

    def on_ranks_joined(self) -> None:
        if self._is_fit and self._options.exact_resume:
            self.recording = Recording(self.undo, self.trainer)
            lightning_restart.around_fit_loop(self.undo, self.trainer, self._run_fit_loop)
        monitor = self.session.monitor
        can_stop_alone = self._options.failure_guard and hasattr(signal, "pthread_sigmask")
        if (monitor.world_size if monitor else int(can_stop_alone)) != self.trainer.world_size:
            return  # Lightning handles signals and requeueing, as it would without us.
        register = (lambda: None) if self.is_nested else self.session.signals.reinstall
        if not lightning_loops.take_over_signals(
            self.undo, self.trainer, register, self._after_batch, self._after_epoch
        ):
            _log.warning("lightning-distinit: This version of Lightning must handle signals by itself.")
            self.config = replace(self.config, stop_signals={})
        if self._is_fit:
            lightning_restart.around_validation(self.undo, self.trainer, self._validate)
        self.begin(self.config, monitor)
        self._progress.follow(self.undo, None if self.is_nested else monitor)

    def on_load_checkpoint(self, checkpoint: dict[str, Any], *, weights_only: bool | None) -> None:
        """Only the checkpoint that the run starts from counts: callbacks may load others."""
        if self._has_started or lightning_hooks.running_hook(self.trainer):
            return
        self._has_started = True
        self.requeue.on_load_checkpoint(checkpoint)
        if self.recording and lightning_restart.has_begun(checkpoint):
            self._resumption = Resumption(
                self.recording, checkpoint, weights_only=weights_only, on_progress=self.note_progress
            )

    def on_dataloader(self, loader: Any) -> None:
        if (self.agreement or self.monitor) and isinstance(loader, DataLoader) and loader.num_workers:
            shield_workers(self.undo, loader)

    def on_train_start(self) -> None:
        device = self.trainer.strategy.root_device
        if self._options.l2_fetch_granularity == "auto" and device.type == "cuda":
            self._l2 = TrainerL2(self.session, device, self.trainer.global_rank)
            self.undo.callback(self._l2.pause)

    def on_train_batch_start(self, index: int) -> None:
        self.note_progress()
        self._progress.on_train_batch_start(index)
        if index == 0 and self.monitor:
            self.monitor.scan_children()
        if self._l2 and index % self.trainer.accumulate_grad_batches == 0:
            self._l2.before_step()

    def on_evaluation_start(self) -> None:
        batches = self._evaluation_batches()
        self._progress.on_evaluation_start(batches)
        if self._l2:
            self._l2.pause()
        if not (self._is_fit and self.trainer.validating and lightning_loops.is_accumulating(self.trainer)):
            self._stop_if(self.pass_boundary(batches))
        if self.monitor:
            self.monitor.scan_children()

    def on_evaluation_batch(self) -> None:
        self._progress.on_evaluation_batch()
        self._stop_if(self.pass_evaluation_batch())

    def on_save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path) -> None:
        self.requeue.on_save_checkpoint(checkpoint, path)
        if self.recording:
            self.recording.add_to(
                checkpoint,
                path,
                should_stop=self.has_stopped and self.trainer.should_stop,
                is_alone=not self.may_use_collectives(),
            )

    def _run_fit_loop(self, original: Callable[[], None]) -> None:
        recording = cast(Recording, self.recording)
        if lightning_hooks.running_hook(self.trainer):  # A trial of the Tuner's.
            with recording.not_waiting():
                original()
            return
        self._has_started = True
        if self._resumption:
            self._resumption.run(self.undo, original)
        else:
            original()
        recording.note_end()

    def _validate(self, validate: Callable[[], _T]) -> _T:
        self._trained_weights = weights_fingerprint(self.trainer.lightning_module)
        result = validate()
        self._trained_weights = None
        return result

    def _after_batch(self, is_last: bool) -> None:
        """Accumulated gradients are in no checkpoint. The last batch's boundary follows the epoch's hooks."""
        if is_last or lightning_loops.is_accumulating(self.trainer):
            return
        stop = self.pass_boundary() or self._deferred_stop
        if stop and self._awaits_manual_step():
            self._deferred_stop = stop
        else:
            self._stop_if(stop)

    def _awaits_manual_step(self) -> bool:
        """Until Lightning has counted a step, the model may be one that steps behind its back."""
        trainer = self.trainer
        if not self.recording or trainer.lightning_module.automatic_optimization:
            return False
        is_waiting = trainer.global_step > 0 and self.recording.is_accumulating_manually()
        return trainer.strategy.reduce_boolean_decision(is_waiting, all=False)

    def _after_epoch(self) -> None:
        self._progress.on_train_epoch_end()
        self._stop_if(self.pass_boundary())

    def _evaluation_batches(self) -> int:
        """0 if the length is unknown. It may then differ between ranks, which can't stop in the middle."""
        stage = {"sanity_check": "sanity_val", "test": "test", "predict": "predict"}
        batches = getattr(self.trainer, f"num_{stage.get(self.trainer.state.stage or '', 'val')}_batches")
        total = sum(batches) if isinstance(batches, list) else batches
        return 0 if total == math.inf else int(total)

    def _stop_if(self, stop: StopAt | None) -> None:
        trainer = self.trainer
        if self._trained_weights is None:
            stop, self._deferred_stop = stop or self._deferred_stop, None
        elif stop and self._has_other_weights():
            stop, self._deferred_stop = None, stop
        if stop is None:
            return
        if self.recording:
            self.recording.note_stop()
        if self._is_fit and (trainer.validating or trainer.sanity_checking):
            lightning_loops.rewind_validation(trainer)
        self.stop(stop, trainer.global_step, self._save, trainer.strategy.barrier)
        lightning_loops.set_received_sigterm(trainer, True)
        raise self._stop_exception(STOPPED_STATUS)

    def _has_other_weights(self) -> bool:
        """A callback may validate with averaged weights. A checkpoint from then would train on with those."""
        has_changed = weights_fingerprint(self.trainer.lightning_module) != self._trained_weights
        return self.trainer.strategy.reduce_boolean_decision(has_changed, all=False)

    def _save(self, path: str | Path) -> None:
        self.trainer.save_checkpoint(path, weights_only=False)
        self.trainer.strategy.checkpoint_io.teardown()  # An asynchronous write must end first.

    def _cannot_save(self, path: str | Path) -> bool:
        """For the hooks that handle an exception."""
        strategy = self.trainer.strategy
        is_sharded = strategy.restore_checkpoint_after_setup or any(
            hasattr(optimizer, "consolidate_state_dict") for optimizer in strategy.optimizers
        )
        if self.is_broken:
            console.say(self.rank, f"{path} is not saved, as a collective has failed.")
        elif is_sharded and not self.may_use_collectives():
            console.say(
                self.rank, f"{path} is not saved, as it needs the shards of ranks that have not raised."
            )
        else:
            return False
        return True

    def _flush_loggers(self) -> None:
        for logger in self.trainer.loggers:
            logger.finalize("failed")
