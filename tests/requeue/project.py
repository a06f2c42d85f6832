"""A training script with a logger and checkpoints, which interrupts itself as its ``Project`` says.

Every attempt runs the same command, as a requeued job does. Its best score is that of its first epoch.
"""

import csv
import json
import os
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, loggers, seed_everything
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch.utils.data import DataLoader

from tests.ending.job import Job
from tests.support.actions import ask_to_stop
from tests.support.model import make_trainer
from tests.support.processes import ROOT
from tests.support.scripts import python

EPOCHS, STEPS = 4, 4


def ask_to_requeue():
    ask_to_stop(signal.SIGUSR1)


def fit_once(project):
    project.fit()


@dataclass
class Project:
    at: dict = field(default_factory=dict)
    """{step: action}. The last rank runs each action once in the whole job, and leaves the file at.STEP."""
    actor: int = -1
    """Another rank for those actions."""
    main: Callable = fit_once
    folder: str = "runs"
    """For ``strftime``."""
    changes_folder: bool = False
    """Whether the script moves into that folder, as under Hydra, and uses relative paths."""
    logger: str = "CSVLogger"
    every_n_steps: int | None = None
    """For periodic checkpoints, beside the best."""
    strategy: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)
    """For ``fit``."""
    home: Path = field(default_factory=Path, init=False)

    def new_trainer(self, folder=None):
        folder = folder or datetime.now().strftime(self.folder)
        if self.changes_folder:
            Path(self.home, folder).mkdir(parents=True, exist_ok=True)
            os.chdir(Path(self.home, folder))
            folder = "."
        callbacks = [ModelCheckpoint(monitor="score"), LearningRateMonitor("step")]
        if self.every_n_steps:
            callbacks.append(ModelCheckpoint(filename="last", every_n_train_steps=self.every_n_steps))
        usual = {
            "default_root_dir": folder,
            "logger": getattr(loggers, self.logger)(save_dir=folder),
            "callbacks": callbacks,
            "enable_checkpointing": True,
            "log_every_n_steps": 1,
            "limit_val_batches": 1.0,
            "max_epochs": EPOCHS,
        }
        return make_trainer(self.strategy, **usual | self.trainer)

    def fit(self, trainer=None, rate=0.1, extra=None, **arguments):
        seed_everything(0, verbose=False)
        trainer = trainer or self.new_trainer()
        trainer.fit(model := Model(self, rate, extra), **self.arguments | arguments)
        self.note(f"weights.{trainer.global_rank}", [weight.item() for weight in model.parameters()])
        if trainer.is_global_zero:
            best = trainer.checkpoint_callback
            self.note("ends", [float(best.best_model_score), os.path.realpath(best.best_model_path)])
        return trainer

    def note(self, name, value):
        with Path(self.home, name).open("a") as file:
            print(json.dumps(value), file=file)


def run(project):
    project.home = Path.cwd()
    project.main(project)


class Model(LightningModule):
    def __init__(self, project, rate, extra):
        super().__init__()
        self.save_hyperparameters("rate", "extra", logger=False)
        self.project, self.layer, self.has_begun = project, torch.nn.Linear(1, 1), False

    def train_dataloader(self):
        return DataLoader(range(2 * STEPS * self.trainer.world_size), batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(range(8), batch_size=2)

    def training_step(self, batch):
        step, project = self.global_step, self.project
        if self.trainer.is_global_zero and not self.has_begun:
            self.has_begun = True
            project.note("starts", step)
            project.note("start_times", time.time())
        mark = Path(project.home, f"at.{step}")
        is_actor = self.global_rank == project.actor % self.trainer.world_size
        if step in project.at and is_actor and not mark.exists():
            mark.write_text(str(time.time()))
            project.at[step]()
        inputs = torch.nn.functional.dropout(batch.float().unsqueeze(1) / 20)
        loss = self.layer(inputs).sub(1).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("score", 1.0 + self.current_epoch, sync_dist=True, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def noted(folder, name):
    """``starts`` has the first step of each fit, and ``ends`` the best score and file of each that ended."""
    path = folder / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def rows_of(path):
    with path.open(newline="") as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


def check_one_run(folder):
    """There is one log, with each row once and in order, and the best checkpoint lies beside it.

    Returns the rows and both ranks' final weights.
    """
    (log,) = folder.rglob("metrics.csv")
    rows = rows_of(log)
    for column, every in (("loss", 1), ("lr-SGD", 1), ("score", STEPS)):
        steps = [int(row["step"]) for row in rows if column in row]
        assert steps == list(range(every - 1, EPOCHS * STEPS, every)), column
    best = log.resolve().with_name("checkpoints") / f"epoch=0-step={STEPS}.ckpt"
    assert list(folder.resolve().rglob("epoch=*.ckpt")) == [best]
    assert noted(folder, "ends") == [[1.0, str(best)]]
    assert [path.name for path in folder.rglob("version_*")] == ["version_0"]
    return {"rows": rows, "weights": [noted(folder, f"weights.{rank}")[-1] for rank in (0, 1)]}


def run_undisturbed(zygote, folder):
    job = Job(zygote, folder, command=python(run, Project()))
    try:
        assert job.finish() == [0, 0], job.output
    finally:
        job.kill()
    return check_one_run(folder)


def seconds_to_restart(folder, step):
    """From the action at this step to the first training step of the next start."""
    return noted(folder, "start_times")[1] - float((folder / f"at.{step}").read_text())


def recipe(text, language="sh"):
    """The one script in the manual that has this text."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/requeueing.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if text in block]
    return block


def write_script(folder, project):
    """The recipes all run ``train.py``."""
    command = python(run, project)
    (folder / "train.py").write_text(f"import os\nos.execv({command[0]!r}, {command!r})\n")
