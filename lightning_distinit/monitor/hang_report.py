"""The report on a job that is stuck: ranks grouped by where they are, with the odd one out first."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_distinit.compat.library_frames import GRADIENTS
from lightning_distinit.errors import shorten
from lightning_distinit.monitor import mismatch, snapshot, stacks
from lightning_distinit.monitor.messages import Snapshot
from lightning_distinit.monitor.snapshot import Site
from lightning_distinit.ranges import name_ranks

_MOST_ROWS = 10


@dataclass(frozen=True)
class RankGroup:
    """Ranks that are in the same place."""

    ranks: Sequence[int]
    hosts: Sequence[str]
    state: str
    operation: str
    """The collective, with its size if the ranks differ in nothing else."""
    site: Site
    first: Snapshot

    @property
    def is_blocked(self) -> bool:
        return self.state in snapshot.BLOCKED


@dataclass(frozen=True)
class HangReport:
    """The headline says what has happened, the groups where, and the advice why."""

    headline: str
    groups: Sequence[RankGroup]
    advice: str = ""

    def __str__(self) -> str:
        rows = [(_who(group), _what(group), _where(group)) for group in self.groups[:_MOST_ROWS]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self.headline, *("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        if hidden := self.groups[_MOST_ROWS:]:
            lines.append(f"  and {sum(len(one.ranks) for one in hidden)} ranks in {len(hidden)} other places")
        lines += [self.advice] if self.advice else []
        if odd := next((group for group in self.groups if group.first.stack), None):
            lines.append(f"The stack of rank {odd.ranks[0]} (report_file=PATH would save all stacks whole):")
            lines += [f"  {line}" for line in stacks.outline(stacks.from_text(odd.first.stack))]
        return "\n".join(lines)

    def to_json(self) -> str:
        groups = [
            {
                "ranks": group.ranks,
                "hosts": group.hosts,
                "state": group.state,
                "collective": group.operation or None,
                "line": group.site.line or None,
                "stack": group.first.stack or None,
            }
            for group in self.groups
        ]
        return json.dumps({"message": self.headline, "advice": self.advice or None, "groups": groups})


def group_ranks(snapshots: Mapping[int, Snapshot], hosts: Mapping[int, str]) -> list[RankGroup]:
    """If no rank is at work, each is shown at the first collective in which the ranks differed."""
    is_hopeless = all(one.state in snapshot.NOT_AT_WORK for one in snapshots.values())
    parted = mismatch.first_difference(snapshots) if is_hopeless else {}
    kinds = {(each.operation, each.size) for each in parted.values()}
    needs_size = len(kinds) > len({operation for operation, _ in kinds}) == 1
    places: dict[tuple[str, str, Site], list[int]] = defaultdict(list)
    for rank, one in sorted(snapshots.items()):
        operation, site = one.operation, one.site
        if each := parted.get(rank):
            operation = f"{each.operation} of {each.size:,} bytes" if needs_size else each.operation
            site = each.site if each.site.line else Site(site.line, each.site.call)
        # Whether a rank has yet noticed that its collective has failed is a matter of chance.
        places[snapshot.WAITING if one.state == snapshot.BROKEN else one.state, operation, site].append(rank)
    groups = [
        RankGroup(ranks, list(dict.fromkeys(hosts[rank] for rank in ranks)), *place, snapshots[ranks[0]])
        for place, ranks in places.items()
    ]
    return sorted(groups, key=_oddness)


def _oddness(group: RankGroup) -> tuple[object, ...]:
    """Ranks that don't wait come first, and then smaller groups. Waiting for gradients is the least odd."""
    is_responsive = group.state not in (snapshot.HOLDING_GIL, snapshot.STOPPED, snapshot.SILENT)
    return is_responsive, group.is_blocked, len(group.ranks), group.site.call == GRADIENTS, group.ranks[0]


def _who(group: RankGroup) -> str:
    on_host = f" on {shorten(group.hosts[0], 28)}" if len(group.hosts) == 1 else ""
    return name_ranks(group.ranks) + on_host


def _what(group: RankGroup) -> str:
    if group.state == snapshot.WAITING:
        return group.operation or group.state
    if not group.operation:
        return group.state
    return f"{group.state} {'after' if group.state == snapshot.EXITED else 'in'} {group.operation}"


def _where(group: RankGroup) -> str:
    site = group.site
    detail = site.call or site.via
    return f"{site.line} ({detail})".lstrip() if detail and detail not in site.line else site.line
