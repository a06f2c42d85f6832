"""Ranks arranged along named axes. Pure arithmetic, with the standard library alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from lightning_distinit.errors import shorten
from lightning_distinit.integers import as_integer

Axes: TypeAlias = "Mapping[str, int | Axes]"

_REST = -1
_EXAMPLE = "{'pipe': 2, 'data': -1}"


@dataclass(frozen=True)
class Pipeline:
    """One rank's place in a pipeline. All ranks are global."""

    stage: int
    before: list[int]
    after: list[int]

    @property
    def previous(self) -> int | None:
        return self.before[-1] if self.before else None

    @property
    def next(self) -> int | None:
        return self.after[0] if self.after else None


@dataclass(frozen=True)
class Grid:
    """The sizes of a layout's axes, and the arithmetic between ranks and coordinates."""

    sizes: Mapping[str, int]  #: The axes that are not split, outermost first.
    splits: Mapping[str, tuple[str, ...]]  #: The axes that make up each split axis, inner splits first.

    def __str__(self) -> str:
        return f"{self.sizes} with {self.splits}" if self.splits else str(self.sizes)

    @property
    def world_size(self) -> int:
        return prod(self.sizes.values())

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.sizes, *self.splits)

    def fitted(self, world_size: int) -> "Grid":
        """The grid with any -1 replaced, so that it has ``world_size`` ranks."""
        shown = " x ".join(f"{axis}={size}" for axis, size in self.sizes.items() if size != _REST)
        fixed = abs(self.world_size)
        world = f"{world_size} rank{'s' * (world_size != 1)}"
        if _REST not in self.sizes.values() and fixed != world_size:
            raise ValueError(
                f"The layout needs {fixed} ranks ({shown}), but the world has {world}. Change the sizes, give"
                f" one axis -1, or start {fixed} ranks."
            )
        if world_size % fixed:
            raise ValueError(
                f"The layout's fixed sizes make {fixed} ({shown}), which doesn't divide the world's {world}."
                f" Change the sizes, or start a multiple of {fixed} ranks."
            )
        rest = world_size // fixed
        return Grid({axis: rest if size == _REST else size for axis, size in self.sizes.items()}, self.splits)

    def axes(self, names: Sequence[str]) -> tuple[str, ...]:
        """The unsplit axes that these names cover, outermost first."""
        covered: dict[str, str] = {}
        for name in names:
            if not isinstance(name, str) or name not in self.names:
                known = ", ".join(map(repr, self.names))
                raise ValueError(f"The layout has no axis {shorten(repr(name))}. Pass any of {known}.")
            for axis in self.splits.get(name, (name,)):
                if axis in covered:
                    raise ValueError(f"{covered[axis]!r} and {name!r} both cover {axis!r}. Leave one out.")
                covered[axis] = name
        return tuple(axis for axis in self.sizes if axis in covered)

    def others(self, axes: Sequence[str]) -> tuple[str, ...]:
        return tuple(axis for axis in self.sizes if axis not in axes)

    def size(self, axes: Iterable[str]) -> int:
        return prod(self.sizes[axis] for axis in axes)

    def coordinate(self, rank: int, axes: Iterable[str]) -> int:
        """The position of ``rank`` in ``ranks(rank, axes)``."""
        position = 0
        for axis in axes:
            position = position * self.sizes[axis] + rank // self._stride(axis) % self.sizes[axis]
        return position

    def ranks(self, rank: int, axes: Iterable[str]) -> list[int]:
        """The ranks that differ from ``rank`` only along these axes, in rising order."""
        first, steps = self.steps(rank, axes)
        ranks = [first]
        for offsets in steps:
            ranks = [base + offset for base in ranks for offset in offsets]
        return ranks

    def steps(self, rank: int, axes: Iterable[str]) -> tuple[int, tuple[range, ...]]:
        """``ranks(rank, axes)`` as the first rank and offsets from it. Equal groups give equal results."""
        first = rank
        steps: list[range] = []
        for axis in axes:
            stride, size = self._stride(axis), self.sizes[axis]
            first -= rank // stride % size * stride
            if size > 1:
                joins_outer = steps and steps[-1].step == stride * size
                steps.append(range(0, steps.pop().stop if joins_outer else stride * size, stride))
        return first, tuple(steps)

    def pipeline(self, rank: int, axes: Sequence[str]) -> Pipeline:
        ranks, stage = self.ranks(rank, axes), self.coordinate(rank, axes)
        return Pipeline(stage, ranks[:stage], ranks[stage + 1 :])

    def _stride(self, axis: str) -> int:
        order = list(self.sizes)
        return self.size(order[order.index(axis) + 1 :])


def read_axes(axes: object) -> Grid:
    """Check the user's axes. The grid may still hold a -1, until it is fitted to a world."""
    sizes: dict[str, int] = {}
    splits: dict[str, tuple[str, ...]] = {}
    seen: set[str] = set()

    def read(level: object, owner: str) -> None:
        if not isinstance(level, Mapping) or not level:
            raise ValueError(f"{owner} is {shorten(repr(level))}. Pass names and sizes, like {_EXAMPLE}.")
        for name, value in level.items():
            if not isinstance(name, str) or not name:
                raise ValueError(f"An axis is named {shorten(repr(name))}. Use strings, like {_EXAMPLE}.")
            if name in seen:
                raise ValueError(f"The layout has two axes named {name!r}. Rename one.")
            seen.add(name)
            if isinstance(value, Mapping):
                start = len(sizes)
                read(value, f"The axis {name!r}")
                splits[name] = tuple(sizes)[start:]
            elif (size := as_integer(value)) is not None and (size > 0 or size == _REST):
                sizes[name] = size
            else:
                raise ValueError(
                    f"The axis {name!r} has the size {shorten(repr(value))}. Pass a positive integer, -1 for"
                    " the rest of the world, or a dictionary of inner axes."
                )

    read(axes, "axes")
    open_axes = [repr(axis) for axis, size in sizes.items() if size == _REST]
    if len(open_axes) > 1:
        raise ValueError(f"The axes {' and '.join(open_axes)} have the size -1. Give all but one a number.")
    return Grid(sizes, splits)
