"""Dividing cores among ranks that each have near, farther and last-resort ones.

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


class Claim(NamedTuple):
    """The cores that a rank may use. Each set holds the one before it."""

    local: int
    socket: int
    allowed: int
    #: Ranks from elsewhere leave it at least one part in this many of its local cores. 0 promises nothing.
    parts: int = 0
    #: The ranks on its GPU. A rank that has its GPU to itself gets an odd core first.
    ranks: int = 1

    @property
    def tiers(self) -> tuple[int, int, int]:
        return self.local, self.socket, self.allowed

    def without(self, cores: int) -> "Claim":
        local, socket, allowed = (tier & ~cores for tier in self.tiers)
        return self._replace(local=local, socket=socket, allowed=allowed)


def as_bits(positions: Iterable[int]) -> int:
    return sum(1 << position for position in positions)


def divide(layout: Sequence[Core], claims: Sequence[Claim]) -> list[list[Core]]:
    """Each claim's cores.

    Ranks that outnumber the cores allowed to them all keep all of those. The kernel then gives each the same
    time, whereas two ranks pinned to one core would hold back a third that has its own.
    """
    ranks = dict(enumerate(claims))
    crowd = _outnumbering({rank: claim.allowed for rank, claim in ranks.items()})
    shares = [_members(layout, claim.allowed) if rank in crowd else [] for rank, claim in ranks.items()]

    taken = _union(ranks[rank].allowed for rank in crowd)
    others = {rank: claim.without(taken) for rank, claim in ranks.items() if rank not in crowd}
    for rank, core in _exclusive(layout, others):
        shares[rank].append(core)
    return shares


def fit_locally(claims: Sequence[Claim]) -> bool:
    """Whether every claim can have a local core of its own."""
    return not _outnumbering({rank: claim.local for rank, claim in enumerate(claims)})


def _exclusive(layout: Sequence[Core], claims: Mapping[int, Claim]) -> Iterator[tuple[int, Core]]:
    """Settle how many cores each rank gets, then from which pools, then which ones."""
    reach, short = _reach(claims)
    tiers = [{rank: claim.tiers[tier] & reach[rank] for rank, claim in claims.items()} for tier in range(3)]
    kinds = _kinds(layout)
    pools = into_pools(_union(reach.values()), [*kinds, *(cut for tier in tiers for cut in tier.values())])

    # One core each comes before all else, and its kind counts towards the rank's share of that kind.
    first, one_each = CoreAllocator(pools), dict.fromkeys(claims, 1)
    for tier in tiers:
        for faster in range(1, len(kinds) + 1):
            first.fill({rank: cores & _union(kinds[:faster]) for rank, cores in tier.items()}, one_each)

    totals = Counter(one_each)
    for kind in kinds:
        own = [pool for pool in pools if pool & kind]
        started = Counter(rank for pool in own for rank in first.holders[pool])
        totals -= started
        floors = {
            rank: (claim.local & kind).bit_count() // claim.parts if claim.parts else 0
            for rank, claim in claims.items()
        }
        # An odd core goes to the rank with fewest of other kinds, then to a local one.
        order = {rank: (totals[rank], rank in short, claim.ranks) for rank, claim in claims.items()}
        counts = _fair_counts(own, reach, started, floors, order)
        totals += counts
        ledger = CoreAllocator(own)
        for tier in tiers:
            ledger.fill(tier, counts)
        for pool, holders in ledger.holders.items():
            yield from pack(_members(layout, pool), sorted(holders.items()))


def _reach(claims: Mapping[int, Claim]) -> tuple[dict[int, int], set[int]]:
    """The cores that each rank competes for, and the ranks that are short of local ones.

    A rank competes for its local cores and for those on its socket that are local to no other rank. Where
    ranks outnumber their local cores they compete for the whole socket, and failing that for everything. What
    is open to them is open to every rank of that socket, or a guest could be richer than a local.
    """
    reach = {rank: claim.local for rank, claim in claims.items()}
    short: set[int] = set()
    # More than two rounds only when masks differ: a rank that reaches out can displace a settled one.
    for tier in cycle((1, 2)):
        if not (rivals := _outnumbering(reach)):
            break
        short |= rivals
        reach.update({rank: reach[rank] | claims[rank].tiers[tier] for rank in rivals})
    homes = {claim.local for claim in claims.values()}
    # A rank that is local to all of this home and more, such as one on node -1, has no better right.
    foreign = {home: _union(other for other in homes if home & ~other) for home in homes}
    opened = _union(reach[rank] for rank in short)
    for rank, claim in claims.items():
        reach[rank] |= claim.socket & (opened | ~foreign[claim.local])
    return reach, short


def _fair_counts(
    pools: Sequence[int],
    reach: Mapping[int, int],
    started: Counter[int],
    floors: Mapping[int, int],
    order: Mapping[int, tuple[int, ...]],
) -> Counter[int]:
    """Level shares of one kind. Floors are filled first, and odd cores go out by ``order``."""
    ledger = CoreAllocator(pools)
    ledger.fill(reach, started)
    ledger.fill(reach, turn=lambda rank, count: (count >= floors[rank], count, *order[rank]))
    return ledger.counts


def _outnumbering(reach: Mapping[int, int]) -> set[int]:
    """The ranks that, with their rivals, are more than the cores in their reach."""
    ledger = CoreAllocator(into_pools(_union(reach.values()), reach.values()))
    return ledger.fill(reach, dict.fromkeys(reach, 1))


def _kinds(layout: Sequence[Core]) -> list[int]:
    kinds = sorted({core.kind for core in layout})
    return [as_bits(at for at, core in enumerate(layout) if core.kind == kind) for kind in kinds]


def _members(layout: Sequence[Core], cores: int) -> list[Core]:
    return [core for core, bit in zip(layout, f"{cores:b}"[::-1], strict=False) if bit == "1"]


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)
