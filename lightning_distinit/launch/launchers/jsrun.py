"""Reads jsrun, the launcher of LSF's Job Step Manager. With one task, Lightning starts the ranks."""

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables, is_host

NAME = "jsrun"
PROGRAMS: tuple[str, ...] = ()
_RANK, _SIZE = "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"
_LOCAL_RANK, _LOCAL_SIZE = "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"
SIGNATURE = (_RANK, _SIZE)


def is_present(variables: Variables) -> bool:
    return variables.peek(_SIZE) not in (None, "1")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return SIGNATURE


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required(_RANK), variables.required(_SIZE, low=1)
    variables.check_below(_RANK, _SIZE)
    variables.check_below(_LOCAL_RANK, _SIZE)
    variables.check_below(_LOCAL_RANK, _LOCAL_SIZE)
    variables.check_below(_LOCAL_SIZE, _SIZE, or_equal=True)
    local_world_size = variables.number(_LOCAL_SIZE, low=1)
    hosts = [] if local_world_size == world_size else _hosts(variables, process)
    # The PMIx namespace differs between the steps of one LSF job.
    job = " ".join(filter(None, map(variables.text, ("LSB_JOBID", "PMIX_NAMESPACE"))))
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number(_LOCAL_RANK),
        local_world_size=local_world_size,
        main_address=hosts[0] if hosts else None,
        job=job and f"jsrun {job}",
        hosts=",".join(hosts),
        reason="jsrun started this process.",
    )


def _hosts(variables: Variables, process: Process) -> list[str]:
    """The job's hosts, each once. The file's first line is the launch node, so that host is tried last."""
    variables.text("LSB_DJOB_RANKFILE")
    lines = (process.rankfile or "").split()
    return list(filter(is_host, dict.fromkeys(lines[1:] + lines[:1])))
