"""One rank of the step-time benchmark: it trains under each variant in turn, with a new Trainer and group."""

import gc
import json
import logging
import os
import random
import sys
import time
import warnings
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors import callback_connector
from torch.nn.parallel import DistributedDataParallel

from benchmarks import workloads
from lightning_distinit import AffinityDDPStrategy, init, session
from lightning_distinit.gpu import l2
from lightning_distinit.placement.cpus import move_threads

HAND_WRITTEN = "hand-written loop"
LEARNING_RATE = 1e-4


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
    "ours without placement": lambda: AffinityDDPStrategy(affinity=None),
    "ours without the guard": lambda: AffinityDDPStrategy(failure_guard=False),
    "ours without L2 tuning": lambda: AffinityDDPStrategy(l2_fetch_granularity=None),
    "ours with L2 at 32": lambda: AffinityDDPStrategy(l2_fetch_granularity=32),
    "torch.numa": with_torch_numa,
    "Accelerate": with_accelerate,
    "stock, as one rank": DDPStrategy,
}


class Stopwatch:
    def __init__(self, workload):
        self.first, self.steps, self.times = workload.warm_up, workload.steps, []

    def after_step(self, index, device):
        if index + 1 in (self.first, self.first + self.steps):
            if device.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def seconds_a_step(self):
        return (self.times[1] - self.times[0]) / self.steps


def loss_of(net, samples):
    return net(samples).float().square().mean()


class Timed(LightningModule):
    def __init__(self, workload, acts_as_one_of_several):
        super().__init__()
        self.workload, self.net, self.stopwatch = workload, workload.model(), Stopwatch(workload)
        self.acts_as_one_of_several = acts_as_one_of_several

    def training_step(self, batch):
        loss = loss_of(self.net, batch[0])
        if self.workload.has_defaults:
            self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.stopwatch.after_step(index, self.device)
        if self.acts_as_one_of_several:
            # Lightning does this before each step only if there are other ranks. Our guard replaces it.
            self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()

    def configure_optimizers(self):
        return self.workload.optimizer(self.parameters(), LEARNING_RATE)


def train(workload, variant, device):
    """Seconds a step, and a digest of the weights. The output goes to a file, as a cluster job's does."""
    seed_everything(0, verbose=False)
    world_size = int(os.environ["WORLD_SIZE"])
    model = Timed(workload, world_size == 1 and variant != "stock, as one rank")
    extras = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with TemporaryDirectory() as folder, Path(folder, "job.out").open("w") as output, redirect_stdout(output):
        Trainer(
            strategy=STRATEGIES[variant](),
            accelerator=device,
            devices=world_size,
            precision=workload.precision,
            max_steps=workload.warm_up + workload.steps,
            logger=workload.has_defaults and CSVLogger(folder),
            **dict.fromkeys(extras, workload.has_defaults),
        ).fit(model, workload.loader())
    weights = sum(parameter.double().sum().item() for parameter in model.parameters())
    return model.stopwatch.seconds_a_step(), weights.hex()


def train_by_hand(workload, kind):
    """The limit: the same placement, but no Trainer and no logging. It draws other random numbers."""
    init(failure_guard=False)
    device, stopwatch = torch.device(kind), Stopwatch(workload)
    net = DistributedDataParallel(workload.model().to(device))
    optimizer = workload.optimizer(net.parameters(), LEARNING_RATE)
    for index, (samples,) in enumerate(islice(workload.loader(), workload.warm_up + workload.steps)):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.bfloat16, enabled=workload.precision == "bf16-mixed"):
            loss = loss_of(net, samples.to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        stopwatch.after_step(index, device)
    return stopwatch.seconds_a_step(), None


def run_apart(workload, variant, device, port):
    """Train, and then undo whatever the variant did to this process."""
    environ, cpus, pool = dict(os.environ), os.sched_getaffinity(0), torch.get_num_threads()
    os.environ["MASTER_PORT"] = str(port)
    size = l2.granularity() if device == "cuda" else None
    try:
        return (
            train_by_hand(workload, device) if variant == HAND_WRITTEN else train(workload, variant, device)
        )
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
    callback_connector._RICH_AVAILABLE = False  # Our linter brings rich, which changes the default bar.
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
