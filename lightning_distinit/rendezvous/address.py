"""Fills in the address and port that a launcher's variables leave open."""

import os
import socket
import sys
from dataclasses import replace
from importlib.util import find_spec

from lightning_distinit.errors import LaunchError
from lightning_distinit.launch import Launch
from lightning_distinit.launch.ports import port_for_name
from lightning_distinit.launch.process import read_ancestors, read_proc
from lightning_distinit.launch.record import LOOPBACK
from lightning_distinit.rendezvous import pmi, pmix

_FIX = "Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port, on every rank."
#: By launcher and job: the names of rank 0's host, and the job's name. A launcher can be asked only once.
Answers = dict[tuple[str, str], tuple[list[str], str]]


def complete(launch: Launch, timeout: float, answers: Answers) -> Launch:
    """Afterwards the launch has a port, and an address or hosts to search."""
    if launch.main_port and (launch.main_address or launch.job.startswith("slurm")):
        return launch
    if launch.num_nodes == 1 and (launch.job or launch.main_port or launch.world_size == 1):
        names, job = [_own_name()], launch.job
    elif launch.job and launch.main_address:
        names, job = [], launch.job
    else:
        if (key := (launch.launcher, launch.job)) not in answers:
            answers[key] = _ask_launcher(launch, timeout)
        names, job = answers[key]
    if launch.main_address is None and names:
        launch = replace(launch, main_address=names[0], hosts=",".join(names[1:]))
    return replace(launch, job=job, main_port=launch.main_port or port_for_name(job))


def free_port() -> int:
    """For ranks that this process starts, and so can tell."""
    with socket.create_server(("", 0)) as listener:
        return int(listener.getsockname()[1])


def _ask_launcher(launch: Launch, timeout: float) -> tuple[list[str], str]:
    try:
        if launch.launcher in ("hydra", "flux"):
            answer = _ask_mpi4py(launch) or pmi.ask(launch.rank, timeout, is_hydra=launch.launcher == "hydra")
        elif launch.launcher == "mvapich" and (told := _ask_mpi4py(launch)):
            answer = told
        elif launch.launcher == "openmpi" and launch.job:
            answer = _ask_open_mpi(launch)
        else:
            raise OSError("the launcher doesn't say")
    except (OSError, KeyError) as error:
        unset = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
        problem = f"{' and '.join(unset)} {'is' if len(unset) == 1 else 'are'} not set"
        raise LaunchError(f"{problem}, and rank 0 can't be found without ({error}). {_FIX}") from None
    return answer


def _ask_open_mpi(launch: Launch) -> tuple[list[str], str]:
    if answer := _ask_mpi4py(launch):
        return answer[0], launch.job
    # Ranks rise within a node, so where the two numbers are equal, rank 0 is on this one.
    known = [socket.gethostname()] if launch.rank == launch.local_rank else []
    can_do_without = bool(known or launch.hosts)
    # Version 4 lets a rank start MPI only if that is its first use of PMIx, and mpi4py may yet want to.
    if can_do_without and "OMPI_MCA_orte_hnp_uri" in os.environ and find_spec("mpi4py"):
        return known, launch.job
    maps = (line for ancestor in read_ancestors() for line in read_proc(ancestor.pid, "maps").splitlines())
    try:
        return [pmix.ask(line.split(maxsplit=5)[-1] for line in maps)], launch.job
    except OSError:
        if can_do_without:
            return known, launch.job
        raise


def _ask_mpi4py(launch: Launch) -> tuple[list[str], str] | None:
    """Once MPI runs in this process, the connection to the launcher is MPI's, and we must go through it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    if mpi.COMM_WORLD.Get_size() != launch.world_size:  # Built for another MPI.
        return None
    host, pid = mpi.COMM_WORLD.bcast((socket.gethostname(), os.getpid()), root=0)
    return [host], f"mpi {pid}@{host}"


def _own_name() -> str:
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return LOOPBACK
    return socket.gethostname()
