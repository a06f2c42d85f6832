"""Reads a worker of Ray Train's ``TorchTrainer``. Ray makes the process group and assigns the GPUs."""

import re

from lightning_distinit.launch.launchers import torchrun
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "ray"
PROGRAMS = ("raylet",)
_DEVICE = "ACCELERATE_TORCH_DEVICE"
SIGNATURE = ("RANK", "WORLD_SIZE", _DEVICE, "RAY_JOB_ID")


def is_present(variables: Variables) -> bool:
    return variables.has(*SIGNATURE) and torchrun.is_bare(variables)


def own_variables(variables: Variables) -> tuple[str, ...]:
    return (*torchrun.RANK_VARIABLES, _DEVICE, "MASTER_ADDR", "MASTER_PORT")


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required("RANK"), variables.required("WORLD_SIZE", low=1)
    variables.check_below("RANK", "WORLD_SIZE")
    variables.check_below("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    variables.check_below("LOCAL_WORLD_SIZE", "WORLD_SIZE", or_equal=True)
    variables.text("RAY_JOB_ID")
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number("LOCAL_RANK"),
        local_world_size=variables.number("LOCAL_WORLD_SIZE", low=1),
        node_rank=variables.number("NODE_RANK"),
        gpu=_gpu(variables),
        is_supervised=True,
        reason="This is a worker of Ray Train.",
    )


def _gpu(variables: Variables) -> int | None:
    """The workers of a node see each other's GPUs, in an order that need not be that of their ranks."""
    device = variables.text(_DEVICE) or ""
    if not device.startswith("cuda"):
        return None
    if not (match := re.fullmatch(r"cuda:([0-9]{1,4})", device)):
        raise variables.error(_DEVICE, "is not a device such as cuda:0", "Leave it as Ray set it.")
    return int(match[1])
