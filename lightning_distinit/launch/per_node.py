"""Lets Lightning start the ranks when a launcher has started only one process on each node.

Stock Lightning ignores ``RANK``, ``WORLD_SIZE`` and MPI's variables. A job that starts one process per node
and sets ``NODE_RANK`` therefore gets a rank for each device. The variables alone don't distinguish that from
a job with one rank per process, so the Trainer's ``devices`` and ``num_nodes`` decide.
"""

from collections.abc import Mapping, MutableMapping

from lightning_distinit.launch import exports
from lightning_distinit.launch.launchers import slurm, torchrun, unlaunched
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

VARIABLE = "DISTINIT_PER_NODE"
"""Names the process from which Lightning starts this node's ranks. It applies to its descendants too."""


def lightning_starts_ranks(launch: Launch, devices: int, num_nodes: int, environ: Mapping[str, str]) -> bool:
    """Whether the launch has one process per node, from which stock Lightning would start several ranks.

    ``devices`` is the resolved number, so ``"auto"`` counts the GPUs. The answer doesn't depend on this
    process's rank, so that all nodes agree.
    """
    original = dict(environ)
    exports.retract(original)
    variables = Variables(original)
    if not launch.is_external or variables.has("DISTINIT_LAUNCHER"):
        return False
    if variables.has("LOCAL_RANK") and not _is_copied_from_one_task(launch, variables):
        return False
    if launch.launcher == slurm.NAME and _stock_reads_slurm(variables):
        return False
    are_nodes_numbered = variables.has(unlaunched.node_rank_variable(variables), "MASTER_PORT")
    return devices > 1 and launch.world_size == num_nodes and (num_nodes == 1 or are_nodes_numbered)


def leave_ranks_to_lightning(environ: MutableMapping[str, str], identity: str) -> None:
    """Make detection disregard the launcher from now on, in the process ``identity`` and its descendants.

    The launcher's variables stay, because Lightning runs the script again and the script may read them.
    """
    exports.retract(environ)
    environ.pop("LOCAL_RANK", None)  # Lightning starts no ranks while this is set, and sets it when it does.
    environ[VARIABLE] = identity


def _is_copied_from_one_task(launch: Launch, variables: Variables) -> bool:
    """Under pyxis, enroot's hook for PyTorch images copies Slurm's numbers into torch's variables."""
    is_bare = launch.launcher == torchrun.NAME and torchrun.is_bare(variables)
    return is_bare and launch.world_size == 1 and variables.peek("SLURM_NTASKS") == "1"


def _stock_reads_slurm(variables: Variables) -> bool:
    """Lightning's own test. Users defeat it on purpose, to have Lightning start the ranks under srun."""
    return variables.has("SLURM_NTASKS") and variables.peek("SLURM_JOB_NAME") not in ("bash", "interactive")
