"""Gives each rank of a machine a GPU of its own, out of those that it can see."""

from collections import Counter
from collections.abc import Sequence


def assign(visible: Sequence[Sequence[str]]) -> list[int]:
    """For each rank, an index into its list of GPU ids. Ranks share a GPU only if they must.

    Ranks that see the same GPUs take them in order. A rank gives up its GPU only to one with no other choice.
    """
    holder: dict[str, int] = {}

    def take(rank: int, tried: set[str]) -> bool:
        for gpu in sorted(visible[rank], key=holder.__contains__):  # Free ones first.
            if gpu not in tried:
                tried.add(gpu)
                if gpu not in holder or take(holder[gpu], tried):
                    holder[gpu] = rank
                    return True
        return False

    for rank in range(len(visible)):
        take(rank, set())
    chosen = {rank: gpu for gpu, rank in holder.items()}
    load = Counter(chosen.values())
    for rank, gpus in enumerate(visible):
        if rank not in chosen:
            chosen[rank] = min(gpus, key=load.__getitem__)
            load[chosen[rank]] += 1
    return [list(gpus).index(chosen[rank]) for rank, gpus in enumerate(visible)]
