"""Picks each rank's cores, given how many it gets, so that they span few sockets, nodes and caches."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from lightning_distinit.placement.machine import Core

_LEVELS = 3  # The first fields of a Core: package, node and L3.

Demand = tuple[int, int]  #: A rank and a number of cores.


def pack(cores: Sequence[Core], demands: Sequence[Demand], level: int = 0) -> Iterator[tuple[int, Core]]:
    """Pair each of the sorted ``cores`` with a rank. The demands add up to the number of cores."""
    if level == _LEVELS or len(demands) == 1:
        yield from zip((rank for rank, count in demands for _ in range(count)), cores, strict=True)
        return
    bins = [list(members) for _, members in groupby(cores, key=lambda core: core[level])]
    waiting = list(demands)
    while waiting:
        # Every group of ranks that fills some bins exactly saves one cut through a bin, so find the
        # smallest such group, and cut inside it only.
        bin_sizes, demand_sizes = [len(members) for members in bins], [count for _, count in waiting]
        bin_sums, demand_sums = _subset_sums(bin_sizes), _subset_sums(demand_sizes)
        common = bin_sums[0] & demand_sums[0] & ~1
        total = (common & -common).bit_length() - 1
        group = [waiting.pop(at) for at in _subset(demand_sizes, demand_sums, total)]
        for members in reversed([bins.pop(at) for at in _subset(bin_sizes, bin_sums, total)]):
            yield from pack(members, _cut(group, len(members)), level + 1)


def _subset_sums(sizes: Sequence[int]) -> list[int]:
    """Entry ``i`` has bit ``n`` set when some of ``sizes[i:]`` add up to ``n``."""
    sums = [1]
    for size in reversed(sizes):
        sums.append(sums[-1] | sums[-1] << size)
    return sums[::-1]


def _subset(sizes: Sequence[int], sums: Sequence[int], total: int) -> list[int]:
    """The positions of the earliest sizes that add up to ``total``, last first."""
    chosen = []
    for at, size in enumerate(sizes):
        if size <= total and sums[at + 1] >> (total - size) & 1:
            chosen.append(at)
            total -= size
    return chosen[::-1]


def _cut(stack: list[Demand], room: int) -> list[Demand]:
    """Pop demands for ``room`` cores off the stack, and push back the part that doesn't fit."""
    taken = []
    while room:
        rank, count = stack.pop()
        if count > room:
            stack.append((rank, count - room))
        taken.append((rank, min(count, room)))
        room -= taken[-1][1]
    return taken
