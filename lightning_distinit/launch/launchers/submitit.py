"""Reads submitit's local executor with several tasks. Its Slurm executor runs srun, and is read as Slurm."""

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import LOOPBACK, Launch
from lightning_distinit.launch.variables import Variables

NAME = "submitit"
PROGRAMS: tuple[str, ...] = ()  # Its controller is an ordinary Python process.
_RANK, _SIZE, _JOB = "SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS", "SUBMITIT_LOCAL_JOB_ID"
SIGNATURE = (_RANK, _SIZE, _JOB)


def is_present(variables: Variables) -> bool:
    # The executor's setup commands have the number of tasks, but no rank.
    return variables.has(_RANK, _SIZE) and variables.peek(_SIZE) != "1"


def own_variables(variables: Variables) -> tuple[str, ...]:
    return SIGNATURE


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required(_RANK), variables.required(_SIZE, low=1)
    variables.check_below(_RANK, _SIZE)
    return Launch(
        NAME,
        rank,
        world_size,
        local_world_size=world_size,
        main_address=LOOPBACK,
        job=f"submitit {variables.required_text(_JOB)}",
        reason="submitit's local executor started this process.",
    )
