"""An ordinary step never waits for the GPU, and shows, logs and saves the same values as with stock."""

import csv
import math
import re
import sys
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from tests.support import gpu_waits
from tests.support.forked import attempt, bare_ranks, succeed, values
from tests.support.model import Witness, make_trainer
from tests.support.requirements import needs_working_rich_bar

STEPS = 40
NUMBERS = [0.1, 3, True, np.float64(1 / 3), 1e300, -math.inf, 2**70]


class Logging(Witness):
    device = torch.device("cuda")

    def training_step(self, batch):
        loss = super().training_step(batch)
        on_gpu = loss.detach().as_subclass(gpu_waits.OnGpu)
        self.log("loss", on_gpu, prog_bar=True, on_epoch=True)
        self.log("count", on_gpu * 0 + self.global_step, prog_bar=True)
        self.log("number", NUMBERS[self.global_step % len(NUMBERS)])
        return loss


class Waits(Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.counts.append(len(gpu_waits.WAITS))


def fit(strategy, callbacks, model=None, **arguments):
    seed_everything(0)
    trainer = make_trainer(
        strategy, False, devices=2, callbacks=callbacks, **{"enable_progress_bar": True} | arguments
    )
    trainer.fit(model or Logging(), DataLoader(torch.arange(2 * STEPS) / STEPS))
    return trainer


def waits_by_step(strategy, bar=None, is_timed=False):
    gpu_waits.pretend()
    waits, timed = Waits(), {}
    callbacks = [waits, bar()] if bar else [waits]
    if is_timed:
        callbacks.append(ModelCheckpoint(train_time_interval=timedelta(hours=1)))
        timed = {"enable_checkpointing": True, "max_time": {"hours": 1}}
    fit(strategy, callbacks, **timed)
    return [after - before for before, after in pairwise(waits.counts)][2:]


def test_the_count_finds_each_of_stocks_waits():
    """Two for each of the bar's metrics, and one for the number. Each timed callback broadcasts twice."""
    first, _ = values(waits_by_step, bare_ranks(2), "ddp", TQDMProgressBar, True)
    assert min(first) >= 2 * 2 + 1 + 2 * 2


@pytest.mark.parametrize(
    "bar", [None, TQDMProgressBar, pytest.param(RichProgressBar, marks=needs_working_rich_bar)]
)
def test_logging_never_waits(bar):
    assert values(waits_by_step, bare_ranks(2), {}, bar) == [[0] * (STEPS - 3)] * 2


def test_timed_callbacks_seldom_wait():
    first, second = values(waits_by_step, bare_ranks(2), {}, None, True)
    assert first == second
    assert 0 < sum(map(bool, first)) <= 6


class Reading(TQDMProgressBar):
    """A bar of the user's own, which may do anything with what it reads."""

    def __init__(self):
        super().__init__()
        self.read = []

    def on_train_batch_end(self, trainer, *args):
        super().on_train_batch_end(trainer, *args)
        self.read.append(dict(trainer.progress_bar_metrics))


def everything_seen(strategy):
    gpu_waits.pretend()
    bar = Reading()
    trainer = fit(strategy, [bar], logger=CSVLogger(".", version=0), log_every_n_steps=1, max_epochs=2)
    with Path("lightning_logs/version_0/metrics.csv").open() as file:
        logged = list(csv.DictReader(file)) if trainer.is_global_zero else None
    return repr([bar.read, trainer.progress_bar_metrics]), logged


def test_the_values_are_stocks():
    ours = values(everything_seen, bare_ranks(2), {})
    assert ours == values(everything_seen, bare_ranks(2), "ddp")
    assert "'count': 79.0" in ours[0][0]
    assert {row["number"] for row in ours[0][1]} >= {"0.10000000149011612", "inf", "-inf"}


def draw_a_bar(refresh_rate):
    gpu_waits.pretend()
    fit({}, [TQDMProgressBar(refresh_rate)])
    sys.stdout.flush()


@pytest.mark.parametrize(("refresh_rate", "oldest"), [(1, 5), (10, 1)])
def test_lightnings_bar_shows_recent_values_and_ends_on_the_last(refresh_rate, oldest):
    output = succeed(draw_a_bar, bare_ranks(2), refresh_rate)[0].output
    drawn = [(int(n), float(count)) for n, count in re.findall(r"(\d+)/40 [^\]]*count=([\d.]+)", output)]
    shown = dict(drawn)  # tqdm draws a new count first, and then the new values.
    assert set(shown) == set(range(refresh_rate, STEPS + 1, refresh_rate))
    assert all(1 <= n - count <= oldest for n, count in shown.items())
    assert shown[STEPS] == STEPS - 1


class Scaling(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.callback_metrics["count"].mul_(100)


def scale_a_metric():
    gpu_waits.pretend()
    return fit({}, [Scaling()], enable_progress_bar=False).progress_bar_metrics["count"]


def test_a_callback_that_changes_its_metric_in_place_leaves_the_bars_alone():
    assert values(scale_a_metric, bare_ranks(2)) == [STEPS - 1] * 2


class Failing(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            gpu_waits.WAITS.clear()
            raise ZeroDivisionError


def waits_after_a_failure():
    gpu_waits.pretend()
    with pytest.raises(ZeroDivisionError):
        fit({"failure_guard": False}, [Failing()])
    return gpu_waits.WAITS


def test_a_failure_never_waits_for_a_gpu_that_may_be_stuck():
    assert values(waits_after_a_failure, bare_ranks(2)) == [[], []]


def log_a_vector(strategy):
    from torchmetrics.classification import MulticlassAccuracy

    class PerClass(Witness):
        def training_step(self, batch):
            self.accuracy(torch.tensor([0, 1]), torch.tensor([0, 0]))
            self.log("accuracy", self.accuracy, prog_bar=True)
            return super().training_step(batch)

    model = PerClass()
    model.accuracy = MulticlassAccuracy(2, average=None)
    fit(strategy, [], model, enable_progress_bar=False)


def test_a_metric_that_is_no_number_is_still_refused():
    for outcome in attempt(log_a_vector, bare_ranks(2), {"failure_guard": False}):
        assert "does not contain a single element" in outcome.error
