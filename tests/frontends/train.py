"""One epoch through a front end: train.py FRONT_END FOLDER [ACTION [DEVICES]]

Each rank leaves a record in FOLDER. Then rank 1 runs ACTION, a name in ACTIONS, while rank 0 sleeps.
Only the front end's own packages are imported.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import lightning_distinit as distinit

SAMPLES = 24
FRONT_ENDS = ("plain", "accelerate", "fabric", "pytorch_lightning", "fsdp", "model_parallel")
ACCELERATOR = "cuda" if "NCCL_HOSTID" in os.environ else "cpu"
ACTIONS = {"kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "divide by zero": lambda: 1 / 0}
seen = []


def loss_of(layer, batch):
    seen.extend(batch.tolist())
    return layer(batch.float().unsqueeze(1) / SAMPLES).square().mean()


def loop(layer, optimizer, loader, backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(loss_of(layer, batch.to(next(layer.parameters()).device)))
        optimizer.step()
    return list(layer.parameters())


def parts():
    """Unseeded: only a working group makes the ranks' weights equal."""
    layer = torch.nn.Linear(1, 2)
    return layer, torch.optim.SGD(layer.parameters(), 0.1), DataLoader(range(SAMPLES), 2, shuffle=True)


def plain(devices):
    info = distinit.init(None if ACCELERATOR == "cuda" else "gloo")
    layer, optimizer, _ = parts()
    loader = DataLoader(range(SAMPLES), 2, sampler=DistributedSampler(range(SAMPLES)))
    layer = torch.nn.parallel.DistributedDataParallel(layer.to(info.device))
    return loop(layer, optimizer, loader, torch.Tensor.backward)


def accelerate(devices):
    from accelerate import Accelerator

    from lightning_distinit.accelerate import setup

    setup(cpu=ACCELERATOR == "cpu" and torch.cuda.is_available())
    accelerator = Accelerator()
    accelerator.wait_for_everyone()
    return loop(*accelerator.prepare(*parts()), accelerator.backward)


def fabric(devices):
    from lightning.fabric import Fabric

    from lightning_distinit.fabric import AffinityDDPStrategy, SlurmAutoEnv

    strategy = AffinityDDPStrategy()
    fabric = Fabric(accelerator=ACCELERATOR, devices=devices, strategy=strategy, plugins=[SlurmAutoEnv()])
    fabric.launch()
    layer, optimizer, loader = parts()
    return loop(*fabric.setup(layer, optimizer), fabric.setup_dataloaders(loader), fabric.backward)


def fit(package, strategy, plugins, devices, shard=lambda module: module.layer):
    class Model(package.LightningModule):
        def configure_model(self):
            self.layer, _, self.loader = parts()
            self.layer = shard(self)

        def train_dataloader(self):
            return self.loader

        def training_step(self, batch):
            return loss_of(self.layer, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = package.Trainer(
        accelerator=ACCELERATOR, devices=devices, strategy=strategy, plugins=plugins, max_epochs=1, **quiet
    )
    trainer.fit(model := Model())
    return model.layer


def pytorch_lightning(devices):
    import pytorch_lightning

    from lightning_distinit.pytorch_lightning import AffinityDDPStrategy, SlurmAutoEnv

    return list(fit(pytorch_lightning, AffinityDDPStrategy(), [SlurmAutoEnv()], devices).parameters())


def fsdp(devices):
    import lightning.pytorch
    from torch.distributed.fsdp import FullyShardedDataParallel as Sharded

    def shard(module):  # Lightning's own wrapping needs a GPU.
        return Sharded(module.layer, device_id=module.trainer.strategy.root_device, use_orig_params=True)

    layer = fit(lightning.pytorch, distinit.AffinityFSDPStrategy(), [distinit.SlurmAutoEnv()], devices, shard)
    with Sharded.summon_full_params(layer):
        return [parameter.clone() for parameter in layer.parameters()]


def model_parallel(devices):
    import lightning.pytorch
    from torch.distributed.fsdp import fully_shard

    def shard(module):
        return fully_shard(module.layer, mesh=module.device_mesh["data_parallel"])

    size = distinit.get_world_size() if devices == "auto" else devices
    strategy = distinit.AffinityModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)
    layer = fit(lightning.pytorch, strategy, [distinit.SlurmAutoEnv()], devices, shard)
    return [parameter.full_tensor() for parameter in layer.parameters()]


def main(front_end, folder, action="", devices=None):
    weights = globals()[front_end](int(devices) if devices else "auto")
    record = {
        "rank": distinit.get_rank(),
        "group": [dist.get_rank(), dist.get_world_size()],
        "seen": seen,
        "weights": [weight.tolist() for weight in weights],
        "cpus": sorted(os.sched_getaffinity(0)),
        "device": str(weights[0].device),
        "has_lightning": "lightning" in sys.modules,
    }
    with Path(folder, f"{record['rank']}.json").open("x") as file:
        json.dump(record, file)
    distinit.barrier()
    if action:
        time.sleep(0.2 if record["rank"] == 1 else 600)
        ACTIONS[action]()


if __name__ == "__main__":
    main(*sys.argv[1:])
