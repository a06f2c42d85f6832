"""Looks for signs that a process which seems to run alone is one of several copies of the same script."""

from lightning_distinit.launch.launchers import unlaunched
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.variables import Variables

# Launchers that we can't read: a variable, its least value that proves that there are other ranks, and
# the variable with this process's rank.
_MPI_SIGNS = (("PMI_SIZE", 2, "PMI_RANK"), ("PMIX_RANK", 1, "PMIX_RANK"))
_IF_MEANT = "If you want copies, set DISTINIT_LAUNCHER=none."


def refuse(variables: Variables) -> None:
    """Raise if the variables prove that there are several ranks, but don't say enough to join them."""
    node_rank = variables.peek(unlaunched.node_rank_variable(variables))
    is_rank_lost = variables.is_blank("RANK") and node_rank is None and not variables.has("LOCAL_RANK")
    if is_rank_lost and variables.is_at_least("WORLD_SIZE", 2):
        raise variables.error(
            "RANK",
            f"is blank, but WORLD_SIZE={variables.peek('WORLD_SIZE')} says that there are several ranks",
            "Set RANK to this process's rank, or unset both.",
        )
    # If the user has made the launcher's rank the node rank, it has started only each node's first process.
    signs = []
    if not variables.has("SLURM_JOB_ID"):  # srun's MPI plugins set these too, and batch scripts inherit them.
        for name, least, rank in _MPI_SIGNS:
            if node_rank is None or node_rank != variables.peek(rank):
                signs.append((name, least, "an MPI launcher"))
    if not (
        variables.has("SLURM_STEP_ID") or variables.has("WORLD_SIZE") or variables.peek("RANK") == node_rank
    ):
        signs.append(("RANK", 1, "a launcher that sets no WORLD_SIZE"))
    if node_rank is None:
        signs.append(("LSF_PM_TASKID", 2, "LSF's blaunch"))
    for name, least, launcher in signs:
        if variables.is_at_least(name, least):
            raise variables.error(
                name,
                f"shows that this is one of several ranks, started by {launcher}, which lightning-distinit"
                " can't read",
                "Give each process RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or set"
                " DISTINIT_LAUNCHER=none to run independent copies.",
            )


def warnings(variables: Variables, process: Process) -> tuple[str, ...]:
    """Warn if the launcher's variables were removed, or if PBS started this away from the job script."""
    if variables.has(unlaunched.node_rank_variable(variables)):
        return ()
    if hidden := process.hidden_launch:
        return (
            f"{hidden.launcher} started at least {hidden.copies} copies of this command, but its variables"
            " were removed, as by apptainer --cleanenv, so each runs as an independent copy. For one job,"
            f" pass the variables on to the script. {_IF_MEANT}",
        )
    for name in ("PBS_NODENUM", "PBS_VNODENUM"):
        if variables.is_at_least(name, 1):
            return (
                f"{name}={variables.peek(name)} shows that pbsdsh started this process. It doesn't number"
                " ranks, so each process that it starts runs as an independent copy. For one job, use"
                f" mpiexec, or set NODE_RANK, MASTER_ADDR and MASTER_PORT and pass num_nodes. {_IF_MEANT}",
            )
    return ()
