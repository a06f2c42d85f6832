"""Validates the ``affinity`` argument."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from operator import index
from typing import Any, Literal, TypeAlias

from lightning_distinit.errors import shorten
from lightning_distinit.ranges import CPU_LIMIT, parse_ranges

#: The argument's type. Sets and ranges of CPUs work too, but LightningCLI can't read a type that names them.
Affinity: TypeAlias = str | Sequence[str | Sequence[int]] | None
CheckedAffinity: TypeAlias = Literal["exclusive", "node"] | tuple[tuple[int, ...], ...] | None


def check_affinity(value: object) -> CheckedAffinity:
    """Return ``value`` in a hashable form, or raise a ValueError that says what to pass."""
    if value is None:
        return None
    if isinstance(value, str):
        if value == "exclusive":
            return "exclusive"
        if value == "node":
            return "node"
    elif isinstance(value, Sequence) and value:
        return tuple(_cpu_set(entry, f"affinity[{rank}]") for rank, entry in enumerate(value))
    raise ValueError(
        f"affinity={shorten(repr(value))} is not a choice. Pass 'exclusive', 'node', None, or a list with "
        "one set of CPUs for each local rank, like ['0-7', '8-15']."
    )


def _cpu_set(entry: object, name: str) -> tuple[int, ...]:
    cpus: list[Any] = []
    if isinstance(entry, str):
        cpus = list(parse_ranges(entry, name))
    elif isinstance(entry, Collection) and not isinstance(entry, bytes | Mapping):
        cpus = list(islice(entry, CPU_LIMIT + 1))
    if not cpus:
        raise ValueError(
            f"{name} is {shorten(repr(entry))}, which is not a set of CPUs. Give each local rank at least "
            "one, like affinity=['0-7', '8-15'] or affinity=[[0], [1]]."
        )
    for cpu in cpus:
        if isinstance(cpu, bool) or not hasattr(cpu, "__index__") or not 0 <= index(cpu) < CPU_LIMIT:
            raise ValueError(
                f"{name} holds {shorten(repr(cpu))}, which is not a CPU. Use whole numbers from 0 to "
                f"{CPU_LIMIT - 1}, as `distinit topology` shows them."
            )
    return tuple(sorted(set(map(index, cpus))))
