"""Counting out interchangeable cores to ranks, fairly.

A set of cores is an integer with one bit for each. Cores that no rank tells apart form a *pool*, and the
ledger records only how many of each pool a rank holds.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping


def into_pools(cores: int, cuts: Iterable[int]) -> list[int]:
    """``cores`` in the largest parts that each lie wholly inside or outside every cut."""
    pools = [cores] if cores else []
    for cut in set(cuts):
        pools = [part for pool in pools for part in (pool & cut, pool & ~cut) if part]
    return sorted(pools, key=lambda pool: pool & -pool)


class CoreAllocator:
    def __init__(self, pools: Iterable[int]) -> None:
        #: For each pool, how many of its cores each rank holds.
        self.holders: dict[int, dict[int, int]] = {pool: {} for pool in pools}
        self.counts: Counter[int] = Counter()
        self._free = {pool: pool.bit_count() for pool in self.holders}

    def fill(
        self,
        reach: Mapping[int, int],
        limit: Mapping[int, int] | None = None,
        turn: Callable[[int, int], tuple[int, ...]] = lambda rank, count: (count,),
    ) -> set[int]:
        """Hand out cores one at a time, each rank's from its ``reach``, until no rank can take another.

        The rank with the lowest ``turn`` goes next: by default the poorest, which makes the smallest share
        as large as it can be. Returns the ranks that ran out of cores, and all who compete with them.
        """
        within = {cores: [pool for pool in self._free if pool & cores] for cores in set(reach.values())}
        options = {rank: within[cores] for rank, cores in reach.items()}
        queue = sorted((turn(rank, self.counts[rank]), rank) for rank in reach)
        stuck: set[int] = set()
        while queue:
            _, rank = heapq.heappop(queue)
            if rank in stuck or (limit is not None and self.counts[rank] >= limit[rank]):
                continue
            if self._grant(rank, options, stuck):
                self.counts[rank] += 1
                heapq.heappush(queue, (turn(rank, self.counts[rank]), rank))
        return stuck

    def _grant(self, rank: int, options: Mapping[int, list[int]], stuck: set[int]) -> bool:
        """Find one more core: a free one, or one whose holder can move, by the shortest chain of moves."""
        displaced_by: dict[int, tuple[int, int] | None] = {rank: None}
        chain, searched = [rank], set()
        for mover in chain:
            if vacant := [pool for pool in options[mover] if self._free[pool]]:
                pool = vacant[0] if len(vacant) == 1 else self._choose(mover, vacant)
                self._free[pool] -= 1
                self._add(pool, mover, 1)
                while step := displaced_by[mover]:
                    self._add(step[1], mover, -1)
                    mover, pool = step
                    self._add(pool, mover, 1)
                return True
            for pool in options[mover]:
                if pool not in searched:
                    searched.add(pool)
                    for holder in self.holders[pool]:
                        if holder not in displaced_by and holder not in stuck:
                            displaced_by[holder] = (mover, pool)
                            chain.append(holder)
        stuck.update(chain)
        return False

    def _choose(self, rank: int, vacant: list[int]) -> int:
        """Stay in one pool while it lasts, and start in the roomiest, so that a share isn't scattered."""
        return max(vacant, key=lambda pool: (rank in self.holders[pool], self._free[pool]))

    def _add(self, pool: int, rank: int, change: int) -> None:
        holders = self.holders[pool]
        holders[rank] = holders.get(rank, 0) + change
        if not holders[rank]:
            del holders[rank]
