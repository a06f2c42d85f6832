"""Sets of CPUs and ranks, written the way Linux writes them: ``0-3,8``."""

import re
from collections.abc import Iterable
from itertools import groupby

from lightning_distinit.errors import shorten

#: One more than the highest CPU number: twice what Linux can be built for.
CPU_LIMIT = 16384

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def format_ranges(numbers: Iterable[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts)


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2,8". A long list is cut short."""
    numbers = set(ranks)
    spans = format_ranges(numbers).split(",")
    if len(spans) > 6:
        return f"{len(numbers):,} ranks ({','.join(spans[:3])},...,{max(numbers)})"
    return f"rank{'s' * (len(numbers) != 1)} {','.join(spans)}"


def parse_ranges(text: str, name: str) -> frozenset[int]:
    """The numbers in ``text``. An error message calls the text ``name``."""
    spans = []
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part)
        if not match:
            raise ValueError(f"{name} is {shorten(text)!r}, which is not a CPU list. Write it like '0-3,8'.")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"{name} has the backward range {first}-{last}. Write {last}-{first}.")
        if last >= CPU_LIMIT:
            raise ValueError(f"{name} names CPU {last}, but CPU numbers end at {CPU_LIMIT - 1}.")
        spans.append((first, last))
    numbers: list[int] = []
    for first, last in sorted(spans):  # Skip overlaps, so that a repeated range costs no memory.
        numbers += range(max(first, numbers[-1] + 1) if numbers else first, last + 1)
    return frozenset(numbers)
