"""The report for a terminal or a job's log. The findings come last, so that they stay on screen."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace

from lightning_distinit.doctor import wording
from lightning_distinit.doctor.diagnosis import Diagnosis
from lightning_distinit.doctor.render import summary
from lightning_distinit.doctor.render.node_groups import NodeGroup, group_nodes
from lightning_distinit.errors import few
from lightning_distinit.placement.drawing import draw_plan

_WIDTH = 100
_MOST_GROUPS, _MOST_NODES = 3, 8


def render(diagnosis: Diagnosis) -> str:
    return "\n".join(_lines(diagnosis))


def _lines(diagnosis: Diagnosis) -> Iterator[str]:
    for title, lines in summary.sections(diagnosis.records).items():
        yield title
        for label, value in lines:
            yield _wrapped(f"  {label:<13} ", value)
        if title == "Placement":
            groups = group_nodes(diagnosis.records)
            for group in groups[:_MOST_GROUPS]:
                yield from _picture(group)
            if rest := [record for group in groups[_MOST_GROUPS:] for record in group.records]:
                more = wording.count(len(groups) - _MOST_GROUPS, "more kind")
                yield "\n" + _wrapped(
                    "  ", f"{more} of node, on {wording.hosts(rest)}: see --html or --json."
                )
        yield ""
    for finding in diagnosis.findings:
        yield f"{finding.severity.upper()} {finding.id}"
        for label, value in (("seen", finding.seen), ("why", finding.why), ("fix", finding.fix)):
            yield _wrapped(f"  {label:<5} ", value)
        yield ""
    yield summary.verdict(diagnosis)


def _picture(group: NodeGroup) -> Iterator[str]:
    named = replace(group.machine, name=wording.printable(wording.hosts(group.records)))
    yield ""
    for line in draw_plan(named, group.ranks, group.bindings).splitlines():
        yield f"  {line}".rstrip()
    if len(group.nodes) > 1 or group.nodes[0][0].rank:
        places = [wording.who(node) for node in group.nodes]
        yield _wrapped("  ", f"Those are local ranks. In the job: {few(places, _MOST_NODES, '; ')}")


def _wrapped(head: str, text: str) -> str:
    return textwrap.fill(
        wording.printable(text),
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_on_hyphens=False,
        break_long_words=False,
    )
