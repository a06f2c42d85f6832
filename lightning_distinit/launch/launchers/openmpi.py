"""Reads Open MPI's ``mpirun``, versions 4 and 5."""

import re

from lightning_distinit.launch.hostlist import HostList
from lightning_distinit.launch.process import Process
from lightning_distinit.launch.record import Launch
from lightning_distinit.launch.variables import Variables

NAME = "openmpi"
PROGRAMS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted")
SIGNATURE = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE")


def is_present(variables: Variables) -> bool:
    return variables.has("OMPI_COMM_WORLD_SIZE")


def own_variables(variables: Variables) -> tuple[str, ...]:
    return ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")


def read(variables: Variables, process: Process) -> Launch:
    rank, world_size = (
        variables.required("OMPI_COMM_WORLD_RANK"),
        variables.required("OMPI_COMM_WORLD_SIZE", 1),
    )
    variables.check_below("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    variables.check_below("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    variables.check_below("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE", or_equal=True)
    local_world_size = variables.number("OMPI_COMM_WORLD_LOCAL_SIZE", low=1)
    job = variables.text("PMIX_NAMESPACE") or ""
    if job and local_world_size == world_size:
        # Version 4's namespaces hold only 16 bits of chance; the node's server has a port of its own.
        job += variables.peek("PMIX_SERVER_URI2") or ""
    # OMPI_COMM_WORLD_NODE_RANK counts within a node. No variable gives the node's own number.
    return Launch(
        NAME,
        rank,
        world_size,
        local_rank=variables.number("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_world_size=local_world_size,
        job=job,
        hosts=_possible_hosts(variables),
        reason="Open MPI started this process.",
    )


def _possible_hosts(variables: Variables) -> str:
    """The job's hosts, in which to search for rank 0 if Open MPI 4 has no PMIx library that we can load."""
    # "login,node[2:1-3,7]@0(5)" stands for login and node[01-03,07].
    daemons = re.sub(
        r"\[([0-9]):([0-9,-]+)\]",
        lambda match: "[" + re.sub(r"[0-9]+", lambda n: n[0].zfill(int(match[1])), match[2]) + "]",
        (variables.peek("OMPI_MCA_orte_node_regex") or "").partition("@")[0],
    )
    for hosts in (daemons, variables.peek("SLURM_JOB_NODELIST") or ""):
        try:
            if HostList(hosts).size:
                return hosts
        except ValueError:
            continue
    return ""
