"""Checks that a layout's innermost axis, which usually carries the most traffic, stays within nodes."""

from collections import Counter
from collections.abc import Sequence

from lightning_distinit.errors import shorten
from lightning_distinit.parallel.grid import Grid
from lightning_distinit.ranges import format_ranges


def needless_crossing(grid: Grid, nodes: Sequence[str]) -> str | None:
    """A warning if an innermost group spans more nodes than it needs. ``nodes`` has each rank's host."""
    wide = [(axis, size) for axis, size in grid.sizes.items() if size > 1]
    if len(wide) < 2:
        return None  # The one group is the whole world, wherever that is.
    axis, size = wide[-1]
    counts = set(Counter(nodes).values())
    fewest = -(-size // max(counts))
    for first in range(0, len(nodes), size):
        if (spanned := len(set(nodes[first : first + size]))) > fewest:
            if all(count % size == 0 or size % count == 0 for count in counts):
                fix = "Give each node consecutive ranks (srun --distribution=block, mpirun --map-by slot)."
            else:
                fix = f"Choose a size that divides the ranks per node ({shorten(format_ranges(counts))})."
            return (
                f"The innermost axis {axis!r} has {size} ranks, which would fit on {fewest}"
                f" node{'s' * (fewest > 1)}, but ranks {first}-{first + size - 1} are on {spanned} nodes, so"
                f" its traffic crosses the network needlessly. {fix}"
            )
    return None
