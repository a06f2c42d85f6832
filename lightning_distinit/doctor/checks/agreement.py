"""Checks that all ranks run the same software with the same settings."""

from collections.abc import Iterator, Sequence

from lightning_distinit.consistency.comparison import describe, differences, outliers
from lightning_distinit.doctor.records import Finding, Record
from lightning_distinit.doctor.wording import grouped, numbers, who
from lightning_distinit.errors import few

#: These may differ by local rank, as launch scripts give each rank the adapter next to its GPU.
_BY_LOCAL_RANK = ("NCCL_IB_HCA",)
_MOST_VARIABLES = 6


def check(records: Sequence[Record]) -> Iterator[Finding]:
    known = [record for record in records if record.versions]
    packages = dict.fromkeys((name for record in known for name in record.versions), "none")
    for name, values in differences(({**packages, **one.versions}, [one]) for one in known).items():
        yield Finding(
            "version-differs",
            "warning",
            numbers(outliers(values)),
            f"The version of {name} differs: {describe(values, who)}.",
            "Ranks may compute different results or hang in a collective, and a fault that only some"
            " nodes have is hard to trace.",
            "Ask the administrator to align the drivers, or choose like nodes with --constraint."
            if name == "driver"
            else "Activate one environment or container before the launcher; check PATH and PYTHONPATH on"
            " each node.",
        )

    differing = {}
    for name in sorted({name for record in records for name in record.variables}):
        peers = grouped(records, lambda record: record.local_rank).values()
        for group in peers if name in _BY_LOCAL_RANK else [records]:
            if len(settings := _settings(group, name)) > 1:
                differing[name] = settings
    names = list(differing)
    for name in names[:_MOST_VARIABLES]:
        rest = names[_MOST_VARIABLES:] if name == names[:_MOST_VARIABLES][-1] else []
        yield Finding(
            "variable-differs",
            "warning",
            numbers(outliers(differing[name])),
            f"{name} differs: {describe(differing[name], who)}."
            + (f" So do {few(rest, 8)}." if rest else ""),
            "Ranks that disagree on a collective's settings can hang, or fall back to a slower path.",
            f"Unless you meant it, export {name} once before the launcher (for Open MPI, add -x {name}), and"
            " remove it from the nodes' own profiles.",
        )


def _settings(records: Sequence[Record], name: str) -> dict[str, list[Record]]:
    return grouped(
        records, lambda record: f"'{record.variables[name]}'" if name in record.variables else "unset"
    )
