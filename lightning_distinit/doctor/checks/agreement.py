"""Checks that all ranks run the same software with the same settings."""

from collections.abc import Iterator, Mapping, Sequence

from lightning_distinit.doctor.records import Finding, Record
from lightning_distinit.doctor.wording import few, grouped, numbers, who

#: These may differ by local rank, as launch scripts give each rank the adapter next to its GPU.
_BY_LOCAL_RANK = ("NCCL_IB_HCA",)
_MOST_VARIABLES = 6


def check(records: Sequence[Record]) -> Iterator[Finding]:
    known = [record for record in records if record.versions]
    for name in dict.fromkeys(name for record in known for name in record.versions):
        values = _versions(known, name)
        if len(values) > 1:
            yield Finding(
                "version-differs",
                "warning",
                _outliers(values),
                f"The version of {name} differs: {_describe(values)}.",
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
            _outliers(differing[name]),
            f"{name} differs: {_describe(differing[name])}." + (f" So do {few(rest, 8)}." if rest else ""),
            "Ranks that disagree on a collective's settings can hang, or fall back to a slower path.",
            f"Unless you meant it, export {name} once before the launcher (for Open MPI, add -x {name}), and"
            " remove it from the nodes' own profiles.",
        )


def _versions(records: Sequence[Record], name: str) -> dict[str, list[Record]]:
    return grouped(records, lambda record: record.versions.get(name, "none"))


def _settings(records: Sequence[Record], name: str) -> dict[str, list[Record]]:
    return grouped(
        records, lambda record: f"'{record.variables[name]}'" if name in record.variables else "unset"
    )


def _describe(values: Mapping[str, list[Record]]) -> str:
    rarest_first = sorted(values.items(), key=lambda item: len(item[1]))
    return few([f"{value} for {who(group)}" for value, group in rarest_first], 4, "; ")


def _outliers(values: Mapping[str, list[Record]]) -> list[int]:
    majority = max(values.values(), key=len)
    return numbers(record for group in values.values() if group is not majority for record in group)
