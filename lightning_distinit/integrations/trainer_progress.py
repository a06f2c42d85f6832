"""Tells the guard how far a Trainer has come: its step and its numbers of batches."""

import math
from collections import Counter
from contextlib import ExitStack
from typing import Any

from lightning_distinit.compat import lightning_loops, lightning_results
from lightning_distinit.monitor.client import MonitorClient
from lightning_distinit.monitor.messages import SyncedMetrics
from lightning_distinit.monitor.snapshot import BatchCount, LoopState

_MOST_PASSES = 8


class TrainerProgress:
    """Of one run. Until ``follow`` has given it a monitor, it only counts."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._monitor: MonitorClient | None = None
        self._epoch = self._evaluation = ""
        self._evaluations: Counter[str] = Counter()
        self._begun: dict[str, int] = {}  # The batches of the latest passes.
        self._lengths: dict[str, int] = {}  # Where they are known.

    def follow(self, undo: ExitStack, monitor: MonitorClient | None) -> None:
        self._monitor = monitor
        lightning_results.before_epoch_reductions(undo, self._trainer, self._send_metric_names)
        self._note_step()

    def on_train_batch_start(self, index: int) -> None:
        if not self._epoch:
            self._epoch = f"epoch {self._trainer.current_epoch}"
            self._begin(self._epoch, self._trainer.num_training_batches)
            self._skip_step()
        self._begun[self._epoch] = index + 1
        self._note_step()

    def on_train_epoch_end(self) -> None:
        self._epoch = ""

    def on_evaluation_start(self, batches: int) -> None:
        """``batches`` is 0 if the length is unknown."""
        stage = str(self._trainer.state.stage.value)
        self._evaluations[stage] += 1
        self._evaluation = f"run {self._evaluations[stage]} of the {stage} loop"
        self._begin(self._evaluation, batches or math.inf)
        self._note_step()
        self._skip_step()

    def on_evaluation_batch(self) -> None:
        self._begun[self._evaluation] = self._begun.get(self._evaluation, 0) + 1

    def loop_state(self) -> LoopState:
        """From another thread."""
        trainer, lengths = self._trainer, dict(self._lengths)
        is_open = {
            self._epoch: not trainer.is_last_batch,
            self._evaluation: lightning_loops.has_evaluation_batches_left(trainer),
        }
        counts = [
            BatchCount(name, lengths.get(name, begun), name in lengths or not is_open.get(name))
            for name, begun in dict(self._begun).items()
        ]
        return LoopState(tuple(counts), trainer.should_stop, lightning_results.synced_metrics(trainer))

    def _begin(self, name: str, length: float) -> None:
        self._begun[name] = 0
        if length != math.inf:
            self._lengths[name] = int(length)
        if len(self._begun) > _MOST_PASSES:
            oldest = next(one for one in self._begun if one != self._epoch)
            del self._begun[oldest]
            self._lengths.pop(oldest, None)

    def _send_metric_names(self, _: bool) -> None:
        if self._monitor and (names := lightning_results.synced_metrics(self._trainer)):
            self._monitor.send(SyncedMetrics(names))

    def _note_step(self) -> None:
        if self._monitor:
            self._monitor.step[0] = self._trainer.global_step

    def _skip_step(self) -> None:
        if self._monitor:
            self._monitor.timer.skip_step()
