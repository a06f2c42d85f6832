"""Formats ranks, hosts and sizes so that the text stays short in a job of any size."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from lightning_distinit.doctor.records import Record
from lightning_distinit.errors import few, shorten
from lightning_distinit.ranges import format_ranges, name_ranks

_Key = TypeVar("_Key", bound=Hashable)


def grouped(records: Iterable[Record], key: Callable[[Record], _Key]) -> dict[_Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def machines(records: Iterable[Record]) -> list[list[Record]]:
    return list(grouped(records, lambda record: (record.host, record.boot)).values())


def numbers(records: Iterable[Record]) -> list[int]:
    return sorted(record.rank for record in records)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def hosts(records: Iterable[Record]) -> str:
    """The host names in Slurm's notation, such as ``node[01-03],login``."""
    series: dict[tuple[str, int, str], list[int]] = defaultdict(list)
    for host in dict.fromkeys(shorten(record.host, 64) for record in records):
        if match := re.fullmatch(r"([^.]*?)([0-9]{1,9})(\..*|)", host):
            series[match[1], len(match[2]), match[3]].append(int(match[2]))
        else:
            series[host, 0, ""] = []
    names = []
    for (before, width, after), members in series.items():
        spans = [
            "-".join(end.zfill(width) for end in span.split("-"))
            for span in format_ranges(members).split(",")
        ]
        inside = ",".join(spans if len(spans) <= 6 else [*spans[:3], "...", spans[-1]])
        names.append(f"{before}[{inside}]{after}" if len(members) > 1 else f"{before}{inside}{after}")
    return few(names)


def who(records: Sequence[Record]) -> str:
    return f"{name_ranks(numbers(records))} on {hosts(records)}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def size(length: int) -> str:
    power = min(4, max(0, length.bit_length() - 1) // 10)
    return f"{figure(length / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def printable(text: str) -> str:
    """Escape every character that could move a terminal's cursor, start a line or reorder the text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
