"""Reads torchrun, and any other launch that sets torch's ``RANK`` and ``WORLD_SIZE``."""

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "torchrun"
PROGRAMS = ("pt_elastic", "torchrun", "accelerate")
SIGNATURE = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
RANK_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
)
_AGENT_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "MASTER_ADDR", "MASTER_PORT")


def is_present(variables: Variables) -> bool:
    return variables.has("RANK", "WORLD_SIZE")


def is_bare(variables: Variables) -> bool:
    """Whether the variables were set by hand or by some other launcher, not by torchrun's agent."""
    return not variables.has("TORCHELASTIC_RUN_ID")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return RANK_VARIABLES if is_bare(variables) else RANK_VARIABLES + _AGENT_VARIABLES


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required("RANK"), variables.required("WORLD_SIZE", low=1)
    variables.check_below("RANK", "WORLD_SIZE")
    variables.check_below("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    variables.check_below("LOCAL_WORLD_SIZE", "WORLD_SIZE", or_equal=True)
    variables.check_below("GROUP_RANK", "GROUP_WORLD_SIZE")
    local_world_size = variables.number("LOCAL_WORLD_SIZE", low=1)
    num_nodes = variables.number("GROUP_WORLD_SIZE", low=1)
    is_even = local_world_size and num_nodes and local_world_size * num_nodes == world_size
    variables.text("TORCHELASTIC_RUN_ID")
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number("LOCAL_RANK"),
        local_world_size=local_world_size,
        node_rank=variables.number("GROUP_RANK" if variables.has("GROUP_RANK") else "NODE_RANK"),
        num_nodes=num_nodes,
        most_ranks_per_node=local_world_size if is_even else None,
        reason="RANK and WORLD_SIZE are set." if is_bare(variables) else "torchrun started this process.",
    )
