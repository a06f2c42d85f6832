"""One rank of the step-time benchmark: it trains under each variant in turn, with a new Trainer and group."""

import gc
import json
import logging
import os
import random
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import workloads
from lightning_distinit import AffinityDDPStrategy, session
from lightning_distinit.gpu import l2
from lightning_distinit.placement.cpus import move_threads

OFF = {"affinity": None, "failure_guard": False, "l2_fetch_granularity": None}


def with_torch_numa():
    from torch.numa import binding

    options = binding.NumaOptions(affinity_mode=binding.AffinityMode.EXCLUSIVE)
    wrap = getattr(binding, "_maybe_wrap_with_numa_binding", None) or binding.maybe_wrap_with_numa_binding
    return wrap(DDPStrategy, gpu_index=int(os.environ["LOCAL_RANK"]), numa_options=options)()


def with_accelerate():
    from accelerate.utils.environment import set_numa_affinity

    set_numa_affinity(int(os.environ["LOCAL_RANK"]))
    return DDPStrategy()


STRATEGIES = {
    "stock": DDPStrategy,
    "stock again": DDPStrategy,
    "ours": AffinityDDPStrategy,
    "placement alone": lambda: AffinityDDPStrategy(**OFF | {"affinity": "exclusive"}),
    "no sync alone": lambda: AffinityDDPStrategy(**OFF | {"failure_guard": True}),
    "L2 auto alone": lambda: AffinityDDPStrategy(**OFF | {"l2_fetch_granularity": "auto"}),
    "L2 128 alone": lambda: AffinityDDPStrategy(**OFF | {"l2_fetch_granularity": 128}),
    "torch.numa": with_torch_numa,
    "Accelerate": with_accelerate,
    "stock, as one rank": DDPStrategy,
}


class Timed(LightningModule):
    def __init__(self, workload, acts_as_one_of_several):
        super().__init__()
        self.workload, self.net, self.acts_as_one_of_several = (
            workload,
            workload.model(),
            acts_as_one_of_several,
        )
        self.times = []

    def training_step(self, batch):
        return self.net(batch[0]).float().square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        if index + 1 in (self.workload.warm_up, self.workload.warm_up + self.workload.steps):
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())
        if self.acts_as_one_of_several:
            # Lightning does this before each step only if there are other ranks. Our guard replaces it.
            self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()

    def configure_optimizers(self):
        return self.workload.optimizer(self.parameters(), 1e-4)


def train(workload, variant, device):
    """Seconds a step, and a digest of the weights."""
    seed_everything(0, verbose=False)
    world_size = int(os.environ["WORLD_SIZE"])
    model = Timed(workload, world_size == 1 and variant != "stock, as one rank")
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    Trainer(
        strategy=STRATEGIES[variant](),
        accelerator=device,
        devices=world_size,
        precision=workload.precision,
        max_steps=workload.warm_up + workload.steps,
        **dict.fromkeys(quiet, False),
    ).fit(model, workload.loader())
    weights = sum(parameter.double().sum().item() for parameter in model.parameters())
    return (model.times[1] - model.times[0]) / workload.steps, weights.hex()


def run_apart(workload, variant, device, port):
    """Train, and then undo whatever the variant did to this process."""
    environ, cpus, pool = dict(os.environ), os.sched_getaffinity(0), torch.get_num_threads()
    os.environ["MASTER_PORT"] = str(port)
    size = l2.granularity() if device == "cuda" else None
    try:
        return train(workload, variant, device)
    finally:
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        gc.collect()
        session.current().close()
        move_threads(cpus)
        torch.set_num_threads(pool)
        os.environ.clear()
        os.environ.update(environ)
        if size:
            l2.granularity(size)


def main(plan):
    logging.disable(logging.WARNING)
    logging.getLogger("lightning_distinit").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    device, order, port = plan["device"], random.Random(0), plan["first_port"]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.cuda.synchronize()
    for name in plan["workloads"]:
        workload, variants = (workloads.GPU if device == "cuda" else workloads.CPU)[name], plan["variants"]
        run_apart(workload, "stock", device, port := port + 1)  # Kernels get chosen and memory gets mapped.
        for turn in range(plan["rounds"]):
            for variant in order.sample(variants, len(variants)):
                seconds, weights = run_apart(workload, variant, device, port := port + 1)
                if os.environ["RANK"] == "0":
                    with Path(plan["results"]).open("a") as file:
                        print(json.dumps([name, variant, turn, seconds, weights]), file=file)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
