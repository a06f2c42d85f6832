"""Allocates interchangeable cores to ranks fairly.

A set of cores is an integer with one bit for each. Cores that are equally good for every rank form a *pool*.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping


def into_pools(cores: int, masks: Iterable[int]) -> list[int]:
    """Split ``cores`` into the largest parts that lie wholly inside or wholly outside each mask."""
    pools = [cores] if cores else []
    for mask in set(masks):
        pools = [part for pool in pools for part in (pool & mask, pool & ~mask) if part]
    return sorted(pools, key=lambda pool: pool & -pool)


class CoreAllocator:
    """Tracks how many cores of each pool each rank holds, but not which ones."""

    def __init__(self, pools: Iterable[int]) -> None:
        self.holders: dict[int, dict[int, int]] = {pool: {} for pool in pools}
        self.counts: Counter[int] = Counter()
        self._free = {pool: pool.bit_count() for pool in self.holders}

    def fill(
        self,
        usable: Mapping[int, int],
        limit: Mapping[int, int] | None = None,
        priority: Callable[[int, int], tuple[int, ...]] = lambda rank, count: (count,),
    ) -> set[int]:
        """Give out cores one at a time, each from the rank's ``usable`` set, until no rank can take more.

        The lowest ``priority`` goes next. By default that is the rank with the fewest cores, which maximises
        the smallest count. Returns the ranks that ran out of cores, and all that compete with them.
        """
        within = {cores: [pool for pool in self._free if pool & cores] for cores in set(usable.values())}
        options = {rank: within[cores] for rank, cores in usable.items()}
        queue = sorted((priority(rank, self.counts[rank]), rank) for rank in usable)
        stuck: set[int] = set()
        while queue:
            _, rank = heapq.heappop(queue)
            if rank in stuck or (limit is not None and self.counts[rank] >= limit[rank]):
                continue
            if self._grant(rank, options, stuck):
                self.counts[rank] += 1
                heapq.heappush(queue, (priority(rank, self.counts[rank]), rank))
        return stuck

    def _grant(self, rank: int, options: Mapping[int, list[int]], stuck: set[int]) -> bool:
        """Give ``rank`` one more core, moving other ranks along the shortest augmenting path if need be."""
        displaced_by: dict[int, tuple[int, int] | None] = {rank: None}
        chain, searched = [rank], set()
        for mover in chain:
            if free_pools := [pool for pool in options[mover] if self._free[pool]]:
                pool = free_pools[0] if len(free_pools) == 1 else self._choose(mover, free_pools)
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

    def _choose(self, rank: int, free_pools: list[int]) -> int:
        """Prefer a pool that the rank already uses, then the emptiest, so that its cores stay together."""
        return max(free_pools, key=lambda pool: (rank in self.holders[pool], self._free[pool]))

    def _add(self, pool: int, rank: int, change: int) -> None:
        holders = self.holders[pool]
        holders[rank] = holders.get(rank, 0) + change
        if not holders[rank]:
            del holders[rank]
