"""The plan: a pure function from a machine and its ranks to each rank's CPUs and memory nodes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from lightning_distinit.errors import shorten
from lightning_distinit.placement.machine import Gpu, Machine
from lightning_distinit.placement.shares import Claim, as_bits, divide, fit_locally
from lightning_distinit.ranges import format_ranges

#: A claim on cores, the number of the GPU in whose name it is made, and the seat that gets the cores.
_Slot = tuple[Claim, int, int]
_NOBODY = -1


@dataclass(frozen=True)
class RankResources:
    """What a rank tells the others on its machine."""

    local_rank: int
    gpu: str | None  #: Its PCI id as sysfs writes it, "" if that is unknown, None for a CPU rank.
    allowed: frozenset[int]


@dataclass(frozen=True)
class CpuBinding:
    cpus: frozenset[int]
    numa: tuple[int, ...]


def plan(
    machine: Machine, seats: Sequence[RankResources], affinity: str | Sequence[Sequence[int]] = "exclusive"
) -> list[CpuBinding]:
    """Each seat's share. Every seat must allow some of the machine's CPUs, and no others."""
    if not isinstance(affinity, str):
        cpus = explicit_cpus(seats, affinity)
    elif affinity == "node" or _is_alone_anywhere(machine, seats):
        cpus = [_nearest(machine, seat) for seat in seats]
    else:
        cpus = _exclusive(machine, seats)
    return [
        CpuBinding(own, _memory_nodes(machine, machine.gpu(seat.gpu), own))
        for seat, own in zip(seats, cpus, strict=True)
    ]


def explicit_cpus(seats: Sequence[RankResources], sets: Sequence[Sequence[int]]) -> list[frozenset[int]]:
    """The user's CPUs for each seat. All seats are checked, so that all ranks stop with the same error."""
    needed = max(seat.local_rank for seat in seats) + 1
    if len(sets) < needed:
        raise ValueError(
            f"affinity lists CPUs for {len(sets)} of the {needed} ranks on this machine. Give one set for "
            "each local rank, or pass affinity='exclusive'."
        )
    for seat in seats:
        if outside := set(sets[seat.local_rank]) - seat.allowed:
            raise ValueError(
                f"affinity[{seat.local_rank}] names CPU {shorten(format_ranges(outside))}, but local rank "
                f"{seat.local_rank} is allowed only {format_ranges(seat.allowed)}. Choose among those, ask "
                "the scheduler for more, or pass affinity='exclusive'."
            )
    return [frozenset(sets[seat.local_rank]) for seat in seats]


def thread_count(machine: Machine, shares: Sequence[CpuBinding], index: int, quota: float | None) -> int:
    """A rank's physical cores, counting a shared one in part, within its part of a quota of CPU time."""
    users = Counter(core for share in shares for core in machine.cores_of(share.cpus))
    cores = math.floor(sum(Fraction(1, users[core]) for core in machine.cores_of(shares[index].cpus)))
    return max(1, cores if quota is None else min(cores, math.floor(quota / len(shares))))


def loader_cpus(
    machine: Machine, shares: Sequence[CpuBinding], index: int, allowed: frozenset[int]
) -> frozenset[int]:
    """A rank's own CPUs, and the allowed ones on cores where no other rank runs."""
    others = machine.cores_of(cpu for at, share in enumerate(shares) if at != index for cpu in share.cpus)
    return shares[index].cpus | allowed.difference(*(machine.layout[core].cpus for core in others))


def _nearest(machine: Machine, seat: RankResources) -> frozenset[int]:
    gpu = machine.gpu(seat.gpu)
    return seat.allowed & machine.local_cpus(gpu) or seat.allowed & machine.socket_cpus(gpu) or seat.allowed


def _is_alone_anywhere(machine: Machine, seats: Sequence[RankResources]) -> bool:
    """Whether a lone rank is equally near to all its CPUs, so that taking some away could only slow it."""
    return len(seats) == 1 and seats[0].allowed <= machine.local_cpus(machine.gpu(seats[0].gpu))


