"""Expands Slurm host lists, such as ``gpu[08-11,2],login``, in the order of ``scontrol show hostnames``."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

_TEXT = r"[\w.:@%+-]"
_TOKEN = re.compile(rf"(?P<text>{_TEXT}+)|\[(?P<ranges>[^\[\]]*)\]|(?P<gap>[,\s]+)|.", re.ASCII | re.DOTALL)
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_MOST_BRACKETS = 16


@dataclass(frozen=True)
class _Bracket:
    """The numbers inside one pair of brackets, such as ``[08-11,2]``."""

    spans: tuple[tuple[range, int], ...]  # Each with the width to pad to.

    @property
    def size(self) -> int:
        return sum(len(numbers) for numbers, _ in self.spans)

    def __iter__(self) -> Iterator[str]:
        return (f"{number:0{width}}" for numbers, width in self.spans for number in numbers)


@dataclass(frozen=True)
class _Pattern:
    """One entry of a host list, such as ``rack[1-2]gpu[08-11]``."""

    texts: tuple[str, ...]  # One before each bracket, and one after the last.
    brackets: tuple[_Bracket, ...]

    def __iter__(self) -> Iterator[str]:
        # Slurm runs through the last bracket fastest, then the first, the second and so on.
        slowest_first = (*self.brackets[-2::-1], *self.brackets[-1:])
        for chosen in _combinations(slowest_first):
            numbers = (*chosen[-2::-1], *chosen[-1:], "")
            yield "".join(text + number for text, number in zip(self.texts, numbers, strict=True))


class HostList:
    """A parsed host list. It yields the names lazily, so a very long list takes no more time or memory."""

    def __init__(self, text: str) -> None:
        self._patterns = list(_parse(text))

    @property
    def size(self) -> int:
        return sum(prod(bracket.size for bracket in pattern.brackets) for pattern in self._patterns)

    def __iter__(self) -> Iterator[str]:
        return (host for pattern in self._patterns for host in pattern)


def _parse(text: str) -> Iterator[_Pattern]:
    texts, brackets = [""], list[_Bracket]()
    for token in _TOKEN.finditer(f"{text},"):
        if token.lastgroup == "text":
            texts[-1] = token.group()
        elif token.lastgroup == "ranges":
            if len(brackets) == _MOST_BRACKETS:
                raise ValueError(f"a name has more than {_MOST_BRACKETS} brackets")
            brackets.append(_Bracket(tuple(map(_parse_range, token["ranges"].split(",")))))
            texts.append("")
        elif token.lastgroup != "gap":
            raise ValueError(f"{token.group()!r} is out of place")
        elif brackets or texts[0]:
            yield _Pattern(tuple(texts), tuple(brackets))
            texts, brackets = [""], []


def _parse_range(text: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(text)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not match or not numbers:
        raise ValueError(f"{text[:40]!r} is not a number or a rising range")
    return numbers, len(match[1])


def _combinations(brackets: Sequence[_Bracket]) -> Iterator[tuple[str, ...]]:
    """Like ``itertools.product``, which would hold every bracket's numbers in memory."""
    if not brackets:
        yield ()
        return
    for first in brackets[0]:
        for rest in _combinations(brackets[1:]):
            yield (first, *rest)
