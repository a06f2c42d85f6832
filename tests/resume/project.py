"""A job shaped like a real project, which can be interrupted anywhere and keeps all that it has done."""

import multiprocessing
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection, MinMetric
from torchmetrics.classification import BinaryAccuracy, BinaryPrecision, BinaryRecall

from tests.resume.loaders import LOADERS, WORKERS, Augmented
from tests.support.actions import ask_to_stop
from tests.support.model import make_trainer


@dataclass(frozen=True)
class Plan:
    loader: str = "shuffled"
    workers: str = "none"
    scheduler: str = "plateau"
    every_n_steps: int = 2
    seed: int = 1
    trainer: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)


@dataclass
class History:
    batches: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    events: dict = field(default_factory=lambda: dict.fromkeys(["step", "validation", "save"], 0))
    result: dict = field(default_factory=dict)


class Killed(Exception):
    """Stands for a SIGKILL that comes just after a checkpoint is complete."""


class Model(LightningModule):
    def __init__(self, plan, history):
        super().__init__()
        self.plan, self.history = plan, history
        layers = torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Dropout(0.3), torch.nn.Linear(32, 1)
        self.net = torch.nn.Sequential(*layers)
        self.scores = MetricCollection([BinaryAccuracy(), BinaryPrecision(), BinaryRecall()])
        self.val_loss, self.best = MeanMetric(), MinMetric()
        # With a progress bar, stock Lightning deadlocks on a collective in the module's on_train_epoch_end.
        self.losses = CatMetric(sync_on_compute=False)

    def train_dataloader(self):
        return LOADERS[self.plan.loader](**WORKERS[self.plan.workers])

    def val_dataloader(self):
        return DataLoader(Augmented(3), 2, **WORKERS[self.plan.workers])

    def loss_of(self, batch):
        guess = self.net(batch).squeeze(1)
        return guess, (guess - batch[:, 1]).square().mean()

    def training_step(self, batch, index):
        batch = torch.cat([part for part in batch if part is not None]) if isinstance(batch, list) else batch
        self.history.batches.append((self.current_epoch, index, batch.tolist(), np.random.rand()))
        guess, loss = self.loss_of(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.scores(guess.sigmoid().detach() - 0.1 * guess.sigmoid().detach(), batch[:, 1] > 0.5)
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        self.losses.update(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("median", self.losses.compute().median(), sync_dist=True)
        self.losses.reset()

    def validation_step(self, batch):
        loss = self.loss_of(batch)[1]
        self.val_loss(loss)
        self.log("val_loss", self.val_loss)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.best(self.val_loss.compute())
            self.log("best", self.best.compute(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        if self.plan.scheduler == "cosine":
            steps = max(20, self.trainer.estimated_stepping_batches)
            schedule = {
                "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
                "interval": "step",
            }
        elif self.plan.scheduler == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, threshold=0.5, factor=0.7
            )
            schedule = {"scheduler": scheduler, "monitor": "loss_epoch"}
        else:
            schedule = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self, history):
        super().__init__()
        self.history = history

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.history.rows.append((step, dict(metrics)))


class Interrupter(Callback):
    """Interrupts at events such as ``("step", 4)``, which are counted over all attempts."""

    def __init__(self, history, places):
        self.history, self.places = history, places

    def is_due(self, kind):
        self.history.events[kind] += 1
        return (kind, self.history.events[kind]) in self.places

    def setup(self, trainer, *_, **__):
        save = trainer.save_checkpoint

        def save_and_die(path, *args, **kwargs):
            save(path, *args, **kwargs)
            if Path(path).name != "stop.ckpt" and self.is_due("save"):
                raise Killed(path)

        trainer.save_checkpoint = save_and_die

    def on_train_batch_start(self, *_):
        if self.is_due("step"):
            ask_to_stop()

    def on_validation_batch_start(self, trainer, *_):
        if not trainer.sanity_checking and self.is_due("validation"):
            dist.barrier()  # If a rank had yet to begin this validation, all would stop after the epoch.
            ask_to_stop()


def attempt(plan, history, folder, places=(), path=None, model=Model, callbacks=(), **fit):
    """One process's share of the job. Returns the checkpoint to go on from, or ``None`` at the end."""
    multiprocessing.set_start_method("fork", force=True)  # These ranks come from a fork server.
    random.seed()
    seed_everything(plan.seed, workers=True, verbose=False)
    periodic = ModelCheckpoint(folder, "step{step}", every_n_train_steps=plan.every_n_steps, save_top_k=-1)
    best = ModelCheckpoint(folder, "best{step}", monitor="val_loss")
    latest = ModelCheckpoint(folder, "latest{step}")
    savers = [periodic, latest, best, EarlyStopping("val_loss", patience=100, strict=False)]
    arguments = {
        "max_epochs": 3,
        "limit_val_batches": 1.0,
        "log_every_n_steps": 1,
        "enable_checkpointing": True,
    }
    trainer = make_trainer(
        {"preemption_checkpoint": f"{folder}/stop.ckpt", **plan.strategy},
        callbacks=[Interrupter(history, places), *callbacks, *savers],
        logger=Rows(history),
        **(arguments | plan.trainer),
    )
    module = model(plan, history)
    try:
        trainer.fit(module, ckpt_path=path, **fit)
    except SIGTERMException:
        return f"{folder}/stop.ckpt"
    except Killed as killed:
        return killed.args[0]
    finally:
        trainer.fit_loop.teardown()  # After an exception in a validation, Lightning leaves these workers.
    history.result = {
        "weights": [one.tolist() for one in module.parameters()],
        "steps": (trainer.global_step, trainer.current_epoch),
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "best": (Path(best.best_model_path).name, float(best.best_model_score)),
        "periodic": sorted(one.name for one in Path(folder).glob("step*")),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "patience": savers[-1].wait_count,
    }
    dist.barrier()
    return None


def train(plan, folder, places=(), **options):
    """Attempt after attempt, until the job has ended."""
    history, path, attempts = History(), None, 0
    while path or not attempts:
        path, attempts = attempt(plan, history, folder, places, path, **options), attempts + 1
        assert not multiprocessing.active_children(), "workers have outlived their fit"
    return history, attempts
