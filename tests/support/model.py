"""A model that records what its rank saw, and a Trainer with nothing else going on."""

import json
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

import lightning_distinit
from tests.support.jobs import SAMPLES

VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)


class Witness(LightningModule):
    def __init__(self, folder=None):
        super().__init__()
        self.folder, self.seen, self.prepared, self.record = folder, [], False, None
        self.layer = torch.nn.Linear(1, 1)  # Unseeded: only a working group makes the ranks' weights equal.
        self.prepare_data_per_node = False

    def prepare_data(self):
        self.prepared = True

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.layer(batch.float().unsqueeze(1) / SAMPLES).square().mean()

    def validation_step(self, batch):
        self.log("samples", float(len(batch)), reduce_fx="sum", sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_end(self):
        self.record = {
            "rank": self.global_rank,
            "local_rank": self.local_rank,
            "node_rank": self.trainer.node_rank,
            "num_nodes": self.trainer.num_nodes,
            "num_devices": self.trainer.num_devices,
            "group": [dist.get_rank(), dist.get_world_size()],
            "host": socket.gethostname(),
            "device": str(self.device),
            "seen": self.seen,
            "prepared": self.prepared,
            "weights": [parameter.item() for parameter in self.parameters()],
            "cpus": sorted(os.sched_getaffinity(0)),
            "threads": torch.get_num_threads(),
            "variables": {name: os.environ.get(name) for name in VARIABLES},
        }
        if self.folder:
            # "x": a second process with this rank is a failure.
            with Path(self.folder, f"{self.global_rank}.json").open("x") as file:
                json.dump(self.record, file)


def loader(**options):
    return DataLoader(range(SAMPLES), batch_size=2, **options)


def make_trainer(strategy=None, plugin=True, **arguments):
    """``strategy`` is a stock one's name, or the arguments for ours."""
    if not isinstance(strategy, str):
        strategy = lightning_distinit.AffinityDDPStrategy(**(strategy or {}))
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0, **dict.fromkeys(quiet, False)}
    if plugin:
        defaults["plugins"] = [lightning_distinit.SlurmAutoEnv()]
    return Trainer(strategy=strategy, **(defaults | arguments))


def fit(arguments=None, folder=None):
    model = Witness(folder)
    make_trainer(**(arguments or {})).fit(model, loader(shuffle=True))
    return model.record
