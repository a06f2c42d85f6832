"""Compares the ranks' recent collectives. Those of one group pair up by their number."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import TypeAlias

from lightning_distinit.monitor import snapshot
from lightning_distinit.monitor.messages import Snapshot
from lightning_distinit.monitor.snapshot import Collective

#: A backend, and a number in its default group.
Slot: TypeAlias = tuple[str, int]

_ALIKE_IN_SIZE = ("all_reduce", "broadcast", "reduce")
#: The others, such as a coalesced one, may stand for several operations.
_KNOWN = (*_ALIKE_IN_SIZE, "barrier", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")


def is_mismatched(snapshots: Iterable[Snapshot]) -> bool:
    """Whether some rank awaits a collective that can never complete, as another has begun a different one."""
    return any(
        (a.is_awaited or b.is_awaited) and not can_match(a, b)
        for kinds in _kinds_by_slot(snapshots).values()
        for a, b in combinations(kinds, 2)
    )


def is_abandoned(snapshots: Iterable[Snapshot]) -> bool:
    """Whether some rank awaits a collective that a rank which has exited never began."""
    distinct = _distinct(snapshots)
    exited = [one for one in distinct if one.state == snapshot.EXITED]
    last: dict[str, int] = {}
    for one in exited:
        for backend, number in {each.backend: each.number for each in one.collectives}.items():
            last[backend] = min(number, last.get(backend, number))
    for one in distinct if exited else ():
        awaited = [each for each in one.collectives if each.is_awaited]
        # gloo raises when a peer's connection closes, so this needs no record of the peer's.
        is_cut_off = one.state == snapshot.BROKEN and bool(awaited or not one.collectives)
        is_ahead = any(each.number > last.get(each.backend, each.number) for each in awaited)
        if is_cut_off or is_ahead:
            return True
    return False


def first_difference(snapshots: Mapping[int, Snapshot]) -> dict[int, Collective]:
    """By rank, the earliest collectives that were not meant for each other. Some of those complete anyway."""
    for (backend, number), kinds in sorted(_kinds_by_slot(snapshots.values()).items()):
        if any(not can_match(a, b) or a.site.call != b.site.call for a, b in combinations(kinds, 2)):
            return {
                rank: each
                for rank, one in snapshots.items()
                for each in one.collectives
                if each.number == number and each.backend == backend
            }
    return {}


def can_match(a: Collective, b: Collective) -> bool:
    if a.operation not in _KNOWN or b.operation not in _KNOWN:
        return True
    if a.operation != b.operation:  # NCCL's barrier is an all_reduce of one element.
        operations = {a.operation, b.operation}
        return a.backend == "nccl" and operations == {"barrier", "all_reduce"} and max(a.size, b.size) <= 4
    return a.operation not in _ALIKE_IN_SIZE or a.size == b.size or 0 in (a.size, b.size)


def _distinct(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Equal messages are mostly one object, as the decoder remembers them."""
    return list({id(one): one for one in snapshots}.values())


def _kinds_by_slot(snapshots: Iterable[Snapshot]) -> dict[Slot, list[Collective]]:
    """At most two sizes of each kind, which is enough to show that sizes differ."""
    slots: dict[Slot, dict[object, dict[int, Collective]]] = defaultdict(lambda: defaultdict(dict))
    for one in _distinct(snapshots):
        for each in one.collectives:
            sizes = slots[each.backend, each.number][each.operation, each.is_awaited, each.site.call]
            if len(sizes) < 2:
                sizes.setdefault(each.size, each)
    return {
        slot: [each for sizes in kinds.values() for each in sizes.values()] for slot, kinds in slots.items()
    }
