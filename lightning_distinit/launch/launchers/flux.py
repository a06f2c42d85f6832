"""Reads a Flux job of several tasks. In a job of one task or a batch script, Lightning starts the ranks."""

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "flux"
PROGRAMS = ("flux-shell",)
SIGNATURE = ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID")


def is_present(variables: Variables) -> bool:
    return variables.peek("FLUX_JOB_SIZE") not in (None, "1")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return ("FLUX_TASK_RANK", "FLUX_JOB_SIZE")


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required("FLUX_TASK_RANK"), variables.required("FLUX_JOB_SIZE", low=1)
    variables.check_below("FLUX_TASK_RANK", "FLUX_JOB_SIZE")
    variables.check_below("FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE")
    variables.check_below("FLUX_JOB_NNODES", "FLUX_JOB_SIZE", or_equal=True)
    num_nodes = variables.number("FLUX_JOB_NNODES", low=1)
    # An id is unique only within its instance of Flux, and each batch job is an instance.
    job = variables.text("FLUX_JOB_ID_PATH") or variables.text("FLUX_JOB_ID") or ""
    if job and num_nodes == 1:
        job += variables.peek("FLUX_URI") or ""
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number("FLUX_TASK_LOCAL_ID"),
        local_world_size=world_size if num_nodes == 1 else None,
        num_nodes=num_nodes,
        job=job and f"flux {job.encode('ascii', 'ignore').decode()}",
        reason="Flux started this process.",
    )
