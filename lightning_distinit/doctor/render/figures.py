"""The HTML report's pictures: a node's placement, and a bar chart of each measurement by rank."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby

from lightning_distinit.doctor import wording
from lightning_distinit.doctor.records import Record
from lightning_distinit.doctor.render.markup import Markup, tag
from lightning_distinit.doctor.render.node_groups import NodeGroup
from lightning_distinit.doctor.render.summary import Measure
from lightning_distinit.placement.machine import Core
from lightning_distinit.ranges import format_ranges, name_ranks

_COLOURS = 8
_LEFT, _TOP, _WIDTH, _HEIGHT = 70, 10, 820, 120


def node_picture(group: NodeGroup) -> Markup:
    """Draw sockets, NUMA nodes, cores and GPUs, coloured by the local rank that uses them."""
    machine = group.machine
    allowed = frozenset().union(*(rank.allowed for rank in group.ranks))
    users: dict[Core, list[int]] = defaultdict(list)
    for local_rank, binding in enumerate(group.bindings):
        for position in machine.cores_of(binding.cpus):
            users[machine.layout[position]].append(local_rank)

    def core_cell(core: Core) -> Markup:
        ranks, title = users[core], f"CPUs {format_ranges(core.cpus)}"
        if len(ranks) == 1:
            return tag("span", str(ranks[0]), class_=f"core {_colour(ranks[0])}", title=title)
        if ranks:
            return tag("span", "*", class_="core shared", title=f"{title}: local {name_ranks(ranks)}")
        return tag("span", class_="core barred" if allowed.isdisjoint(core.cpus) else "core", title=title)

    def gpus(nodes: Collection[int]) -> list[Markup]:
        chips = []
        for gpu in (gpu for gpu in machine.gpus if gpu.numa in nodes):
            ranks = [one.local_rank for one in group.ranks if one.gpu == gpu.pci]
            colour = "" if not ranks else _colour(ranks[0]) if len(ranks) == 1 else "shared"
            owner = name_ranks(ranks) if ranks else "unused"
            chips.append(tag("span", f"GPU {gpu.pci}: {owner}", class_=f"gpu {colour}"))
        return chips

    sockets = []
    for package, in_package in groupby(machine.layout, key=lambda core: core.package):
        rows = [
            tag(
                "div",
                tag("small", f"NUMA {node}"),
                tag("div", *map(core_cell, cores), *gpus([node])),
                class_="numa",
            )
            for node, cores in groupby(in_package, key=lambda core: core.node)
        ]
        sockets.append(tag("div", tag("small", f"socket {package}"), *rows, class_="socket"))
    elsewhere = {gpu.numa for gpu in machine.gpus} - {core.node for core in machine.layout}
    return tag("div", *sockets, *([tag("div", *gpus(elsewhere))] if elsewhere else []), class_="machine")


def plot(measure: Measure, records: Sequence[Record], slow: Collection[int]) -> Markup | None:
    """A bar for each rank, from zero, with the median as a line. Slow ranks also get a dot."""
    points = [(record, value) for record in records if (value := measure.of(record))]
    if not points:
        return None
    size = max(records[0].world_size, records[-1].rank + 1)
    top, middle = max(value for _, value in points), statistics.median(value for _, value in points)
    step = _WIDTH / size
    width = min(60.0, step * 0.8) if size <= 128 else step

    def x(rank: float) -> float:
        return round(_LEFT + (rank + 0.5) * step, 2)

    def y(value: float) -> float:
        return round(_TOP + _HEIGHT * (1 - value / top), 1)

    bars, dots = [], []
    for record, value in points:
        title = tag("title", f"{wording.who([record])}: {wording.figure(value)} {measure.unit}")
        box = {"x": round(x(record.rank) - width / 2, 2), "y": y(value), "height": round(y(0) - y(value), 1)}
        bars.append(tag("rect", title, class_="slow" * (record.rank in slow), width=round(width, 2), **box))
        if record.rank in slow:
            dots.append(tag("circle", title, class_="slow", cx=x(record.rank), cy=y(value), r=4))
    ticks = sorted({*range(0, size, max(1, -(-size // 8)))})
    labels = [tag("text", str(rank), x=x(rank), y=y(0) + 18, text_anchor="middle") for rank in ticks]
    labels += [tag("text", wording.figure(v), x=_LEFT - 8, y=y(v) + 4, text_anchor="end") for v in (0, top)]
    line = tag("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=y(middle), y2=y(middle))
    caption = f"{measure.name}, {measure.unit} by rank (the line is the median, {wording.figure(middle)})"
    view = f"0 0 {_LEFT + _WIDTH + 10} {_TOP + _HEIGHT + 26}"
    drawing = tag("svg", *bars, line, *dots, *labels, viewBox=view, role="img", aria_label=caption)
    return tag("figure", tag("figcaption", wording.sentence(caption)), drawing)


def _colour(local_rank: int) -> str:
    return f"c{local_rank % _COLOURS}"
