"""The report as one HTML page that needs no script and no other file."""

from collections.abc import Iterator, Sequence

from lightning_distinit.doctor import wording
from lightning_distinit.doctor.diagnosis import Diagnosis
from lightning_distinit.doctor.records import Finding, Record
from lightning_distinit.doctor.render import figures, summary
from lightning_distinit.doctor.render.markup import Markup, tag
from lightning_distinit.doctor.render.node_groups import NodeGroup, group_nodes

_OPEN_GROUPS, _OPEN_RANKS = 3, 32
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: .1rem 0 1rem } h3 { font-size: 1rem; margin: 0 0 .3rem }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .6rem; border-bottom: 1px solid #d5dae1 }
small, dt, figcaption, th { color: #566170 }
dl { display: grid; grid-template-columns: 7rem minmax(0, 1fr); gap: .2rem .8rem; margin: 0 } dd { margin: 0 }
h1.error { color: #b3261e } h1.warning { color: #8a5a00 } h1.fine { color: #1a7040 }
article { border-left: 4px solid #d99a00; background: #fff8e6; padding: .6rem .9rem; margin: .7rem 0 }
article.error { border-color: #b3261e; background: #fdefee }
article dl { grid-template-columns: 2.6rem minmax(0, 1fr) }
details { margin: .9rem 0 } summary { cursor: pointer; font-weight: 600 }
.machine { display: flex; flex-wrap: wrap; gap: .6rem; margin: .5rem 0 }
.socket { flex: 1 1 20rem; border: 1px solid #b8c0cb; border-radius: 6px; padding: .3rem .6rem .5rem }
.numa { display: grid; grid-template-columns: 4.2rem minmax(0, 1fr); margin-top: .35rem }
.numa div { display: flex; flex-wrap: wrap; gap: 2px }
.core, .gpu { box-sizing: border-box; height: 22px; font-size: 12px; line-height: 20px; text-align: center;
  border: 1px solid #9aa4b1; border-radius: 3px; white-space: nowrap }
.core { min-width: 22px } .gpu { padding: 0 .5rem; border-radius: 11px; display: inline-block }
.barred { background: repeating-linear-gradient(45deg, #fff 0 3px, #c3cad3 3px 5px) }
.shared { background: #b3261e; color: #fff }
.c0 { background: #9ecbf0 } .c1 { background: #ffc98a } .c2 { background: #a5dba5 }
.c3 { background: #e2b6e8 } .c4 { background: #f3e58a } .c5 { background: #93dcd7 }
.c6 { background: #f5b3b8 } .c7 { background: #c9c4f5 }
figure { margin: 1rem 0 } svg { width: 100%; display: block } svg text { font-size: 13px; fill: #566170 }
rect { fill: #7fa9d1; shape-rendering: crispEdges } .slow { fill: #c62f25 }
line { stroke: #1c2430; stroke-dasharray: 5 4 }
.table { overflow-x: auto } table { border-collapse: collapse; font-size: 13px; white-space: nowrap }
th, td { text-align: left; padding: .15rem .9rem .15rem 0; border-bottom: 1px solid #e6e9ee }
tr.named { background: #fff1cf }
</style>
"""
_LEGEND = (
    "Each square is a physical core, with the local rank that runs on it. White: no rank's, but open to"
    " loader workers. Hatched: not allowed. Red: shared."
)


def render(diagnosis: Diagnosis) -> str:
    title = tag("title", f"distinit doctor: {wording.hosts(diagnosis.records)}")
    return f"{_HEAD}{title}\n{tag('body', *_body(diagnosis))}</html>\n"


def _body(diagnosis: Diagnosis) -> Iterator[Markup]:
    records, findings = diagnosis.records, diagnosis.findings
    yield tag("small", f"distinit doctor on {wording.hosts(records)}")
    yield tag("h1", summary.verdict(diagnosis), class_=findings[0].severity if findings else "fine")
    yield from map(_finding, findings)
    for title, lines in summary.sections(records).items():
        yield tag("h2", title)
        yield _pairs(lines)
        if title == "Placement" and (groups := group_nodes(records)):
            yield from (_node_group(group, is_open=at < _OPEN_GROUPS) for at, group in enumerate(groups))
            yield tag("small", _LEGEND)
        if title == "Speed":
            for measure in summary.MEASURES:
                slow = {rank for one in findings if one.id == measure.finding for rank in one.ranks}
                if plot := figures.plot(measure, records, slow):
                    yield plot
    yield tag("h2", "Ranks")
    table = _table(records, {rank for finding in findings for rank in finding.ranks})
    yield _details(wording.count(len(records), "rank"), table, is_open=len(records) <= _OPEN_RANKS)


def _finding(finding: Finding) -> Markup:
    lines = [("seen", finding.seen), ("why", finding.why), ("fix", finding.fix)]
    heading = tag("h3", f"{finding.severity.capitalize()}: {finding.id}")
    return tag("article", heading, _pairs(lines), class_=finding.severity)


def _pairs(lines: summary.Lines) -> Markup:
    return tag("dl", *(part for label, value in lines for part in (tag("dt", label), tag("dd", value))))


def _node_group(group: NodeGroup, *, is_open: bool) -> Markup:
    each = wording.count(len(group.ranks), "rank") + " each" * (len(group.nodes) > 1)
    heading = f"{wording.hosts(group.records)}: {wording.count(len(group.nodes), 'node')} with {each}"
    return _details(heading, figures.node_picture(group), is_open=is_open)


def _details(heading: str, content: Markup, *, is_open: bool) -> Markup:
    return tag("details", tag("summary", heading), content, **({"open": ""} if is_open else {}))


def _table(records: Sequence[Record], named: set[int]) -> Markup:
    measures = [measure for measure in summary.MEASURES if any(map(measure.of, records))]
    header = ["rank", "host", "device", "CPUs", "stage", *(f"{m.name}, {m.unit}" for m in measures)]
    rows = [tag("tr", *(tag("th", name) for name in header))]
    for record in records:
        device = f"{record.device} {record.gpu_pci or ''}"
        cells = [str(record.rank), record.host, device, record.cpus, record.stage]
        cells += [wording.figure(value) if (value := measure.of(record)) else "" for measure in measures]
        rows.append(tag("tr", *(tag("td", cell) for cell in cells), class_="named" * (record.rank in named)))
    return tag("div", tag("table", *rows), class_="table")
