"""Makes a Trainer's fit go on from a checkpoint as if it had never stopped, or says why it can't."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from lightning_distinit.compat import (
    dataloader,
    ddp_buckets,
    lightning_data,
    lightning_metrics,
    lightning_restart,
)
from lightning_distinit.compat.lightning_data import TRAINING, VALIDATION
from lightning_distinit.compat.lightning_restart import Point, Restart
from lightning_distinit.integrations import data_position
from lightning_distinit.integrations.trainer_recording import Recording
from lightning_distinit.resume import rank_states, weights
from lightning_distinit.resume.generators import global_generators, set_device_state, set_states
from lightning_distinit.resume.loaders import Method, Position, TrackedLoader, method_for
from lightning_distinit.resume.seeking import LOST_GENERATORS, MAY_REPEAT, seek

_log = logging.getLogger("lightning_distinit")


class Resumption:
    """From loading a checkpoint until the fit is where it was."""

    def __init__(
        self,
        recording: Recording,
        checkpoint: dict[str, Any],
        *,
        weights_only: bool | None,
        on_progress: Callable[[], None],
    ) -> None:
        self._recording, self._trainer, self._on_progress = recording, recording.trainer, on_progress
        self._weights_only, self._record = weights_only, data_position.Record.of(checkpoint)
        recording.awaited = {
            key: checkpoint[key] for key in ("loops", data_position.KEY) if key in checkpoint
        }
        self._rank_0s_loaders = lightning_data.loader_states_in(checkpoint)
        lightning_data.hide_loader_states(checkpoint)
        self._changes = self._record.changes(self._trainer.world_size)
        self._problems: list[str] = []
        self._state: dict[str, Any] = {}
        """This rank's. It stays empty unless every rank has one, as metrics must agree between ranks."""
        self._trainer.should_stop |= self._record.should_stop  # Early stopping had already decided.
        # Lightning says that the data starts anew. Our own warning says so where it is true.
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def run(self, undo: ExitStack, original: Callable[[], None]) -> None:
        """In place of the fit's loop, on every rank."""
        record, trainer = self._record, self._trainer
        if not lightning_restart.counters_of(trainer).has_begun:
            self._problems.append(
                "a callback, such as LearningRateFinder, has loaded another checkpoint, so Lightning keeps"
                " only the weights and begins at step 0"
            )
            self._warn()
            self._recording.stop_waiting()
            original()
            return
        undo.callback(self._end_unused_workers)
        self._problems += record.problems
        own = self._unpack_own()
        has_all = all(self._gather("generators" in own))
        self._state = own if has_all else {}
        if has_all and not self._changes:
            set_states(global_generators(), own["before_reload"])
            self._recording.before_reload = own["before_reload"]
        else:
            self._problems.append(self._why_no_state(own))
        lightning_restart.restore_saved_steps(trainer, record.saved_steps)
        lightning_data.load_as_in(trainer, TRAINING, record.reload_epoch)
        if record.point is None or not has_all:
            lightning_restart.before_first_batch(undo, trainer, self._restore)
            original()
            return
        point = Point(record.point)
        if point is Point.BATCH_END:
            callable_again = lightning_restart.hooks_that_need_no_batch(trainer)
            self._problems += [
                f"{name}.on_train_batch_end had not yet run for the last batch, and can't run without it"
                for name in record.pending
                if name not in callable_again
            ]
        has_data_left = any(self._gather(not all(one["is_over"] for one in own[TRAINING])))
        Restart(trainer, point, record.pending, has_data_left, self._restore, self._warn_of_hook).run(
            original
        )

    def _unpack_own(self) -> dict[str, Any]:
        ranks = self._record.ranks
        packed = ranks[self._trainer.global_rank] if len(ranks) == self._trainer.world_size else None
        try:
            return {} if packed is None else dict(rank_states.unpack(packed))
        except Exception as error:
            return {"error": type(error).__name__}

    def _why_no_state(self, own: dict[str, Any]) -> str:
        if self._changes:
            return f"the {' and the '.join(self._changes)} changed since the checkpoint"
        if self._record.version > data_position.VERSION:
            return "a later version of lightning-distinit saved it"
        if "error" in own:
            return f"saving the generators and metrics failed with {own['error']}"
        if self._record.ranks:
            return "not every rank took part in saving it, so generators and running metrics start anew"
        return "it has no state of the generators or the running metrics"

    def _restore(self) -> None:
        trainer, state, recording = self._trainer, self._state, self._recording
        counters = lightning_restart.counters_of(trainer)
        is_between = bool(state and self._record.point) and Point(self._record.point).is_outside_epochs
        is_over = is_between or not (counters.batches and counters.has_batches_left)
        self._restore_validation_loaders()
        tracked = recording.tracked(TRAINING)
        for one, position in zip(tracked, self._positions(tracked, counters.batches, is_over), strict=True):
            self._problems += seek(one, position, is_over=is_over, on_progress=self._on_progress)
        recording.awaited = None
        if not is_between and not (is_over and counters.batches):
            lightning_data.begin_iterating(trainer, [] if is_over else state.get("finished_once", []))
            if state.get("taken_by_steps") and not (is_over or self._changes):
                lightning_data.set_taken_by_steps(trainer, state["taken_by_steps"])
        if state:
            self._restore_gradient_order()
            self._restore_metrics()
            self._problems += weights.differences(state["weights"], trainer.model, is_epoch_over=is_over)
        self._warn()
        if state and not self._changes:
            set_states(global_generators(), state["generators"])
            set_device_state(trainer.strategy.root_device, state["device"])

    def _restore_validation_loaders(self) -> None:
        if self._changes or not self._state:
            return
        if not (saved := self._state[VALIDATION]):
            lightning_data.forget_loaders(self._trainer, VALIDATION)
            return
        lightning_data.load_as_in(self._trainer, VALIDATION, self._state["validation_reload_epoch"])
        training = {id(one) for one in lightning_data.loaders_of(self._trainer, TRAINING)}
        for one, fields in zip(self._recording.tracked(VALIDATION), saved, strict=False):
            position, has_state = Position(**fields), one.method is Method.OWN_STATE
            if not has_state:
                seek(one, position, is_over=True, on_progress=self._on_progress)
            is_restored = not has_state and dataloader.is_plain(one.loader)
            is_lost = position.workers is None or (any(position.workers) and not is_restored)
            if is_lost and id(one.loader) not in training:  # Or its position in training has the workers.
                self._problems.append(LOST_GENERATORS)

    def _end_unused_workers(self) -> None:
        """If the garbage collector ended them, it could close descriptors twice, or do so in a fork."""
        for loader in lightning_data.loaders_that_teardown_misses(self._trainer):
            dataloader.drop_persistent_workers(loader)

    def _positions(self, tracked: list[TrackedLoader], batches: int, is_over: bool) -> list[Position]:
        saved = [Position(**one) for one in self._state.get(TRAINING, ())]
        if len(saved) != len(tracked) or self._changes:
            if saved and not self._changes:
                self._problems.append("the number of loaders changed since the checkpoint")
            return self._inferred_positions([one.loader for one in tracked], batches, is_over)
        if (from_loaders := self._unpack_from_loaders()) is not None:
            return [replace(one, **more) for one, more in zip(saved, from_loaders, strict=True)]
        if any(one.method == Method.OWN_STATE for one in saved):
            self._problems.append(
                "a loader's state or next batch was too large to save, or needs fit(weights_only=False)"
            )
            return self._inferred_positions([one.loader for one in tracked], batches, is_over)
        return saved

    def _unpack_from_loaders(self) -> list[dict[str, Any]] | None:
        try:
            return list(rank_states.unpack(self._state["from_loaders"], weights_only=self._weights_only))
        except Exception:
            return None

    def _inferred_positions(self, loaders: list[Any], batches: int, is_over: bool) -> list[Position]:
        """Lightning's counters and rank 0's loader states are all that any checkpoint has."""
        record, rank = self._record, self._trainer.global_rank
        has_own = bool(record.loaders) and not self._changes
        states = iter(record.loaders[rank] if has_own else self._rank_0s_loaders)
        positions = []
        for loader in loaders:
            position, problem = data_position.inferred_position(
                loader, batches, record.shapes, is_cycling=lightning_data.is_cycling(self._trainer)
            )
            state = next(states, None) if dataloader.is_stateful(loader) else None
            if self._changes:
                position, problem = Position(position.method), "the samples are dealt out differently"
            if method_for(loader) is Method.OWN_STATE:
                position.state = state
                problem = problem or ("it has only rank 0's loader state" if rank and not has_own else None)
            if problem and not is_over:
                self._problems.append(f"{problem}, so {MAY_REPEAT}")
            positions.append(position)
        return positions

    def _restore_metrics(self) -> None:
        everyone = self._gather(lightning_metrics.lost_from(self._trainer, self._state))
        lost = sorted({name for own in everyone for name in own})
        lightning_metrics.restore(self._trainer, self._state, lost)
        if lost:
            self._problems.append(f"the state of {', '.join(lost)} could not be saved, or no longer fits")

    def _restore_gradient_order(self) -> None:
        order, model = self._record.gradient_order, self._trainer.model
        if order is None or not ddp_buckets.order_matters(model):
            return
        if not ddp_buckets.set_gradient_order(model, order):
            self._problems.append(
                "DDP adds up the first step's gradients in another order, which rounds differently"
            )

    def _warn(self) -> None:
        problems = dict.fromkeys(one for own in self._gather(self._problems) for one in own)
        if problems and self._trainer.is_global_zero:
            _log.warning(
                "lightning-distinit: Training goes on, but not exactly as if it had never stopped: %s.",
                "; ".join(problems),
            )

    def _warn_of_hook(self, error: str) -> None:
        if self._trainer.is_global_zero:
            _log.warning(
                "lightning-distinit: %s, probably because it needs values from before the checkpoint."
                " Training goes on without that call. To keep such values, add them in on_save_checkpoint.",
                error,
            )

    def _gather(self, own: Any) -> list[Any]:
        everyone = [own] * self._trainer.world_size
        if len(everyone) > 1:
            dist.all_gather_object(everyone, own)
        return everyone
