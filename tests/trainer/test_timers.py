"""``max_time`` and ``train_time_interval`` act at the same steps as with stock, with fewer broadcasts."""

import random
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, Timer, model_checkpoint, timer
from torch.utils.data import DataLoader, IterableDataset

from lightning_distinit.compat import lightning_timers
from lightning_distinit.integrations import trainer_timers
from tests.support.forked import bare_ranks, values
from tests.support.model import Witness, make_trainer


class Clocked(Witness):
    """A step takes about 0.1 s of its clock, and a validation 20 s. Rank 1's clock runs fast."""

    now = 0.0

    def training_step(self, batch):
        self.now += random.Random(self.global_step).uniform(0.05, 0.15) * (1 + self.global_rank)
        return super().training_step(batch % 7)

    def validation_step(self, batch):
        self.now += 20


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(range(150))


class OwnTimer(Timer):
    checks = 0

    def _check_time_remaining(self, trainer):
        self.checks += 1
        super()._check_time_remaining(trainer)


def fit(strategy, arguments, kind=Timer, data=range(300)):
    model = Clocked()
    for module in (model_checkpoint, timer, lightning_timers, trainer_timers):
        module.time = SimpleNamespace(monotonic=lambda: model.now, time=time.time)
    limit = kind({"seconds": 95})
    saving = ModelCheckpoint(".", "{step}", train_time_interval=timedelta(seconds=11), save_top_k=-1)
    usual = {"devices": 2, "max_epochs": -1, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    trainer = make_trainer(
        strategy, False, callbacks=[limit, saving], enable_checkpointing=True, **usual | arguments
    )
    trainer.fit(model, DataLoader(data), DataLoader(range(2)))
    saved = sorted(path.name for path in Path().glob("*.ckpt"))
    return trainer.global_step, saved, getattr(limit, "checks", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"val_check_interval": 70, "accumulate_grad_batches": 3},
        {"val_check_interval": 110, "check_val_every_n_epoch": None},
    ],
)
def test_a_job_saves_and_stops_at_stocks_steps(arguments):
    ours = values(fit, bare_ranks(2), {}, arguments)
    assert ours == values(fit, bare_ranks(2), "ddp", arguments)
    assert len(ours[0][1]) >= 3


def test_a_validation_that_nobody_could_foresee_makes_nothing_late():
    ours, stock = (values(fit, bare_ranks(2), strategy, {}, Timer, Unsized()) for strategy in ({}, "ddp"))
    assert ours == stock


def test_a_timer_that_does_more_is_still_called_at_every_step():
    for steps, _, checks in values(fit, bare_ranks(2), {}, {"max_steps": 30}, OwnTimer):
        assert (steps, checks) == (30, 31)


@pytest.mark.parametrize("seed", range(20))
def test_no_deadline_is_missed_while_steps_vary_fourfold(seed):
    draw = random.Random(seed)
    usual, left = 10 ** draw.uniform(-2, 1), 10 ** draw.uniform(0, 3)
    steps, seconds = 1, usual
    while left > 0:
        skipped = [
            usual * draw.uniform(1, 4) for _ in range(trainer_timers.steps_to_skip(left, steps, seconds))
        ]
        assert sum(skipped) < min(left, 40)
        steps, seconds = len(skipped) + 1, sum(skipped) + usual
        left -= seconds
