"""Groups identical nodes, so that a report draws each placement only once."""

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
class NodeGroup:
    """Nodes that have the same hardware and the same CPU bindings."""

    nodes: Sequence[Sequence[Record]]
    machine: Machine
    ranks: Sequence[RankResources]
    bindings: Sequence[CpuBinding]

    @property
    def records(self) -> list[Record]:
        return [record for node in self.nodes for record in node]


def group_nodes(records: Sequence[Record]) -> list[NodeGroup]:
    """The groups, largest first. Nodes whose ranks were not bound are left out."""
    alike: dict[object, list[list[Record]]] = {}
    for node in machines(record for record in records if record.cpus):
        node.sort(key=lambda record: (record.node_rank or 0, record.local_rank or 0))
        places = tuple((record.gpu_pci, record.allowed, record.cpus, tuple(record.numa)) for record in node)
        alike.setdefault((node[0].machine, places), []).append(node)
    groups = []
    for nodes in sorted(alike.values(), key=len, reverse=True):
        node = nodes[0]
        with suppress(ValueError):  # The node sent no machine file that this release can read.
            machine = from_json(node[0].machine)
            ranks = [
                RankResources(at, r.gpu_pci, parse_ranges(r.allowed, "CPUs")) for at, r in enumerate(node)
            ]
            bindings = [CpuBinding(parse_ranges(r.cpus, "CPUs") & machine.cpus, tuple(r.numa)) for r in node]
            groups.append(NodeGroup(nodes, machine, ranks, bindings))
    return groups
