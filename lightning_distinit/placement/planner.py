"""Plans each rank's CPUs and memory nodes, as a pure function of the machine and its ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from lightning_distinit.errors import shorten
from lightning_distinit.placement.machine import Gpu, Machine
from lightning_distinit.placement.partition import CoreRequest, as_bits, divide, fit_locally
from lightning_distinit.ranges import format_ranges

#: A request for cores, the number of the GPU that it is for, and the index of the rank that gets them.
_Slot = tuple[CoreRequest, int, int]
_NO_RANK = -1


@dataclass(frozen=True)
class RankResources:
    """A rank's GPU and allowed CPUs, which it reports to the other ranks on its machine."""

    local_rank: int
    gpu: str | None  #: Its PCI id as sysfs writes it, "" if that is unknown, None for a CPU rank.
    allowed: frozenset[int]


@dataclass(frozen=True)
class CpuBinding:
    """The CPUs that a rank runs on, and the NUMA nodes whose memory it prefers."""

    cpus: frozenset[int]
    numa: tuple[int, ...]


def plan(
    machine: Machine, ranks: Sequence[RankResources], affinity: str | Sequence[Sequence[int]] = "exclusive"
) -> list[CpuBinding]:
    """Each rank's binding. Every rank's allowed CPUs must be a non-empty subset of the machine's."""
    if not isinstance(affinity, str):
        cpus = explicit_cpus(ranks, affinity)
    elif affinity == "node" or _is_lone_and_all_local(machine, ranks):
        cpus = [_nearest(machine, rank) for rank in ranks]
    else:
        cpus = _exclusive(machine, ranks)
    return [
        CpuBinding(own, _memory_nodes(machine, machine.gpu(rank.gpu), own))
        for rank, own in zip(ranks, cpus, strict=True)
    ]


def explicit_cpus(ranks: Sequence[RankResources], sets: Sequence[Sequence[int]]) -> list[frozenset[int]]:
    """The user's CPUs for each rank. All entries are checked, so that all ranks raise the same error."""
    needed = max(rank.local_rank for rank in ranks) + 1
    if len(sets) < needed:
        raise ValueError(
            f"affinity lists CPUs for {len(sets)} of the {needed} ranks on this machine. Give one set for "
            "each local rank, or pass affinity='exclusive'."
        )
    for rank in ranks:
        if outside := set(sets[rank.local_rank]) - rank.allowed:
            raise ValueError(
                f"affinity[{rank.local_rank}] names CPU {shorten(format_ranges(outside))}, but local rank "
                f"{rank.local_rank} is allowed only {format_ranges(rank.allowed)}. Choose among those, ask "
                "the scheduler for more, or pass affinity='exclusive'."
            )
    return [frozenset(sets[rank.local_rank]) for rank in ranks]


def thread_count(machine: Machine, bindings: Sequence[CpuBinding], index: int, quota: float | None) -> int:
    """One thread per physical core, with shared cores and any CPU quota divided among the ranks."""
    users = Counter(core for binding in bindings for core in machine.cores_of(binding.cpus))
    cores = math.floor(sum(Fraction(1, users[core]) for core in machine.cores_of(bindings[index].cpus)))
    return max(1, cores if quota is None else min(cores, math.floor(quota / len(bindings))))


def loader_cpus(
    machine: Machine, bindings: Sequence[CpuBinding], index: int, allowed: frozenset[int]
) -> frozenset[int]:
    """The CPUs for a rank's loader workers: its own, and the allowed ones on cores with no other rank."""
    others = machine.cores_of(cpu for at, other in enumerate(bindings) if at != index for cpu in other.cpus)
    return bindings[index].cpus | allowed.difference(*(machine.layout[core].cpus for core in others))


def _nearest(machine: Machine, rank: RankResources) -> frozenset[int]:
    gpu = machine.gpu(rank.gpu)
    return rank.allowed & machine.local_cpus(gpu) or rank.allowed & machine.socket_cpus(gpu) or rank.allowed


def _is_lone_and_all_local(machine: Machine, ranks: Sequence[RankResources]) -> bool:
    """Whether there is one rank and all its CPUs are local, so that narrowing it could only slow it."""
    return len(ranks) == 1 and ranks[0].allowed <= machine.local_cpus(machine.gpu(ranks[0].gpu))


