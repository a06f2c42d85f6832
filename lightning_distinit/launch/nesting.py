"""Finds the innermost launcher when a process has inherited the variables of several."""

from collections.abc import Sequence
from itertools import takewhile

from lightning_distinit.launch.process import Process
from lightning_distinit.launch.variables import Variables


def distance(process: Process, programs: Sequence[str]) -> int:
    """Count the ancestors between this process and the nearest of these programs, or all if none is one."""
    names = (ancestor.name for ancestor in process.ancestors)
    return len(list(takewhile(lambda name: not name.startswith(tuple(programs)), names)))


def is_from_outside_task(
    variables: Variables, process: Process, signature: Sequence[str], programs: Sequence[str]
) -> bool:
    """Whether a launcher ran before Slurm started this task, so that its variables are only inherited."""
    task = process.task
    if task is None:
        return False
    if task.pid != process.pid:
        between = takewhile(lambda ancestor: ancestor.pid != task.pid, process.ancestors)
        if any(name.startswith(tuple(programs)) for name in (task.name, *(a.name for a in between))):
            return False
    initial = Variables(task.environ)
    return all(initial.peek(name) == variables.peek(name) for name in signature)


def torchrun_is_on_submit_host(variables: Variables) -> bool:
    """Whether the variables are those of a one-node torchrun on the host that submitted this job.

    Such a torchrun can't have started this process. This test is for containers that hide the process tree.
    """
    address, submit_host, node = (
        (variables.peek(name) or "").partition(".")[0]
        for name in ("MASTER_ADDR", "SLURM_SUBMIT_HOST", "SLURMD_NODENAME")
    )
    is_one_node = variables.peek("GROUP_WORLD_SIZE") == "1" and variables.has("TORCHELASTIC_RUN_ID")
    return is_one_node and bool(address and node) and address == submit_host != node
