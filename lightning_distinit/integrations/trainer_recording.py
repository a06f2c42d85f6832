"""Follows a Trainer's fit, and adds to each checkpoint what resuming it exactly needs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lightning_distinit import session
from lightning_distinit.compat import (
    c10d,
    dataloader,
    ddp_buckets,
    lightning_data,
    lightning_hooks,
    lightning_loops,
    lightning_metrics,
    lightning_restart,
)
from lightning_distinit.compat.lightning_data import TRAINING, VALIDATION
from lightning_distinit.compat.lightning_restart import Point
from lightning_distinit.integrations import data_position
from lightning_distinit.resume import rank_states, weights
from lightning_distinit.resume.generators import (
    States,
    device_state,
    get_states,
    global_generators,
    share_equal_states,
)
from lightning_distinit.resume.loaders import TrackedLoader, sizes_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_HOOK_POINTS = {point.value: point for point in Point}


class Recording:
    """For one fit. It outlives the fit, for a checkpoint that is saved afterwards."""

    def __init__(self, undo: ExitStack, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.awaited: dict[str, Any] | None = None
        """The loaded checkpoint's keys that give its position, until the resumed fit is there."""
        self.before_reload: States = {}
        self.stop_point: Point | None = None
        self._tracked: dict[str, list[TrackedLoader]] = {TRAINING: [], VALIDATION: []}
        self._exchange = rank_states.RankStateExchange(trainer.global_rank, trainer.world_size)
        self._gradient_order: list[int] | None = None
        self._before_validation: dict[str, Any] | None = None
        self._at_end: dict[str, Any] | None = None
        self._last_step = self._step_before_manual = -1
        lightning_data.iterate_through(undo, trainer, self._stand_ins)
        lightning_data.before_reload(undo, trainer, self._note_reload)
        lightning_restart.around_validation(undo, trainer, self._validate)
        lightning_restart.before_manual_step(undo, trainer, self._note_manual_step)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the strategy doesn't need it.

    @property
    def is_waiting(self) -> bool:
        """If so, the iterators that Lightning makes for training are empty."""
        return self.awaited is not None

    def tracked(self, stage: str) -> list[TrackedLoader]:
        loaders, known = lightning_data.loaders_of(self.trainer, stage), self._tracked[stage]
        if [id(one.loader) for one in known] != [id(one) for one in loaders]:
            is_ahead = stage == TRAINING and any(sizes_of(one)[0] is None for one in loaders)
            self._tracked[stage] = [TrackedLoader(one, keeps_last=is_ahead) for one in loaders]
        return self._tracked[stage]

    def stop_waiting(self) -> None:
        """Give Lightning real iterators, from the start of the data."""
        was_waiting, self.awaited = self.is_waiting, None
        if was_waiting and self._tracked[TRAINING]:
            lightning_data.begin_iterating(self.trainer, [])

    @contextmanager
    def not_waiting(self) -> Iterator[None]:
        """For a loop that runs before the resumed fit's own."""
        awaited = self.awaited
        self.stop_waiting()
        try:
            yield
        finally:
            self.awaited = awaited

    def is_accumulating_manually(self) -> bool:
        """Whether manual optimization has left gradients in the last batch, and has taken no step."""
        has_stepped = self.trainer.global_step != self._step_before_manual
        parameters = self.trainer.lightning_module.parameters()
        return not has_stepped and any(one.grad is not None for one in parameters)

    def note_end(self) -> None:
        """Call when the fit's loop has ended. Lightning then takes the loaders and DDP apart."""
        self._at_end, self._last_step = self._snapshot(Point.FIT_END), self.trainer.global_step

    def note_stop(self) -> None:
        """Call at an agreed stop. Callbacks may save too, while the exception is on its way out."""
        is_in_epoch = lightning_restart.counters_of(self.trainer).is_in_epoch
        self.stop_point = Point.BETWEEN_BATCHES if is_in_epoch else Point.BETWEEN_EPOCHS
        if self._before_validation is not None:
            self.stop_point = Point.BEFORE_VALIDATION

    def add_to(
        self,
        checkpoint: dict[str, Any],
        path: str | Path,
        *,
        should_stop: bool = False,
        is_alone: bool = False,
    ) -> None:
        """Every rank that saves calls this. ``is_alone`` says that the others are known not to."""
        trainer = self.trainer
        is_outdated = self._at_end is not None and self._last_step != trainer.global_step
        if not lightning_restart.has_begun(checkpoint) or is_outdated:
            return
        if self.awaited is not None:  # In the sanity check or a hook, and so nothing has been trained since.
            checkpoint.update(self.awaited)
            return
        hook = lightning_hooks.running_hook(trainer)
        point = self._point(hook)
        is_in_hook = hook is not None and point is not None and hook.name == point.value
        earlier = self._before_validation if point is Point.BEFORE_VALIDATION else self._at_end
        packed = _pack(earlier or self._snapshot(point), self._own_states(checkpoint))
        counters = lightning_restart.counters_of(trainer)
        name = f"{trainer.current_epoch}/{counters.total}/{point and point.name}"
        shapes = map(data_position.shape_of, lightning_data.loaders_of(trainer, TRAINING))
        data_position.Record(
            version=data_position.VERSION,
            order=data_position.order_now(trainer.world_size),
            shapes=[shape for shape in shapes if shape],
            should_stop=should_stop,
            point=point.value if point else None,
            pending=lightning_hooks.pending_after(trainer, hook) if hook and is_in_hook else [],
            saved_steps=lightning_restart.saved_steps(trainer, hook and hook.owner, str(path)),
            reload_epoch=lightning_data.reload_epoch(trainer, TRAINING),
            gradient_order=self._gradient_order,
            problems=self._problems_at(point, hook),
            ranks=self._exchange.gather(
                None if is_alone else c10d.default_store(), name, packed, _may_others_come
            ),
        ).add_to(checkpoint)

    def _point(self, hook: lightning_hooks.RunningHook | None) -> Point | None:
        if self._at_end is not None:
            return Point.FIT_END
        if self.stop_point or hook is None:
            return self.stop_point
        is_validating = self._before_validation is not None and hook.name != "on_exception"
        return _HOOK_POINTS.get(hook.name, Point.BEFORE_VALIDATION if is_validating else None)

    def _problems_at(self, point: Point | None, hook: lightning_hooks.RunningHook | None) -> list[str]:
        if point is None:
            place = f"in {hook.name}" if hook else "outside the hooks"
            return [f"it was saved {place}, not at the end of a batch, a validation or an epoch"]
        is_accumulating = lightning_loops.is_accumulating(self.trainer) and not point.is_outside_epochs
        if is_accumulating or self.is_accumulating_manually():
            return ["it was saved between two optimizer steps, and has none of the accumulated gradients"]
        return []

    def _note_manual_step(self) -> None:
        self._step_before_manual = self.trainer.global_step

    def _snapshot(self, point: Point | None) -> dict[str, Any]:
        """This rank's state. A fault in taking it must cost neither the job nor the checkpoint."""
        trainer, counters = self.trainer, lightning_restart.counters_of(self.trainer)
        try:
            if ddp_buckets.order_matters(trainer.model) and not self._gradient_order:
                self._gradient_order = ddp_buckets.gradient_order(trainer.model)
            is_in_epoch = point is None or not point.is_outside_epochs
            is_over = not (is_in_epoch and (counters.has_batches_left or counters.unfinished))
            is_ahead = lightning_data.is_fetching_ahead(trainer)
            positions = [
                one.position(is_over=is_over, is_ahead=is_ahead, unfinished=counters.unfinished)
                for one in self._tracked[TRAINING]
            ]
            return {
                "generators": get_states(global_generators()),
                "device": device_state(trainer.strategy.root_device),
                "weights": weights.summarize(trainer.model),
                "before_reload": self.before_reload,
                **lightning_metrics.state_of(trainer),
                "finished_once": lightning_data.loaders_finished_once(trainer),
                "taken_by_steps": lightning_data.taken_by_steps(trainer),
                TRAINING: [vars(one) for one in positions],
                VALIDATION: [vars(one.position(is_over=True)) for one in self.tracked(VALIDATION)],
                "validation_reload_epoch": lightning_data.reload_epoch(trainer, VALIDATION),
            }
        except Exception as error:
            return {"error": repr(error)}

    def _own_states(self, checkpoint: dict[str, Any]) -> list[Any]:
        states = iter(lightning_data.loader_states_in(checkpoint))
        return [
            next(states, None) if dataloader.is_stateful(one.loader) else None
            for one in self._tracked[TRAINING]
        ]

    def _stand_ins(self, stage: str) -> list[Any]:
        tracked = self.tracked(stage)
        if self.is_waiting and stage == TRAINING:
            return [_NotYet(one) for one in tracked]
        return tracked

    def _note_reload(self) -> None:
        if not self.is_waiting:
            self.before_reload = get_states(global_generators())

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """A checkpoint from the middle of a validation resumes at its start."""
        if not self.trainer.sanity_checking:
            self._before_validation = self._snapshot(Point.BEFORE_VALIDATION)
        result = validate()
        self._before_validation = None
        return result


class _NotYet:
    """Has a loader's length, but starts no worker and loads nothing."""

    def __init__(self, tracked: TrackedLoader) -> None:
        self._tracked = tracked

    def __len__(self) -> int:
        return len(self._tracked)

    def __iter__(self) -> Any:
        return iter(())


def _may_others_come() -> bool:
    """While rank 0 waits for their states, which is no stall."""
    if (monitor := session.current().monitor) is None:
        return True
    monitor.note_progress()
    return not monitor.is_awaited()


def _pack(state: dict[str, Any], own_states: list[Any]) -> torch.Tensor:
    """What the user's loaders give is packed apart, as it may be too large or of classes that don't load."""
    positions = state.get(TRAINING, ())
    foreign = [{"state": own, "ahead": one["ahead"]} for one, own in zip(positions, own_states, strict=False)]
    try:
        packed: torch.Tensor | None = rank_states.pack(foreign)
    except Exception:
        packed = None
    if packed is not None and len(packed) > rank_states.MOST_BYTES:
        packed = None
    state = state | {TRAINING: [one | {"ahead": []} for one in positions], "from_loaders": packed}
    return rank_states.pack(share_equal_states(state, {}))
