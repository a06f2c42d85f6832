"""A small training job. Release 0.1.0 ran it to write the stored files, and the tests resume it."""

import os
import shutil
import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from lightning_distinit import AffinityDDPStrategy, SlurmAutoEnv
from tests.support.forked import slurm_ranks
from tests.support.processes import ROOT, free_port

STORED = ROOT / "tests/data/release-0.1.0"
SAMPLES, BATCH_SIZE, JOB_ID = 256, 4, 77
#: The stored output of ``--print_config``: the file, Lightning's package, our module and the strategy.
PRINTED_CONFIGS = (
    ("config-fsdp.yaml", "lightning.pytorch", "lightning_distinit", "AffinityFSDPStrategy"),
    ("config-parallel.yaml", "lightning.pytorch", "lightning_distinit", "AffinityModelParallelStrategy"),
    ("config-pl.yaml", "pytorch_lightning", "lightning_distinit.pytorch_lightning", "AffinityDDPStrategy"),
)


class Recorder(LightningModule):
    """Records the samples that it trains on. Rank 1 sends itself ``stop_signal`` in the third step."""

    def __init__(self, stop_signal: int | None = None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.stop_signal, self.seen = stop_signal, []

    def train_dataloader(self):
        return DataLoader(range(SAMPLES), batch_size=BATCH_SIZE, shuffle=True)

    def training_step(self, batch):
        self.seen += batch.tolist()
        if self.stop_signal and (self.global_rank, self.global_step) == (1, 2):
            os.kill(os.getpid(), self.stop_signal)
        inputs = batch[:, None] / SAMPLES
        return (self.layer(inputs) - 3 * inputs).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def fit(folder, options, stop_signal=None, ckpt_path=None):
    """Train for one epoch, or until the ranks have agreed to stop if there is a signal."""
    os.chdir(folder)
    seed_everything(7)
    model = Recorder(stop_signal)
    trainer = Trainer(
        accelerator="cpu",
        strategy=AffinityDDPStrategy(**options),
        plugins=[SlurmAutoEnv()],
        max_epochs=-1 if stop_signal else 1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    status = 0
    try:
        trainer.fit(model, ckpt_path=ckpt_path)
    except SIGTERMException as stop:
        status = stop.code
    weights = [parameter.item() for parameter in model.parameters()]
    return {"status": status, "step": trainer.global_step, "seen": model.seen, "weights": weights}


def run_cli(folder, arguments):
    """Train under ``LightningCLI``, which saves its ``config.yaml`` in the folder."""
    from lightning.pytorch.cli import LightningCLI

    os.chdir(folder)
    sys.argv = ["train.py", "fit", *arguments]
    return LightningCLI(Recorder).model.seen


def fake_scontrol(folder):
    """Write an ``scontrol`` that only adds its arguments to ``scontrol.log``, and return a PATH with it."""
    script = Path(folder, "bin/scontrol")
    script.parent.mkdir()
    script.write_text(f'#!{shutil.which("sh")}\necho "$@" >> "{folder}/scontrol.log"\n')
    script.chmod(0o755)
    return {"PATH": str(script.parent)}


def slurm_job(**variables):
    """The variables of two tasks of the job ``JOB_ID``."""
    return slurm_ranks(2, SLURM_JOB_ID=JOB_ID, MASTER_PORT=free_port(), **variables)
