"""Reads DeepSpeed's own launcher. Its MPI and Slurm runners bypass it, and are read as MPI and Slurm."""

from lightning_distinit.launch.launchers import torchrun
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "deepspeed"
PROGRAMS = ("deepspeed",)
SIGNATURE = ("RANK", "WORLD_SIZE", "CROSS_RANK", "CROSS_SIZE")


def is_present(variables: Variables) -> bool:
    # For elastic training, it runs torchrun's agent.
    return variables.has(*SIGNATURE) and torchrun.is_bare(variables)


def own_variables(variables: Variables) -> tuple[str, ...]:
    return (*torchrun.RANK_VARIABLES, "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT")


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required("RANK"), variables.required("WORLD_SIZE", low=1)
    variables.check_below("RANK", "WORLD_SIZE")
    variables.check_below("LOCAL_RANK", "LOCAL_SIZE")
    variables.check_below("LOCAL_SIZE", "WORLD_SIZE", or_equal=True)
    variables.check_below("CROSS_RANK", "CROSS_SIZE")
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number("LOCAL_RANK"),
        local_world_size=variables.number("LOCAL_SIZE", low=1),
        node_rank=variables.required("CROSS_RANK"),
        num_nodes=variables.required("CROSS_SIZE", low=1),
        reason="DeepSpeed's launcher started this process.",
    )
