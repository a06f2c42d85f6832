"""A hand-written loop that reports its steps, with dropout, a scheduler and loader workers.

It resumes from the files that its ``save`` leaves, and writes its final weights to weights.RANK.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_distinit as distinit
from tests.ending.scenario import perform
from tests.support.actions import mark, wait_for_agreed_stop
from tests.support.scripts import python

STEPS = 12


@dataclass
class Loop:
    front_end: str = "plain"
    at: dict = field(default_factory=dict)
    """{place: {rank or "all": action}}. The places are "save", "saved", "after" and the steps, from 1."""
    options: dict = field(default_factory=dict)
    """For ``init``, ``setup`` or Fabric's strategy."""
    plugin: dict = field(default_factory=dict)
    devices: int | str = "auto"
    loader: dict = field(default_factory=dict)
    is_stateful: bool = False
    reports_steps: bool = True

    def reach(self, place):
        rank, actions = distinit.get_rank(), self.at.get(place, {})
        if action := actions.get(rank, actions.get("all")):
            mark(f"{place}.{rank}")
            perform(action)


def loop_command(front_end="plain", **plan):
    return python(main, Loop(front_end, **plan))


def main(loop):
    if loop.front_end == "fabric":
        from lightning.fabric import Fabric

        from lightning_distinit.fabric import AffinityDDPStrategy, SlurmAutoEnv

        strategy, plugins = AffinityDDPStrategy(**loop.options), [SlurmAutoEnv(**loop.plugin)]
        fabric = Fabric(accelerator="cpu", devices=loop.devices, strategy=strategy, plugins=plugins)
        return fabric.launch(train_with_fabric, loop)
    if loop.front_end == "accelerate":
        from accelerate import Accelerator

        from lightning_distinit.accelerate import setup

        setup(cpu=True, **loop.options)
        accelerator = Accelerator()
        return train(loop, accelerator.prepare, accelerator.backward)
    distinit.init("gloo", **loop.options)
    return train(loop, DistributedDataParallel, torch.Tensor.backward)


def train_with_fabric(fabric, loop):
    return train(loop, fabric.setup_module, fabric.backward)


def train(loop, wrap, backward):
    rank, step = distinit.get_rank(), 0
    torch.manual_seed(rank)
    network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = wrap(network)
    optimizer = torch.optim.AdamW(network.parameters(), 0.1)
    parts = [network, optimizer, scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]
    if (path := Path(f"state.{rank}")).exists():
        step, generator, states = torch.load(path)
        torch.set_rng_state(generator)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    def save():
        loop.reach("save")
        assert len(set(distinit.all_gather(step))) == 1
        torch.save([step, torch.get_rng_state(), [part.state_dict() for part in parts]], path)
        loop.reach("saved")

    kind = DataLoader
    if loop.is_stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    samples = (torch.arange(STEPS) + rank / 2).reshape(-1, 1)
    loader = kind(samples[step:], generator=torch.Generator(), **loop.loader)
    for batch in loader:
        step += 1
        loop.reach(step)
        optimizer.zero_grad()
        backward((model(batch) - batch).square().mean())
        optimizer.step()
        scheduler.step()
        with Path(f"steps.{rank}").open("a") as file:
            print(step, file=file)
        if loop.reports_steps:
            distinit.end_step(on_stop=save)
    Path(f"weights.{rank}").write_text(json.dumps([weight.tolist() for weight in network.parameters()]))
    loop.reach("after")
    return loader if loop.front_end == "plain" else None  # Persistent workers then live until the exit.


def take_steps(folder):
    """The steps that each rank has taken since this was last called."""
    paths = sorted(folder.glob("steps.*"))
    steps = [list(map(int, path.read_text().split())) for path in paths]
    for path in paths:
        path.unlink()
    return steps


def wait_for_a_stop_unless_requeued():
    if "SLURM_RESTART_COUNT" not in os.environ:
        wait_for_agreed_stop()
