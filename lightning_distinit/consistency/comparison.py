"""Finds the names whose values differ between ranks, and says who has which value. Loads no torch."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from lightning_distinit.errors import few

_Holder = TypeVar("_Holder")
_Value = TypeVar("_Value", bound=Hashable)


def differences(
    groups: Iterable[tuple[Mapping[str, _Value], Sequence[_Holder]]],
) -> dict[str, dict[_Value, list[_Holder]]]:
    """For each name that has several values, who holds each. A group that lacks a name has no say in it."""
    found: dict[str, dict[_Value, list[_Holder]]] = {}
    for values, holders in groups:
        for name, value in values.items():
            found.setdefault(name, {}).setdefault(value, []).extend(holders)
    return {name: values for name, values in found.items() if len(values) > 1}


def describe(values: Mapping[_Value, list[_Holder]], who: Callable[[list[_Holder]], str]) -> str:
    """The rarest values first, as those are the likeliest to be wrong."""
    rarest_first = sorted(values.items(), key=lambda item: len(item[1]))
    return few([f"{value} for {who(holders)}" for value, holders in rarest_first], 4, "; ")


def outliers(values: Mapping[_Value, list[_Holder]]) -> list[_Holder]:
    """All who don't hold the most common value."""
    majority = max(values.values(), key=len)
    return [one for holders in values.values() if holders is not majority for one in holders]
