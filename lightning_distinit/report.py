"""What rank 0 prints at the start: one table, and each notice once."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_distinit.errors import shorten
from lightning_distinit.launch import Launch
from lightning_distinit.ranges import format_ranges

_MOST_ROWS = 24


@dataclass(frozen=True)
class RankReport:
    """Where one rank has been placed, and what it has to warn of."""

    host: str
    device: str
    cpus: str
    threads: int
    l2: int | None = None
    notices: Sequence[str] = ()
    error: str | None = None
    numa: Sequence[int] = ()


def table(launch: Launch, backend: str, reports: Sequence[RankReport]) -> str:
    """One row per rank. In a large job, ranks that are placed alike on their hosts share a row."""
    facts = [
        f"launcher {launch.launcher}",
        f"{launch.world_size} rank{'s' * (launch.world_size != 1)}"
        f" on {launch.num_nodes} node{'s' * (launch.num_nodes != 1)}",
        f"address {launch.main_address}:{launch.main_port}" if launch.main_address else "your own group",
        f"backend {backend}",
    ]
    if sizes := sorted({report.l2 for report in reports if report.l2}):
        facts.append(f"L2 fetch {'/'.join(map(str, sizes))} B")
    groups: dict[object, list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        groups[rank if len(reports) <= _MOST_ROWS else (report.device, report.cpus, report.threads)].append(
            rank
        )
    shown, hidden = list(groups.values())[:_MOST_ROWS], list(groups.values())[_MOST_ROWS:]
    rows = [("rank", "host", "device", "CPUs", "threads")]
    for ranks in shown:
        first = reports[ranks[0]]
        hosts = _hosts([reports[rank].host for rank in ranks])
        rows.append(
            (_ranks(ranks), hosts, first.device, shorten(first.cpus or "any", 32), str(first.threads))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if hidden:
        lines.append(f"  and {sum(map(len, hidden))} more ranks, placed in {len(hidden)} other ways")
    return "\n".join([f"lightning-distinit: {', '.join(facts)}", *lines])


def to_json(launch: Launch, backend: str, reports: Sequence[RankReport]) -> str:
    """The launch and the placement, for the ``report_file``."""
    sizes = {"world_size": launch.world_size, "num_nodes": launch.num_nodes}
    placement = [{"host": r.host, "device": r.device, "cpus": r.cpus, "threads": r.threads} for r in reports]
    facts = {"launcher": launch.launcher, "job": launch.job or None, **sizes, "backend": backend}
    return json.dumps({"launch": facts, "placement": placement})


def merged_notices(reports: Sequence[RankReport]) -> dict[str, str]:
    """Each distinct notice, and how to say it: with the ranks that it concerns, unless that is all."""
    concerned = defaultdict(list)
    for rank, report in enumerate(reports):
        for notice in report.notices:
            concerned[notice].append(rank)
    return {
        notice: notice if len(ranks) == len(reports) else f"{_first_rank(ranks)}: {notice}"
        for notice, ranks in concerned.items()
    }


def _first_rank(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" + (f" and {len(ranks) - 1} more" if len(ranks) > 1 else "")


def _ranks(ranks: list[int]) -> str:
    text = format_ranges(ranks)
    return text if len(text) <= 16 else f"{ranks[0]},{ranks[1]},...,{ranks[-1]} ({len(ranks)})"


def _hosts(hosts: list[str]) -> str:
    names = [shorten(host, 28) for host in hosts]
    return names[0] if len(set(hosts)) == 1 else f"{names[0]} and {len(set(hosts)) - 1} more"
