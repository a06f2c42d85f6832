"""Reads a process that no launcher started: it runs alone, or Lightning starts the other ranks from it."""

from lightning_distinit.launch.record import LOOPBACK, Launch
from lightning_distinit.launch.variables import Variables

NAME = "none"
AS_LIGHTNING = "lightning"
"""The value of ``DISTINIT_LAUNCHER`` that reads only the variables that ``LightningEnvironment`` reads."""


def node_rank_variable(variables: Variables) -> str:
    """Lightning takes ``GROUP_RANK`` if ``NODE_RANK`` is not set."""
    return "GROUP_RANK" if variables.has("GROUP_RANK") and not variables.has("NODE_RANK") else "NODE_RANK"


def read(variables: Variables, reason: str) -> Launch:
    """Describes a process that is alone, or one of those that Lightning's launcher started."""
    node_rank = variables.number(node_rank_variable(variables)) or 0
    if not variables.has("LOCAL_RANK", "WORLD_SIZE"):
        local_rank = variables.number("LOCAL_RANK") or 0
        local_size = local_rank + 1
        world_size = (node_rank + 1) * local_size  # The least that it can be; the Trainer knows better.
    else:
        local_rank, world_size = variables.required("LOCAL_RANK"), variables.required("WORLD_SIZE", low=1)
        variables.check_below("LOCAL_RANK", "WORLD_SIZE")
        local_size = variables.number("LOCAL_WORLD_SIZE", low=1) or max(1, world_size // (node_rank + 1))
    return Launch(
        NAME,
        rank=node_rank * local_size + local_rank,
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=local_size,
        node_rank=node_rank,
        num_nodes=max(1, world_size // local_size),
        main_address=LOOPBACK,
        reason=reason,
    )
