"""Reads a process that no launcher started: it runs alone, or Lightning starts the other ranks from it."""

from lightning_distinit.launch.record import LOOPBACK, Launch
from lightning_distinit.launch.variables import Variables

NAME = "none"

# Launchers that we can't read: a variable, and its least value that proves that there are other ranks.
_UNREAD = (("JSM_NAMESPACE_SIZE", 2, "LSF's jsrun"),)
# srun's MPI plugins set these too, and a batch script may inherit them from the rank that submitted it.
_UNREAD_OUTSIDE_SLURM = (
    ("PALS_LOCAL_SIZE", 2, "Cray PALS"),
    ("PALS_RANKID", 1, "Cray PALS"),
    ("PMI_SIZE", 2, "an MPI launcher"),
    ("PMIX_RANK", 1, "an MPI launcher"),
)


def refuse_unread_launcher(variables: Variables) -> None:
    """Raise if an unsupported launcher started several ranks, which would train as independent copies."""
    signs: tuple[tuple[str, int, str], ...] = _UNREAD
    if not variables.has("SLURM_JOB_ID"):
        signs += _UNREAD_OUTSIDE_SLURM
    if not variables.has("SLURM_STEP_ID") and not variables.has("WORLD_SIZE"):
        signs += (("RANK", 1, "a launcher that sets no WORLD_SIZE"),)
    if not variables.has("NODE_RANK"):  # With that, blaunch has only started each node's first process.
        signs += (("LSF_PM_TASKID", 2, "LSF's blaunch"),)
    for name, least, launcher in signs:
        value = variables.peek(name) or ""
        if value.isdecimal() and len(value) < 19 and int(value) >= least:
            raise variables.error(
                name,
                f"shows that this is one of several ranks, started by {launcher}, which lightning-distinit"
                " can't read",
                "Give each process RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or set"
                " DISTINIT_LAUNCHER=none to run independent copies.",
            )


def read(variables: Variables, reason: str) -> Launch:
    """Describes a process that is alone, or one of those that Lightning's launcher started."""
    if not variables.has("LOCAL_RANK", "WORLD_SIZE"):
        local_rank, node_rank = variables.number("LOCAL_RANK") or 0, variables.number("NODE_RANK") or 0
        local_size = local_rank + 1
        world_size = (node_rank + 1) * local_size  # The least that it can be; the Trainer knows better.
    else:
        local_rank, world_size = variables.required("LOCAL_RANK"), variables.required("WORLD_SIZE", low=1)
        variables.check_below("LOCAL_RANK", "WORLD_SIZE")
        node_rank = variables.number("NODE_RANK") or 0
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
