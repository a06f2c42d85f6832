"""Divides a machine's cores among ranks, preferring local cores, then the GPU's socket, then any.

Sets of cores are integers, with a bit for each position in ``Machine.layout``.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import cycle
from operator import or_
from typing import NamedTuple

from lightning_distinit.placement.allocator import CoreAllocator, into_pools
from lightning_distinit.placement.machine import Core
from lightning_distinit.placement.packing import pack


class CoreRequest(NamedTuple):
    """The cores that a rank may use, in three tiers. Each tier contains the one before it."""

    local: int
    socket: int
    allowed: int
    parts: int = 0  #: If not 0, the rank is guaranteed its local cores divided by this number.
    ranks_on_gpu: int = 1  #: A rank that has its GPU to itself gets a leftover core first.

    @property
    def tiers(self) -> tuple[int, int, int]:
        return self.local, self.socket, self.allowed

    def without(self, cores: int) -> "CoreRequest":
        local, socket, allowed = (tier & ~cores for tier in self.tiers)
        return self._replace(local=local, socket=socket, allowed=allowed)


def as_bits(positions: Iterable[int]) -> int:
    return sum(1 << position for position in positions)


def divide(layout: Sequence[Core], requests: Sequence[CoreRequest]) -> list[list[Core]]:
    """Return the cores for each request.

    Ranks that outnumber their allowed cores each keep all of them. The kernel then gives each rank the same
    time, whereas two ranks pinned to one core would hold back a third that has its own.
    """
    ranks = dict(enumerate(requests))
    sharing = _oversubscribed({rank: request.allowed for rank, request in ranks.items()})
    divided = [
        _members(layout, request.allowed) if rank in sharing else [] for rank, request in ranks.items()
    ]

    taken = _union(ranks[rank].allowed for rank in sharing)
    others = {rank: request.without(taken) for rank, request in ranks.items() if rank not in sharing}
    for rank, core in _exclusive(layout, others):
        divided[rank].append(core)
    return divided


def fit_locally(requests: Sequence[CoreRequest]) -> bool:
    """Whether every request can have a local core of its own."""
    return not _oversubscribed({rank: request.local for rank, request in enumerate(requests)})


def _exclusive(layout: Sequence[Core], requests: Mapping[int, CoreRequest]) -> Iterator[tuple[int, Core]]:
    """Decide how many cores each rank gets, then from which pools, and then which cores."""
    usable, short = _usable_cores(requests)
    tiers = [{rank: requests[rank].tiers[tier] & usable[rank] for rank in requests} for tier in range(3)]
    kinds = _kinds(layout)
    pools = into_pools(_union(usable.values()), [*kinds, *(cut for tier in tiers for cut in tier.values())])

    # Every rank gets one core first, which counts towards its total for that kind of core.
    first, one_each = CoreAllocator(pools), dict.fromkeys(requests, 1)
    for tier in tiers:
        for faster in range(1, len(kinds) + 1):
            first.fill({rank: cores & _union(kinds[:faster]) for rank, cores in tier.items()}, one_each)

    totals = Counter(one_each)
    for kind in kinds:
        own = [pool for pool in pools if pool & kind]
        started = Counter(rank for pool in own for rank in first.holders[pool])
        totals -= started
        floors = {
            rank: (request.local & kind).bit_count() // request.parts if request.parts else 0
            for rank, request in requests.items()
        }
        # A leftover core goes to the rank with the fewest cores of other kinds, then to a local rank.
        order = {rank: (totals[rank], rank in short, requests[rank].ranks_on_gpu) for rank in requests}
        counts = _fair_counts(own, usable, started, floors, order)
        totals += counts
        allocator = CoreAllocator(own)
        for tier in tiers:
            allocator.fill(tier, counts)
        for pool, holders in allocator.holders.items():
            yield from pack(_members(layout, pool), sorted(holders.items()))


def _usable_cores(requests: Mapping[int, CoreRequest]) -> tuple[dict[int, int], set[int]]:
    """The cores that each rank competes for, and the ranks that are short of local ones.

    A rank competes for its local cores and for those on its socket that are local to no other rank. Ranks
    that outnumber their local cores compete for the whole socket, or else for all cores. Every rank on that
    socket can then compete for those cores too, so that a remote rank never gets more than a local one.
    """
    usable = {rank: request.local for rank, request in requests.items()}
    short: set[int] = set()
    # When masks differ this can take over two rounds, as a rank that widens its set can displace another.
    for tier in cycle((1, 2)):
        if not (contending := _oversubscribed(usable)):
            break
        short |= contending
        usable.update({rank: usable[rank] | requests[rank].tiers[tier] for rank in contending})
    local_sets = {request.local for request in requests.values()}
    # Other ranks' local cores are off limits, unless their set contains this one, as on NUMA node -1.
    foreign = {own: _union(other for other in local_sets if own & ~other) for own in local_sets}
    opened = _union(usable[rank] for rank in short)
    for rank, request in requests.items():
        usable[rank] |= request.socket & (opened | ~foreign[request.local])
    return usable, short


def _fair_counts(
    pools: Sequence[int],
    usable: Mapping[int, int],
    started: Counter[int],
    floors: Mapping[int, int],
    order: Mapping[int, tuple[int, ...]],
) -> Counter[int]:
    """Even out the ranks' counts of one kind of core. Floors are met first, and ``order`` breaks ties."""
    allocator = CoreAllocator(pools)
    allocator.fill(usable, started)
    allocator.fill(usable, priority=lambda rank, count: (count >= floors[rank], count, *order[rank]))
    return allocator.counts


def _oversubscribed(usable: Mapping[int, int]) -> set[int]:
    """The ranks that, with those they compete against, outnumber the cores that they can use."""
    allocator = CoreAllocator(into_pools(_union(usable.values()), usable.values()))
    return allocator.fill(usable, dict.fromkeys(usable, 1))


def _kinds(layout: Sequence[Core]) -> list[int]:
    kinds = sorted({core.kind for core in layout})
    return [as_bits(at for at, core in enumerate(layout) if core.kind == kind) for kind in kinds]


def _members(layout: Sequence[Core], cores: int) -> list[Core]:
    return [core for core, bit in zip(layout, f"{cores:b}"[::-1], strict=False) if bit == "1"]


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)
