"""A training script that goes wrong as a test tells it to. The ``start`` fixture takes its fields:

    start(at={"step2": {"0": idle, "1": [partial(wait_for, "step2.0"), boom]}})

An action is a function that takes no argument, or a list of them. It comes from ``tests.support.actions`` or
from the top level of the test's own module, which the ranks then import.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

from tests.support.actions import idle, mark
from tests.support.model import make_trainer

CALLBACKS = {
    "OnExceptionCheckpoint": lambda: OnExceptionCheckpoint("."),
    "save_on_exception": lambda: ModelCheckpoint(
        ".", "on_exception", save_on_exception=True, every_n_epochs=99
    ),
    "every_epoch": lambda: ModelCheckpoint(".", "epoch"),
    "every_4_steps": lambda: ModelCheckpoint(".", "steps", every_n_train_steps=4),
}
_trainer = None


def current_trainer():
    """For actions: the Trainer that last began to run a ``Model``. It lives until the script exits."""
    return _trainer


def fit_once(scenario, trainer):
    trainer.fit(Model(scenario), ckpt_path=scenario.ckpt_path)


@dataclass
class Scenario:
    at: dict = field(default_factory=dict)
    """{place: {rank: action}}, where the rank is a digit, "all" or "others" (those not named).

    The places are before, setup, stepN, backward, validationN, testN, on_train_end and after. A rank leaves
    the file mark.PLACE.RANK and runs its action when it first gets there. Its last line leaves mark.end.RANK.
    """
    first: Callable | list = field(default_factory=list)
    """An action that every rank runs before it makes its Trainer."""
    main: Callable = fit_once
    """What the script does between the places before and after. It is given this scenario and a Trainer."""
    ckpt_path: str | None = None

    trainer: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)
    """Arguments for our strategy, with ``timeout`` and ``stall_timeout`` in seconds."""
    stock: str | None = None
    """The name of a stock strategy to use in place of ours."""
    callback: str | None = None
    """A name in ``CALLBACKS``."""
    logger: bool = False

    step_seconds: float = 0
    save_seconds: float = 0

    samples: int = 24
    validation_samples: int = 12
    loader: dict = field(default_factory=dict)
    """More arguments for the training DataLoader."""
    stuck_from: int | None = None
    """The number of samples that a process reads before its reads hang."""
    stateful: bool = False
    own_sampler: bool = False
    own_batch_sampler: bool = False
    uneven_validation: bool = False

    reached: set = field(default_factory=set, init=False)

    def reach(self, place):
        rank, actions = os.environ.get("RANK", "0"), self.at.get(place, {})
        action = actions.get(rank, actions.get("all", actions.get("others")))
        if action is not None and place not in self.reached:
            self.reached.add(place)
            mark(f"{place}.{rank}")
            perform(action)

    def new_trainer(self):
        strategy = dict(self.strategy)
        for name in strategy.keys() & {"stall_timeout", "timeout"}:
            strategy[name] = timedelta(seconds=strategy[name])
        arguments = {"limit_val_batches": 1.0, "num_sanity_val_steps": 0, "max_epochs": 2}
        if self.callback:
            arguments |= {"callbacks": [CALLBACKS[self.callback]()], "enable_checkpointing": True}
        if self.logger:
            arguments |= {"logger": CSVLogger(".", flush_logs_every_n_steps=1000), "log_every_n_steps": 1}
        return make_trainer(self.stock or strategy, **(arguments | self.trainer))


def perform(action):
    if callable(action):
        action()
    else:
        for part in action:
            perform(part)


def run(scenario):
    seed_everything(0, verbose=False)
    perform(scenario.first)
    trainer = scenario.new_trainer()
    scenario.reach("before")
    scenario.main(scenario, trainer)
    scenario.reach("after")
    mark(f"end.{os.environ.get('RANK', 0)}")
    return trainer


class Samples(torch.utils.data.Dataset):
    def __init__(self, size, stuck_from=None):
        self.size, self.stuck_from, self.reads = size, stuck_from, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        if self.stuck_from is not None and self.reads > self.stuck_from:
            idle()
        return index


class Stateful:
    """A loader whose state differs between ranks."""

    def __init__(self, rank):
        self.left = self.all = [torch.tensor([rank * 100 + index]) for index in range(6)]

    def __len__(self):
        return len(self.all)

    def __iter__(self):
        self.left = self.left or self.all
        while self.left:
            batch, *self.left = self.left
            yield batch

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Model(LightningModule):
    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario
        self.layer = torch.nn.Linear(1, 1)

    def note(self, kind, value):
        with Path(f"history.{self.global_rank}").open("a") as file:
            print(json.dumps([kind, value]), file=file)

    def setup(self, stage):
        global _trainer
        _trainer = self.trainer
        self.scenario.reach("setup")

    def train_dataloader(self):
        if self.scenario.stateful:
            return Stateful(self.global_rank)
        samples = Samples(self.scenario.samples, self.scenario.stuck_from)
        order = (
            {"sampler": WeightedRandomSampler([1] * 24, 24)}
            if self.scenario.own_sampler
            else {"shuffle": True}
        )
        if self.scenario.own_batch_sampler:
            return DataLoader(samples, batch_sampler=BatchSampler(DistributedSampler(samples), 2, False))
        return DataLoader(samples, batch_size=2, **order, **self.scenario.loader)

    def val_dataloader(self):
        if self.scenario.uneven_validation:
            return (torch.ones(1) for _ in range(3 + 9 * self.global_rank))
        return DataLoader(Samples(self.scenario.validation_samples), batch_size=2)

    test_dataloader = val_dataloader

    def training_step(self, batch, index):
        self.scenario.reach(f"step{self.trainer.fit_loop.epoch_loop.total_batch_idx}")
        time.sleep(self.scenario.step_seconds)
        self.note("train", batch.tolist())
        loss = self.layer(batch.float().unsqueeze(1) / 200).sub(1).square().mean()
        self.log("loss", loss)
        loss.register_hook(lambda _: self.scenario.reach("backward"))
        return loss

    def validation_step(self, batch, index):
        self.scenario.reach(f"validation{index}")
        time.sleep(self.scenario.step_seconds)
        self.log("total", batch.float().sum(), reduce_fx="sum", sync_dist=True)

    def test_step(self, batch, index):
        self.scenario.reach(f"test{index}")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note("validated", self.trainer.callback_metrics["total"].item())

    def on_train_end(self):
        self.note("weights", [parameter.item() for parameter in self.parameters()])
        self.scenario.reach("on_train_end")

    def on_save_checkpoint(self, checkpoint):
        if self.scenario.save_seconds:
            checkpoint["slow"] = SlowToSave(self.scenario.save_seconds)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        on_plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [
            {"scheduler": by_step, "interval": "step"},
            {"scheduler": on_plateau, "monitor": "total"},
        ]


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        mark("saving")
        time.sleep(self.seconds)
        return (set, ())
