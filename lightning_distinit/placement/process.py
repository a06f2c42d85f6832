"""Placing this process: discover the machine, plan for all its ranks, and apply this rank's share."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from lightning_distinit.placement import cpus, loader, memory, openmp
from lightning_distinit.placement.advice import advise
from lightning_distinit.placement.affinity import Affinity, check_affinity
from lightning_distinit.placement.discovery import discover
from lightning_distinit.placement.machine import Machine
from lightning_distinit.placement.planner import (
    CpuBinding,
    RankResources,
    explicit_cpus,
    loader_cpus,
    plan,
    thread_count,
)
from lightning_distinit.placement.quota import cpu_quota


@dataclass(frozen=True)
class Placed:
    cpus: frozenset[int]  #: What the process is really on.
    numa: tuple[int, ...] = ()  #: The nodes that its memory comes from, if it was placed.
    threads: int | None = None  #: The size for torch's thread pool. None leaves it alone.
    notices: tuple[str, ...] = ()  #: Equal on all ranks with the same trouble.


def place(affinity: Affinity, seats: Sequence[RankResources], index: int, *, launcher: str) -> Placed:
    """Bind this process, which has ``seats[index]``. Every rank of the machine passes the same seats.

    Only a wrong ``affinity`` raises. Any other trouble leaves the process where it is, with a notice.
    """
    choice = check_affinity(affinity)
    if choice is None or not all(seat.allowed for seat in seats):
        return Placed(cpus.current_cpus())
    if not isinstance(choice, str):
        explicit_cpus(seats, choice)
    try:
        return _place(choice, seats, index, launcher)
    except Exception as error:
        notice = (
            f"Could not bind ranks to their cores ({type(error).__name__}: {error}), so they stay where they "
            "were. Pass affinity=None to skip this step."
        )
        return Placed(cpus.current_cpus(), notices=(notice,))


def release(*, from_openmp: bool = True) -> None:
    """Undo the binding and the memory policy, so that ranks started from here inherit neither.

    ``from_openmp`` also frees a process that OpenMP, not we, has pinned to one core.
    """
    with suppress(OSError):
        if from_openmp or cpus.is_bound():
            cpus.unbind()
    with suppress(OSError):
        memory.reset()


def _place(
    choice: str | Sequence[Sequence[int]], seats: Sequence[RankResources], index: int, launcher: str
) -> Placed:
    allowed = frozenset().union(*(seat.allowed for seat in seats))
    machine = discover(allowed, {seat.gpu for seat in seats if seat.gpu})
    shares = plan(machine, seats, choice)
    threads = thread_count(machine, shares, index, cpu_quota())

    notices = []
    if variables := openmp.binding_variables():
        notices.append(
            f"With {' and '.join(variables)} set, OpenMP shrinks the main thread's mask to one core and pins "
            f"its own threads regardless of other ranks. Run `unset {' '.join(variables)}` before the job."
        )
    if isinstance(choice, str):
        notices += advise(machine, seats, shares, "" if _mpi_binding_is_off() else launcher)

    cpus.bind(shares[index].cpus)
    loader.open_to_workers(loader_cpus(machine, shares, index, seats[index].allowed))
    numa, trouble = _prefer_memory(machine, shares[index])
    return Placed(cpus.current_cpus(), numa, threads, (*notices, *trouble))


def _mpi_binding_is_off() -> bool:
    names = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
    return any(os.environ.get(name) == "none" for name in names)


def _prefer_memory(machine: Machine, share: CpuBinding) -> tuple[tuple[int, ...], list[str]]:
    everywhere = machine.nodes_of(machine.cpus)
    by_default = machine.nodes_of(share.cpus)
    try:
        # Preferring every node would gain nothing, and turn off the kernel's own balancing between them.
        nodes = () if len(everywhere) > 1 and share.numa == everywhere else share.numa
        usable = memory.usable_nodes()
        return memory.prefer(nodes) or tuple(node for node in by_default if node in usable) or usable, []
    except OSError as error:
        if by_default == share.numa:  # The kernel's default does the same.
            return by_default, []
        return by_default, [
            f"Could not prefer the memory next to each GPU ({error.strerror}), so pages come from the node "
            "that first touches them. In Docker, allow it with --cap-add SYS_NICE."
        ]
