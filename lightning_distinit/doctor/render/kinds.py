"""Sorts nodes into kinds: those with the same hardware, and their ranks in the same places."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.wording import machines
from lightning_distinit.placement.machine import Machine
from lightning_distinit.placement.machine_file import from_json
from lightning_distinit.placement.planner import CpuBinding, RankResources
from lightning_distinit.ranges import parse_ranges


@dataclass(frozen=True)
class Kind:
    nodes: Sequence[Sequence[Record]]
    machine: Machine
    seats: Sequence[RankResources]
    shares: Sequence[CpuBinding]

    @property
    def records(self) -> list[Record]:
        return [record for node in self.nodes for record in node]


def kinds_of(records: Sequence[Record]) -> list[Kind]:
    """The commonest first. Nodes whose ranks were not placed are left out."""
    alike: dict[object, list[list[Record]]] = {}
    for node in machines(record for record in records if record.cpus):
        node.sort(key=lambda record: (record.node_rank or 0, record.local_rank or 0))
        places = tuple((record.gpu_pci, record.allowed, record.cpus, tuple(record.numa)) for record in node)
        alike.setdefault((node[0].machine, places), []).append(node)
    kinds = []
    for nodes in sorted(alike.values(), key=len, reverse=True):
        node = nodes[0]
        with suppress(ValueError):  # No machine file came from there, or one that this release can't read.
            machine = from_json(node[0].machine)
            seats = [
                RankResources(at, r.gpu_pci, parse_ranges(r.allowed, "CPUs")) for at, r in enumerate(node)
            ]
            shares = [CpuBinding(parse_ranges(r.cpus, "CPUs") & machine.cpus, tuple(r.numa)) for r in node]
            kinds.append(Kind(nodes, machine, seats, shares))
    return kinds
