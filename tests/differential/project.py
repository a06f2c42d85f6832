"""A small project with the parts that real ones have. It trains with stock Lightning or with us."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_distinit import AffinityDDPStrategy, SlurmAutoEnv


class Points(Dataset):
    """Each load adds noise, as augmentation does, so the weights depend on the loader's generators."""

    def __init__(self, count, noise=0.0):
        self.points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + self.noise * torch.randn(4), (point.sum() > 0).long()


class Data(LightningDataModule):
    def __init__(self, batch_size: int = 4, workers: int = 0, shuffle: bool = True):
        super().__init__()
        self.batch_size, self.workers, self.shuffle = batch_size, workers, shuffle

    def train_dataloader(self):
        return DataLoader(
            Points(40, noise=0.1), self.batch_size, shuffle=self.shuffle, num_workers=self.workers
        )

    def val_dataloader(self):
        return DataLoader(Points(10), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class Classifier(LightningModule):
    def __init__(self, lr: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)]


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[:2].parameters(), 0.1), torch.optim.Adam(self.net[2:].parameters())


class Project:
    """What a job is given. The weights of its ``model`` are compared when the job has ended."""

    def __init__(self, is_ours, results):
        self.is_ours, self.results = is_ours, results
        seed_everything(0, workers=True)
        self.model = Classifier()

    def trainer(self, stock="ddp", options=None, **arguments):
        """``stock`` is the strategy that the project had before it took ours, with these ``options``."""
        how = {"strategy": stock}
        if self.is_ours:
            how = {"strategy": AffinityDDPStrategy(**options or {}), "plugins": [SlurmAutoEnv()]}
        usual = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "log_every_n_steps": 1}
        usual |= {"logger": CSVLogger(".", version=0), "enable_progress_bar": False}
        return Trainer(**how, **usual | arguments)


def main(jobs):
    """Run the job that the variables name, and write down what this process got from it."""
    warnings.simplefilter("ignore")
    project = Project(os.environ["TEST_SIDE"] == "ours", Path(os.environ["TEST_RESULTS"]))
    rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0
    returned = None
    try:
        returned = jobs[os.environ["TEST_JOB"]].function(project)
    finally:
        error = sys.exc_info()[1]
        result = {
            "returned": returned,
            "raised": error and f"{type(error).__name__}: {error}",
            "weights": {name: value.tolist() for name, value in project.model.state_dict().items()},
        }
        (project.results / f"{rank}.json").write_text(json.dumps(result))
