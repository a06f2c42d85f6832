"""The consistency checks with two real NCCL ranks on one GPU."""

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_distinit as distinit
from lightning_distinit.consistency import weights
from tests.consistency.cases import Model, data, trainer
from tests.consistency.test_trainers import Logging, Meddling
from tests.support.scripts import python

pytestmark = pytest.mark.gpu

ON_GPUS = {"accelerator": "cuda", "devices": 1, "num_nodes": 2, "max_epochs": 2}


def drift():
    trainer(callbacks=[ModelCheckpoint()], **ON_GPUS).fit(Meddling(), data())


def agree(name):
    strategy = getattr(distinit, name)(consistency_checks="error")
    fitter = Trainer(strategy=strategy, logger=False, callbacks=[ModelCheckpoint(monitor="a")], **ON_GPUS)
    fitter.fit(Logging(["a", "b"]), data(), data())


def draw_noise():
    class Noisy(Model):
        def on_train_end(self):
            print(f"\n{len(set(distinit.all_gather(torch.rand((), device=self.device).item())))} values")

    seed_everything(0)
    distinit.set_seed(0, per_rank=True)
    trainer(**ON_GPUS).fit(Noisy(), data())


def test_weights_that_drift_are_named_once(start):
    job = start(launcher="nccl", command=python(drift))
    assert job.finish(120) == [0, 0], job.output
    assert job.output.count("last.weight has other values on rank 1") == 1, job.output


@pytest.mark.parametrize("name", ["AffinityDDPStrategy", "AffinityFSDPStrategy"])
def test_ranks_that_agree_finish(start, name):
    job = start(launcher="nccl", command=python(agree, name))
    assert job.finish(120) == [0, 0], job.output


def test_each_gpu_draws_its_own_noise(start):
    job = start(launcher="nccl", command=python(draw_noise))
    assert job.finish(120) == [0, 0], job.output
    assert job.output.count("2 values") == 2, job.output


def fingerprint_on_both():
    tensor = torch.randn(64, 64, 3, 3).bfloat16()
    on_gpu = tensor.cuda().contiguous(memory_format=torch.channels_last)
    found = weights.fingerprints({"cpu": tensor, "gpu": on_gpu})
    assert found["cpu"] == found["gpu"]


def test_a_fingerprint_does_not_depend_on_the_device_or_the_layout(start):
    job = start(launcher=[{}], command=python(fingerprint_on_both))
    assert job.finish(120) == [0], job.output