def _memory_nodes(machine: Machine, gpu: Gpu | None, cpus: frozenset[int]) -> tuple[int, ...]:
    """The GPU's node if the rank runs there, else wherever it runs: never a node without CPUs."""
    nodes = machine.nodes_of(cpus)
    return (gpu.numa,) if gpu and gpu.numa in nodes else nodes


def _exclusive(machine: Machine, seats: Sequence[RankResources]) -> list[frozenset[int]]:
    @cache
    def bits(cpus: frozenset[int]) -> int:
        return as_bits(machine.cores_of(cpus))

    @cache
    def claim(gpu: Gpu | None, allowed: frozenset[int]) -> Claim:
        cores = bits(allowed)
        return Claim(bits(machine.local_cpus(gpu)) & cores, bits(machine.socket_cpus(gpu)) & cores, cores)

    numbers: dict[str | None, int] = {gpu.pci: number for number, gpu in enumerate(machine.gpus)}
    slots: list[_Slot] = [
        (claim(machine.gpu(seat.gpu), seat.allowed), numbers.get(seat.gpu, -1), at)
        for at, seat in enumerate(seats)
    ]
    allowed = seats[0].allowed
    if all(seat.allowed == allowed and seat.gpu in numbers for seat in seats):
        fenced = machine.is_fenced(bits(allowed).bit_count())
        slots = _mind_idle_gpus(slots, [claim(gpu, allowed) for gpu in machine.gpus], fenced)

    # By place and GPU before rank, so that a GPU has the same cores in any job and any order of ranks.
    slots.sort(key=lambda slot: (slot[0].local & -slot[0].local, slot[1], slot[2]))
    ranks = Counter(number for _, number, _ in slots)
    shares = divide(machine.layout, [wanted._replace(ranks=ranks[number]) for wanted, number, _ in slots])
    cores = {at: share for (_, _, at), share in zip(slots, shares, strict=True)}
    return [
        seat.allowed.intersection(cpu for core in cores[at] for cpu in core.cpus)
        for at, seat in enumerate(seats)
    ]


def _mind_idle_gpus(slots: list[_Slot], by_gpu: Sequence[Claim], fenced: bool) -> list[_Slot]:
    """Adjust the slots of a job that uses only some of the GPUs next to its cores.

    If nothing fences it in, other jobs may be using the other GPUs. Each job then leaves those their parts of
    the local cores, and the rest of a shared socket to all. Otherwise all allowed cores are the job's own.
    """
    used = {number for _, number, _ in slots}
    if all(number in used for number, claim in enumerate(by_gpu) if claim.local):
        return slots
    padded = _with_idle_gpus(slots, by_gpu)
    if fenced or not fit_locally([claim for claim, _, _ in padded]):
        parts = Counter(claim.local for claim, _, _ in padded)
        return [(claim._replace(parts=parts[claim.local]), number, at) for claim, number, at in slots]
    shared = {claim.socket for claim, _, at in padded if at == _NOBODY}
    return [
        (claim._replace(socket=claim.local) if claim.socket in shared else claim, number, at)
        for claim, number, at in padded
    ]


def _with_idle_gpus(slots: Sequence[_Slot], by_gpu: Sequence[Claim]) -> list[_Slot]:
    """The slots, and one for each GPU that has local cores but no rank.

    A second rank on one GPU takes over the slot of an idle GPU with the same local cores, if there is one.
    """
    idle = {number for number, claim in enumerate(by_gpu) if claim.local} - {slot[1] for slot in slots}
    padded, seen = [], set()
    for claim, number, at in slots:
        if number in seen:
            peers = [peer for peer, other in enumerate(by_gpu) if other.local == claim.local]
            # Start opposite, since the next GPU is the likeliest to be another job's.
            start = (peers.index(number) + len(peers) // 2) % len(peers)
            number = next((peer for peer in peers[start:] + peers[:start] if peer in idle), number)
            idle.discard(number)
        else:
            seen.add(number)
        padded.append((claim, number, at))
    return padded + [(by_gpu[number], number, _NOBODY) for number in sorted(idle)]
