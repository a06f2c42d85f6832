"""Runs many small jobs, one after another, in one set of ranks, and keeps what each has been told."""

import logging
import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

import lightning_distinit as distinit
from tests.support.forked import bare_ranks, values
from tests.support.model import make_trainer


@dataclass
class Told:
    """By one case, on one rank."""

    warnings: list
    error: str | None
    value: object


class Model(LightningModule):
    def __init__(self, lr=0.1, **settings):
        super().__init__()
        self.lr = lr
        self.hparams.update(settings)
        self.first, self.norm = torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4)
        self.last = torch.nn.Linear(4, 1)

    def forward(self, batch):
        points = batch.float()[:, None] / 10
        return (self.last(self.norm(self.first(points)) + self.first(points)) - points).square().mean()

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def rank():
    return distinit.get_rank()


def data(count=8, **options):
    return DataLoader(range(count), batch_size=2, **options)


def trainer(strategy=None, **arguments):
    """Without the monitors, which take longer to start than a case to run."""
    defaults = {"limit_val_batches": 1.0, "num_sanity_val_steps": 0}
    defaults["enable_checkpointing"] = any(hasattr(one, "dirpath") for one in arguments.get("callbacks", ()))
    return make_trainer({"failure_guard": False, **(strategy or {})}, **(defaults | arguments))


def run_cases(cases):
    """Each case gets a folder and a process group of its own, as a finding is printed once for a group."""
    multiprocessing.set_start_method("fork", force=True)
    logger, told, top = logging.getLogger("lightning_distinit"), {}, Path.cwd()
    logger.addHandler(handler := logging.Handler(logging.WARNING))
    for case in cases:
        (top / case.__name__).mkdir(exist_ok=True)
        os.chdir(top / case.__name__)
        os.environ.pop("PL_GLOBAL_SEED", None)
        torch.seed()
        outcome = told[case.__name__] = Told([], None, None)
        handler.emit = lambda record, outcome=outcome: outcome.warnings.append(record.getMessage())
        try:
            outcome.value = case()
        except distinit.LaunchError as error:
            outcome.error = str(error)
        outcome.warnings[:] = [one for one in outcome.warnings if "CPU" not in one and "workers" not in one]
        dist.barrier()
        distinit.shutdown()
    return told


def outcomes(cases, ranks=2):
    """For each case, what each rank has been told."""
    by_rank = values(run_cases, bare_ranks(ranks), list(cases))
    return {case: [told[case.__name__] for told in by_rank] for case in cases}


def assert_warned_once(told, expected):
    assert [one.error for one in told] == [None] * len(told)
    assert [len(one.warnings) for one in told] == [1] + [0] * (len(told) - 1), told
    assert expected in told[0].warnings[0], told[0].warnings


def assert_silent(told):
    assert [(one.warnings, one.error) for one in told] == [([], None)] * len(told)
