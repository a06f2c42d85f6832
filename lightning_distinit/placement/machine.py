"""A machine's cores, caches, NUMA nodes and GPUs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


@dataclass(frozen=True)
class Gpu:
    """A GPU's PCI id, its NUMA node and the CPUs next to it."""

    pci: str
    numa: int  #: -1 when it is equally near to every CPU.
    cpus: frozenset[int]


class Core(NamedTuple):
    """A physical core and where it sits. Sorting cores puts neighbours next to each other."""

    package: int
    node: int
    l3: int
    cpus: tuple[int, ...]
    kind: tuple[bool, int]  #: Equal for cores of one design. Faster kinds sort first.


@dataclass(frozen=True)
class Machine:
    """A machine's topology. Each CPU is in one core, one package, one node and at most one L3 cache."""

    cores: tuple[frozenset[int], ...]
    packages: tuple[frozenset[int], ...]
    numa: Mapping[int, frozenset[int]]  #: A memory-only node has no CPUs.
    l3: tuple[frozenset[int], ...] = ()
    gpus: tuple[Gpu, ...] = ()
    distances: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    efficiency: frozenset[int] = frozenset()  #: The slower CPUs of a hybrid processor.
    name: str = ""
    source: str = ""

    @cached_property
    def cpus(self) -> frozenset[int]:
        return frozenset().union(*self.cores)

    @cached_property
    def layout(self) -> tuple[Core, ...]:
        """The cores, sorted by package, node and cache."""
        package = _key_by_cpu(enumerate(self.packages))
        node = _key_by_cpu(self.numa.items())
        l3 = _key_by_cpu(enumerate(sorted(filter(None, self.l3), key=min)))
        cores = []
        for core in self.cores:
            cpus = tuple(sorted(core))
            first = cpus[0]
            kind = (first in self.efficiency, -len(cpus))
            cores.append(Core(package[first], node[first], l3.get(first, -1), cpus, kind))
        return tuple(sorted(cores))

    @cached_property
    def _positions(self) -> dict[int, int]:
        return _key_by_cpu(enumerate(core.cpus for core in self.layout))

    def cores_of(self, cpus: Iterable[int]) -> set[int]:
        """The positions in ``layout`` of the cores that hold these CPUs."""
        return set(map(self._positions.__getitem__, cpus))

    def nodes_of(self, cpus: frozenset[int]) -> tuple[int, ...]:
        return tuple(sorted(node for node, members in self.numa.items() if not members.isdisjoint(cpus)))

    def is_dedicated_cpuset(self, allowed_cores: int) -> bool:
        """Whether so few allowed cores mean the job's own cpuset, not a node with a few cores reserved."""
        return allowed_cores <= len(self.cores) * 3 / 4

    def gpu(self, pci: str | None) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.pci == pci), None)

    def local_cpus(self, gpu: Gpu | None) -> frozenset[int]:
        """The CPUs next to a GPU, or all CPUs if there is no GPU or its NUMA node is unknown."""
        if gpu is None or gpu.numa < 0:
            return self.cpus
        return gpu.cpus or self.numa.get(gpu.numa) or self._nearest_cpus(gpu.numa)

    def socket_cpus(self, gpu: Gpu | None) -> frozenset[int]:
        local = self.local_cpus(gpu)
        return frozenset().union(*(package for package in self.packages if not package.isdisjoint(local)))

    def _nearest_cpus(self, node: int) -> frozenset[int]:
        row = zip(sorted(self.numa), self.distances.get(node, ()), strict=False)
        distances = {other: distance for other, distance in row if self.numa[other]}
        least = min(distances.values(), default=0)
        nearest = (self.numa[other] for other, distance in distances.items() if distance == least)
        return frozenset().union(*nearest) or self.cpus


def _key_by_cpu(groups: Iterable[tuple[int, Iterable[int]]]) -> dict[int, int]:
    return {cpu: key for key, cpus in groups for cpu in cpus}
