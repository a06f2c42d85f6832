"""What our strategies add for a Trainer: each hook tells the run and the checks where the Trainer is."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from lightning_distinit import session, startup
from lightning_distinit.compat import (
    data_preparation,
    lightning_bar_metrics,
    lightning_checks,
    lightning_log_calls,
    lightning_setup,
)
from lightning_distinit.compat.compiler import never_compiled
from lightning_distinit.integrations import packages, progress_lines, script_checks, trainer_timers
from lightning_distinit.integrations.strategy import StrategyMixin
from lightning_distinit.integrations.trainer_checks import TrainerChecks
from lightning_distinit.integrations.trainer_recording import Recording
from lightning_distinit.integrations.trainer_run import TrainerRun
from lightning_distinit.integrations.trainer_seed import TrainerSeed
from lightning_distinit.parallel import seeding
from lightning_distinit.run import loop

_T = TypeVar("_T")


class AffinityMixin(StrategyMixin):
    """Gives a Trainer's strategy the behaviour and the arguments of ``AffinityDDPStrategy``.

    Example::

        class MyStrategy(AffinityMixin, DeepSpeedStrategy): ...
    """

    _recording: Recording | None = None
    """That of the latest fit."""
    _checks: TrainerChecks | None = None
    """Until the run ends or raises."""
    _own_seed: seeding.OwnSeed | None = None
    """It travels with the strategy to ranks that Lightning spawns."""
    _seed: TrainerSeed | None = None
    _has_users_bar = False
    _default_bar: object = None
    """The progress bar that Lightning has added, from a run's launch to its start."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        packages.check_bases(cls, StrategyMixin, is_for_fabric=False)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        own, package = session.current(), packages.package_of(type(self))
        bar = package.load("callbacks", "ProgressBar")
        self._has_users_bar = any(isinstance(one, bar) for one in lightning_setup.given_callbacks())
        if _can_find_batch_size(self) and own.is_first(("batch size finder", package.name)):
            lightning_checks.allow_batch_size_finder(own.undo, package.name, _can_find_batch_size)

    @property
    def _run(self) -> TrainerRun | None:
        """It is kept on the session, because a strategy gets copied and pickled."""
        for run in reversed(session.current().runs):
            if isinstance(run, TrainerRun) and run.trainer.strategy is self:
                return run
        return None

    def _launch(
        self, launch: Callable[..., _T], function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> _T:
        self._own_seed = seeding.own_seed_in_force()
        return super()._launch(launch, function, *args, **kwargs)

    def _run_in_rank(self, function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        trainer: Any = getattr(function, "__self__", None)
        if not hasattr(trainer, "fit_loop"):  # The user has called the launcher directly.
            return function(*args, **kwargs)
        if trainer.state.fn == "fit":  # It saves its own state at a stop. An evaluation is part of the loop.
            loop.end_loop(session.current())
        is_child = lightning_setup.start_method_of(self) != "popen"
        if is_child and self._own_seed:  # All have the parent's seed, which rank 0 would take for its own.
            seeding.set_seed(self._own_seed.seed)
        run = TrainerRun(session.current(), trainer, self._options)
        self._default_bar = None if self._has_users_bar else trainer.progress_bar_callback
        try:
            return run.call(partial(function, *args, **kwargs))
        finally:
            if is_child:  # Only the parent gets to teardown.
                run.end()

    def _begin_run(self) -> None:
        if run := self._run:
            run.on_ranks_joined()
            self._recording = run.recording or self._recording

    def setup_environment(self) -> None:
        super().setup_environment()
        if run := self._run:
            run.requeue.on_group_made()
            self._speed_up_steps(run)
            data_preparation.surround_prepare_data(run.undo, run.trainer, session.current().on_all_cpus)
            if self._own_seed:
                run.undo.callback(setattr, self, "_seed", self._seed)
                self._seed = TrainerSeed(run, self._own_seed, warns=bool(self._options.consistency_checks))
            if checker := script_checks.new_checker(self._options.consistency_checks):
                run.undo.callback(setattr, self, "_checks", self._checks)
                self._checks = TrainerChecks(run, checker)

    def _speed_up_steps(self, run: TrainerRun) -> None:
        bar, self._default_bar = self._default_bar, None
        wants_lines = self._options.configure_logging and progress_lines.are_wanted(run.trainer, bar)
        lightning_bar_metrics.defer(run.undo, run.trainer, has_failed=lambda: run.error is not None)
        if wants_lines:
            progress_lines.print_lines(run.undo, run.trainer, bar)
        lightning_log_calls.speed_up(run.undo, packages.package_of(type(self)).name)
        trainer_timers.skip_early_checks(run.undo, run.trainer)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint: dict[str, Any] = super().load_checkpoint(*args, **kwargs)
        if run := self._run:
            # A Lightning that doesn't pass this argument loads any pickle.
            run.on_load_checkpoint(checkpoint, weights_only=kwargs.get("weights_only", False))
        if self._checks:
            self._checks.on_load_checkpoint(checkpoint)
        return checkpoint

    def process_dataloader(self, dataloader: Any) -> Any:
        if run := self._run:
            run.on_dataloader(dataloader)
            if self._seed:
                self._seed.on_dataloader(dataloader)
        if self._checks:
            self._checks.on_dataloader(dataloader)
        return super().process_dataloader(dataloader)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.world_size == 1:
            lightning_checks.drop_unfinished_backward(self.model)
        if run := self._run:
            run.on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if run := self._run:
            run.on_train_batch_start(batch_idx)
        if self._checks:
            self._checks.on_train_batch_start(batch_idx)
        super().on_train_batch_start(batch, batch_idx)

    @never_compiled
    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        if run := self._run:
            run.note_progress()
        if self._checks:
            self._checks.on_backward()
        super().pre_backward(closure_loss)

    def on_validation_start(self) -> None:
        if run := self._run:
            run.on_evaluation_start()
        super().on_validation_start()

    def on_test_start(self) -> None:
        if run := self._run:
            run.on_evaluation_start()
        super().on_test_start()

    def on_predict_start(self) -> None:
        if run := self._run:
            run.on_evaluation_start()
        super().on_predict_start()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if run := self._run:
            run.on_evaluation_batch()
        return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        if run := self._run:
            run.on_evaluation_batch()
        return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        if run := self._run:
            run.on_evaluation_batch()
        return super().predict_step(*args, **kwargs)

    def on_validation_end(self) -> None:
        super().on_validation_end()
        if self._checks:
            self._checks.on_evaluation_end()

    def on_test_end(self) -> None:
        super().on_test_end()
        if self._checks:
            self._checks.on_evaluation_end()

    def on_predict_end(self) -> None:
        super().on_predict_end()
        if self._checks:
            self._checks.on_evaluation_end()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._checks:
            self._checks.finish()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if run := self._run:
            run.on_save_checkpoint(checkpoint, filepath)
        if self._recording and not (run and run.recording):  # After its fit.
            self._recording.add_to(checkpoint, filepath)
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if self._checks:
            self._checks.after_save()

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._waiting():
            return super().reduce(*args, **kwargs)

    # After an exception, callbacks that save use these three, and would wait for ranks that never come.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._may_use_collectives():
            return
        if self._checks:
            self._checks.before_barrier(*args, *kwargs.values())
        super().barrier(*args, **kwargs)
        if self._checks:
            self._checks.report()

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        return super().broadcast(obj, src) if self._may_use_collectives() else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._checks:
            self._checks.before_decision()
        return super().reduce_boolean_decision(decision, all) if self._may_use_collectives() else decision

    def _may_use_collectives(self) -> bool:
        run = self._run
        return run is None or run.may_use_collectives()

    def on_exception(self, exception: BaseException) -> None:
        startup.explain(session.current(), exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        """The process group stays, so that ``test`` can follow ``fit``."""
        try:
            super().teardown()
        finally:
            if (run := self._run) and run.error is not None:
                run.end()


def _can_find_batch_size(strategy: Any) -> bool:
    """Whether this is DDP of ours with one rank, in the process that is waiting for the finder's result."""
    return (
        isinstance(strategy, StrategyMixin)
        and hasattr(strategy, "configure_ddp")
        and strategy.world_size == 1
        and lightning_setup.start_method_of(strategy) == "popen"
    )
