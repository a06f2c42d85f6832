"""Reads MVAPICH's ``mpirun_rsh`` with several ranks. MVAPICH's ``mpiexec`` is read as Hydra."""

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "mvapich"
PROGRAMS = ("mpispawn",)
_PREFIXES = ("MV2", "MVP")  # MVAPICH2's, and that of later versions.
SIGNATURE = tuple(f"{prefix}_COMM_WORLD_{name}" for prefix in _PREFIXES for name in ("RANK", "SIZE"))


def is_present(variables: Variables) -> bool:
    return variables.peek(f"{_prefix(variables)}_COMM_WORLD_SIZE") not in (None, "1")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return SIGNATURE


def read(variables: Variables, process: Process) -> Launch:
    prefix = _prefix(variables)
    world = f"{prefix}_COMM_WORLD"
    rank, world_size = variables.required(f"{world}_RANK"), variables.required(f"{world}_SIZE", low=1)
    variables.check_below(f"{world}_RANK", f"{world}_SIZE")
    variables.check_below(f"{world}_LOCAL_RANK", f"{world}_LOCAL_SIZE")
    variables.check_below(f"{world}_LOCAL_SIZE", f"{world}_SIZE", or_equal=True)
    variables.check_below(f"{prefix}_NODE_ID", f"{prefix}_NUM_NODES_IN_JOB")
    job = variables.text("MPIRUN_ID")
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number(f"{world}_LOCAL_RANK"),
        local_world_size=variables.number(f"{world}_LOCAL_SIZE", low=1),
        node_rank=variables.number(f"{prefix}_NODE_ID"),
        num_nodes=variables.number(f"{prefix}_NUM_NODES_IN_JOB", low=1),
        job=f"mvapich {job}" if job else "",
        reason="MVAPICH's mpirun_rsh started this process.",
    )


def _prefix(variables: Variables) -> str:
    return next((prefix for prefix in _PREFIXES if variables.has(f"{prefix}_COMM_WORLD_SIZE")), _PREFIXES[0])
