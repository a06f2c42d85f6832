"""Reads a Slurm step. It uses the step's variables, because the job's describe only the allocation."""

import re
from itertools import islice

from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.ports import port_for_step
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "slurm"

_FIRST_RESERVED_STEP = 0xFFFF_FFF0  # From here on: salloc's shell, the batch script, ssh sessions.
_MOST_HOSTS = 65_536
_COUNT = re.compile(r"([1-9][0-9]{0,8})(?:\(x([1-9][0-9]{0,17})\))?")


def why_no_ranks(variables: Variables, process: Process) -> str | None:
    """Why this process isn't one of several tasks that ``srun`` started; ``None`` if it is."""
    task = process.task
    if task and (task.name == "slurm_script" or task.parent_title.endswith(".batch]")):
        return "This is a batch script, not a step that srun started."
    is_negative = re.fullmatch(r"-[0-9]{1,2}", variables.text("SLURM_STEP_ID") or "")  # Newer Slurm's way.
    step = _FIRST_RESERVED_STEP if is_negative else variables.number("SLURM_STEP_ID")
    if step is None:
        if variables.number("SLURM_PROCID"):  # A batch script has 0.
            raise variables.error(
                "SLURM_PROCID",
                "belongs to a step, but SLURM_STEP_ID is not set",
                "Pass all SLURM_ variables on to the process, or set DISTINIT_LAUNCHER=none to run alone.",
            )
        if variables.text("SLURM_JOB_ID"):
            return "This is a Slurm allocation, but not a step that srun started."
        return "No launcher's variables are set."
    if step >= _FIRST_RESERVED_STEP:
        return "This is an allocation's own shell, not a step that srun started."
    if variables.required("SLURM_STEP_NUM_TASKS", low=1) == 1:
        return "This Slurm step has one task."
    if _is_under_pty_shell(variables, process):
        return "This was started from an srun --pty shell, which only one task has."
    return None


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = variables.required("SLURM_PROCID"), variables.required("SLURM_STEP_NUM_TASKS", low=1)
    variables.check_below("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    variables.check_below("SLURM_NODEID", "SLURM_STEP_NUM_NODES")
    local_rank, node_rank = variables.required("SLURM_LOCALID"), variables.required("SLURM_NODEID")
    counts = _tasks_per_node(variables)
    local_world_size = _local_world_size(variables, counts, node_rank)
    if local_world_size is not None and local_rank >= local_world_size:
        raise variables.error("SLURM_LOCALID", f"is not below this node's {local_world_size} tasks")
    job_id = variables.required("SLURM_JOB_ID")
    step_id = variables.required("SLURM_STEP_ID")
    hosts = _host_list(variables, "SLURM_STEP_NODELIST")
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=local_rank,
        local_world_size=local_world_size,
        node_rank=node_rank,
        num_nodes=variables.number("SLURM_STEP_NUM_NODES", low=1) or hosts.size or None,
        main_address=_host_of_rank_0(variables, process, hosts),
        main_port=port_for_step(job_id, step_id),
        most_ranks_per_node=max((tasks for tasks, _ in counts), default=None),
        job=f"slurm {job_id}.{step_id}",
        hosts=variables.peek("SLURM_STEP_NODELIST") or "",
        reason="srun started this process.",
    )


def _is_under_pty_shell(variables: Variables, process: Process) -> bool:
    """Whether this runs in an ``srun --pty`` shell. Only task 0 has one: the others exit without input."""
    task = process.task
    if not (task and task.reads_terminal and task.pid != process.pid and variables.text("SLURM_PTY_PORT")):
        return False
    if "," in (variables.peek("SLURM_GTIDS") or ""):
        return not task.has_identical_sibling
    # With no other task on this node to look at, go by whether the task is a shell with a script to run.
    program, *arguments = task.command or [""]
    has_script = any(argument == "-c" or not argument.startswith("-") for argument in arguments)
    return not (has_script and program.endswith("sh"))


def _tasks_per_node(variables: Variables) -> list[tuple[int, int]]:
    """``2(x3),1`` as pairs of tasks and how many nodes in a row have that many."""
    text = variables.text("SLURM_STEP_TASKS_PER_NODE")
    counts = []
    for entry in text.split(",") if text else ():
        match = _COUNT.fullmatch(entry)
        if not match:
            raise variables.error("SLURM_STEP_TASKS_PER_NODE", "is not a list of counts such as 2(x3),1")
        counts.append((int(match[1]), int(match[2] or 1)))
    return counts


def _local_world_size(variables: Variables, counts: list[tuple[int, int]], node_rank: int) -> int | None:
    # A heterogeneous step sorts its counts by host name but numbers its nodes by component. The ranks on
    # this node tell which of the counts is ours.
    local_ranks = (variables.text("SLURM_GTIDS") or "").split(",")
    if variables.peek("SLURM_PROCID") in local_ranks and len(local_ranks) in dict(counts):
        return len(local_ranks)
    for tasks, nodes in counts:
        if node_rank < nodes:
            return tasks
        node_rank -= nodes
    if counts:
        raise variables.error("SLURM_NODEID", "is beyond the nodes in SLURM_STEP_TASKS_PER_NODE")
    return None


def _host_list(variables: Variables, name: str) -> HostList:
    try:
        return HostList(variables.text(name) or "")
    except ValueError as error:
        if variables.has("MASTER_ADDR"):
            return HostList("")
        fix = "Leave it as srun set it, or set MASTER_ADDR to rank 0's host."
        raise variables.error(name, f"is not a host list: {error}", fix) from None


def _host_of_rank_0(variables: Variables, process: Process, hosts: HostList) -> str | None:
    if hosts.size > 1 and (variables.peek("SLURM_DISTRIBUTION") or "").startswith("arbitrary"):
        variables.text("SLURM_DISTRIBUTION")
        variables.text("SLURM_HOSTFILE")
        return _first_in_hostfile(process.hostfile or "", hosts)
    components = variables.number("SLURM_HET_SIZE") or 0
    for component in range(min(components, 128)):
        for name in (f"SLURM_JOB_NODELIST_{word}_GROUP_{component}" for word in ("HET", "PACK")):
            members = set(islice(_host_list(variables, name), _MOST_HOSTS))
            if members and (first := next((h for h in islice(hosts, _MOST_HOSTS) if h in members), None)):
                return first
    if components:
        return next(iter(hosts), None)
    # Since Slurm 26.05, a topology plugin can give rank 0 to any node. Each node knows only its own ranks.
    local_ranks, node_rank = variables.peek("SLURM_GTIDS"), variables.required("SLURM_NODEID")
    if local_ranks and "0" in local_ranks.split(",") and node_rank < _MOST_HOSTS:
        return next(islice(hosts, node_rank, None), None)
    return None if local_ranks and node_rank == 0 else next(iter(hosts), None)


def _first_in_hostfile(text: str, hosts: HostList) -> str | None:
    """Lines hold host lists, ``host*count`` and comments. A file about other hosts isn't this step's."""
    entries = (re.split(r"[#*]", line)[0].strip() for line in text.splitlines())
    try:
        first = next(iter(HostList(next(filter(None, entries), ""))), None)
    except ValueError:
        return None
    return first if first and first in islice(hosts, _MOST_HOSTS) else None