def _memory_nodes(machine: Machine, gpu: Gpu | None, cpus: frozenset[int]) -> tuple[int, ...]:
    """The nodes of the rank's CPUs. If some of those are on its GPU's socket, only theirs."""
    return machine.nodes_of(cpus & machine.socket_cpus(gpu) or cpus)


def _exclusive(machine: Machine, ranks: Sequence[RankResources]) -> list[frozenset[int]]:
    @cache
    def bits(cpus: frozenset[int]) -> int:
        return as_bits(machine.cores_of(cpus))

    @cache
    def request(gpu: Gpu | None, allowed: frozenset[int]) -> CoreRequest:
        mask = bits(allowed)
        return CoreRequest(bits(machine.local_cpus(gpu)) & mask, bits(machine.socket_cpus(gpu)) & mask, mask)

    numbers: dict[str | None, int] = {gpu.pci: number for number, gpu in enumerate(machine.gpus)}
    slots: list[_Slot] = [
        (request(machine.gpu(rank.gpu), rank.allowed), numbers.get(rank.gpu, -1), at)
        for at, rank in enumerate(ranks)
    ]
    allowed = ranks[0].allowed
    if all(rank.allowed == allowed and rank.gpu in numbers for rank in ranks):
        dedicated = machine.is_dedicated_cpuset(bits(allowed).bit_count())
        slots = _reserve_for_idle(slots, [request(gpu, allowed) for gpu in machine.gpus], dedicated)

    # Sort by location and GPU before rank, so that a GPU gets the same cores whichever rank uses it.
    slots.sort(key=lambda slot: (slot[0].local & -slot[0].local, slot[1], slot[2]))
    per_gpu = Counter(number for _, number, _ in slots)
    requests = [wanted._replace(ranks_on_gpu=per_gpu[number]) for wanted, number, _ in slots]
    cores = {at: own for (_, _, at), own in zip(slots, divide(machine.layout, requests), strict=True)}
    return [
        rank.allowed.intersection(cpu for core in cores[at] for cpu in core.cpus)
        for at, rank in enumerate(ranks)
    ]


def _reserve_for_idle(slots: list[_Slot], by_gpu: Sequence[CoreRequest], dedicated: bool) -> list[_Slot]:
    """Adjust the slots of a job that uses only some of the GPUs next to its cores.

    A job with its own cpuset may use all of it. Any other job may share the node, so it leaves each idle GPU
    its part of the local cores, and takes no other cores on a socket that has an idle GPU.
    """
    used = {number for _, number, _ in slots}
    if all(number in used for number, request in enumerate(by_gpu) if request.local):
        return slots
    padded = _with_idle_gpus(slots, by_gpu)
    if dedicated or not fit_locally([request for request, _, _ in padded]):
        parts = Counter(request.local for request, _, _ in padded)
        return [(request._replace(parts=parts[request.local]), number, at) for request, number, at in slots]
    shared = {request.socket for request, _, at in padded if at == _NO_RANK}
    return [
        (request._replace(socket=request.local) if request.socket in shared else request, number, at)
        for request, number, at in padded
    ]


def _with_idle_gpus(slots: Sequence[_Slot], by_gpu: Sequence[CoreRequest]) -> list[_Slot]:
    """The slots, and one for each GPU that has local cores but no rank.

    A second rank on one GPU takes over the slot of an idle GPU with the same local cores, if there is one.
    """
    idle = {number for number, request in enumerate(by_gpu) if request.local} - {slot[1] for slot in slots}
    padded, seen = [], set()
    for request, number, at in slots:
        if number in seen:
            peers = [peer for peer, other in enumerate(by_gpu) if other.local == request.local]
            # Search from the opposite GPU, since the adjacent one is the likeliest to be another job's.
            start = (peers.index(number) + len(peers) // 2) % len(peers)
            number = next((peer for peer in peers[start:] + peers[:start] if peer in idle), number)
            idle.discard(number)
        else:
            seen.add(number)
        padded.append((request, number, at))
    return padded + [(by_gpu[number], number, _NO_RANK) for number in sorted(idle)]
