"""A job that can never go on ends by itself, with the user's line and the fix."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from tests.ending.scenario import Model, current_trainer
from tests.frontends.loop import loop_command
from tests.support.actions import barrier, sys_exit
from tests.support.requirements import needs_gloo_record

pytestmark = needs_gloo_record
DIFFERENT, LEFT = (
    "the ranks are in different collectives at step",
    r"rank \d exited, and left rank \d waiting",
)


def save():
    current_trainer().save_checkpoint("saved.ckpt")


def read_log_dir():
    print(current_trainer().log_dir)


def gather():
    module = current_trainer().lightning_module
    module.all_gather(torch.ones(1, device=module.device))


def log_extra():
    current_trainer().lightning_module.log("extra", 1.0, sync_dist=True)


def log_extra_for_the_epoch():
    current_trainer().lightning_module.log("extra", 1.0, sync_dist=True, on_step=False, on_epoch=True)


def compute_metric():
    metric = MeanMetric()
    metric.update(1.0)
    metric.compute()


def stop_early():
    current_trainer().should_stop = True


def reduce_own_size():
    dist.all_reduce(torch.ones(4 + 1000 * dist.get_rank()))


def run_test_loop():
    trainer = current_trainer()
    trainer.test(trainer.lightning_module, verbose=False)


class Shard(IterableDataset):
    def __iter__(self):
        return iter(range(8 + 4 * dist.get_rank()))


def fit_on_shards(scenario, trainer):
    model = Model(scenario)
    model.train_dataloader = lambda: DataLoader(Shard(), batch_size=2)
    trainer.fit(model)


class SyncEachBatch(Callback):
    def on_validation_batch_end(self, trainer, module, *_):
        module.all_gather(torch.ones(1))


class BarrierAtEpochEnd(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("mean", 1.0, sync_dist=True, on_step=False, on_epoch=True, prog_bar=True)

    def on_train_epoch_end(self, trainer, module):
        module.all_gather(torch.ones(1))


class LogAloneAfterValidation(Callback):
    def on_validation_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            module.log("bleu", 1.0, sync_dist=True)


def fit_with(callbacks, scenario, _):
    scenario.trainer = {"callbacks": [kind() for kind in callbacks], **scenario.trainer}
    scenario.new_trainer().fit(Model(scenario))


def on_rank_0(action, place="step2", **plan):
    return {"at": {place: {"0": action}}, **plan}


def line_of(function):
    """The row of rank 0, which must come first."""
    file = function.__module__.rpartition(".")[2]
    return rf"at step \d+\n  rank 0 on \S+ .* {file}.py:\d+ in {function.__name__}: "


CASES = {
    "a save": (
        on_rank_0(save, ranks=3),
        [f"{DIFFERENT} 2", line_of(save), "\n  ranks 1-2 ", "saved by a call on every"],
    ),
    "uneven shards": ({"main": fit_on_shards}, ["batches in epoch 0: 4 on rank 0, at least 5 on rank 1"]),
    "a barrier": (
        on_rank_0(barrier),
        [line_of(barrier), "barrier must be called on every rank, not only on rank 0"],
    ),
    "a gather": (on_rank_0(gather), [line_of(gather), "all_gather must be called on every rank"]),
    "log_dir": (on_rank_0(read_log_dir), [line_of(read_log_dir), "log_dir is a broadcast"]),
    "sync_dist": (
        on_rank_0(log_extra),
        [line_of(log_extra), "'extra' is logged with sync_dist=True, but not"],
    ),
    "sync_dist for an epoch": (on_rank_0(log_extra_for_the_epoch), ["'extra' is logged with sync_dist=True"]),
    "torchmetrics": (
        on_rank_0(compute_metric),
        [line_of(compute_metric), "MeanMetric syncs when it is computed"],
    ),
    "should_stop": (on_rank_0(stop_early), ["should_stop is set only on rank 0"]),
    "uneven validation": (
        {"main": partial(fit_with, [SyncEachBatch]), "uneven_validation": True},
        ["batches in run 1 of the validate loop: 3 on rank 0, at least 4 on rank 1"],
    ),
    "a progress bar": (
        {
            "main": partial(fit_with, [TQDMProgressBar, BarrierAtEpochEnd]),
            "trainer": {"enable_progress_bar": True},
        },
        ["'mean' is being synced .* only on rank 0.* A progress bar"],
    ),
    "a save after the fit": (on_rank_0(save, "after"), [LEFT, " in save: ", "saved by a call on every rank"]),
    "a test on one rank": (
        on_rank_0(run_test_loop, "after"),
        [LEFT, " in run_test_loop: ", "must be run on every"],
    ),
    "under Lightning's launcher": (on_rank_0(save, launcher="popen"), [line_of(save)]),
    "under torchrun": (on_rank_0(save, launcher="torchrun"), [line_of(save)]),
    "gloo aborts on a metric": (
        {"main": partial(fit_with, [LogAloneAfterValidation]), "trainer": {"enable_checkpointing": True}},
        ["'bleu' is logged with sync_dist=True"],
    ),
    "a gather beside a metric that all log": (
        {"ranks": 3, "at": {"step2": {"0": [gather, log_extra], "others": log_extra}}},
        [line_of(gather), "all_gather must be called on every rank, not only on rank 0"],
    ),
    "gloo aborts": (
        {"at": {"step2": {"all": reduce_own_size}}},
        [
            f"{DIFFERENT} 2, and gloo has aborted rank",
            r"aborted in all_reduce .*\d+ in reduce_own_size: ",
            "must pass tensors of the same size",
        ],
    ),
}
for front_end in ("plain", "fabric", "accelerate"):
    CASES[f"a barrier in {front_end}"] = (
        {"command": loop_command(front_end, at={3: {0: barrier}}, reports_steps=False)},
        [
            f"{DIFFERENT} 2",
            line_of(barrier),
            r"loop.py:\d+ in train: backward.* \(gradients\)",
            "fewer batches",
        ],
    )
CASES["a loop that ends early"] = (
    {"command": loop_command(at={3: {0: partial(sys_exit, 0)}})},
    [f"{LEFT} at step 2", "more batches than others"],
)
QUICK = ("a save",)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES]
)
def test_a_deadlock_is_ended_and_explained(start, name):
    plan, patterns = CASES[name]
    job = start(**plan)
    assert any(job.finish()), job.output
    for pattern in patterns:
        assert re.search(pattern, job.output), job.output
    assert job.output.count("The stack of rank") == 1, job.output
    assert "by peer" not in job.output, job.output
