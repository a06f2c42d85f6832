"""``Layout``, which arranges ranks along named axes and makes their process groups."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_distinit.errors import shorten
from lightning_distinit.integers import as_integer, check_index
from lightning_distinit.parallel import world
from lightning_distinit.parallel.grid import Axes, Grid, Pipeline, read_axes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Layout:
    """Arranges the world along named axes, the first outermost: ``Layout({"pipe": 2, "data": -1})``.

    One size may be -1, for the rest of the world. A dictionary in place of a size splits an axis into named
    parts. Where a method takes several names, it treats them as one axis; their order doesn't matter.

    If a process group exists, all ranks must make the layout together, as that makes each name's group. With
    ``world_size`` or ``rank`` it makes none, and can describe any rank of any job.
    """

    def __init__(self, axes: Axes, *, world_size: int | None = None, rank: int | None = None) -> None:
        self._axes = read_axes(axes)
        self._world_size, self._rank = as_integer(world_size), rank
        if world_size is not None and (self._world_size or 0) < 1:
            raise ValueError(f"world_size={shorten(repr(world_size))} is no size. Pass a positive integer.")
        self._mesh: tuple[ProcessGroup, DeviceMesh] | None = None
        self._view()
        if world_size is None and rank is None and world.has_group() and not world.is_loader_worker():
            from lightning_distinit.parallel import groups

            groups.make_named(self._grid)

    def __repr__(self) -> str:
        return f"<Layout {self._grid}, rank {self.rank} of {self.world_size}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mesh": None}  # Groups belong to one process.

    @property
    def world_size(self) -> int:
        return self._world_size or world.get_world_size()

    @property
    def rank(self) -> int:
        rank, size = world.get_rank() if self._rank is None else self._rank, self.world_size
        return check_index("rank", rank, size, f"a rank of a world of {size}")

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis that is not split, outermost first. These are the mesh's dimensions."""
        return dict(self._grid.sizes)

    def size(self, name: str, *more: str) -> int:
        grid, _, axes = self._view(name, *more)
        return grid.size(axes)

    def coordinate(self, name: str, *more: str) -> int:
        """This rank's position along the axis, which is its rank in the axis's group."""
        grid, rank, axes = self._view(name, *more)
        return grid.coordinate(rank, axes)

    def ranks(self, name: str, *more: str) -> list[int]:
        """The global ranks that differ from this one only along the axis."""
        grid, rank, axes = self._view(name, *more)
        return grid.ranks(rank, axes)

    def orthogonal_ranks(self, name: str, *more: str) -> list[int]:
        """The global ranks that have the same coordinate along the axis as this one."""
        grid, rank, axes = self._view(name, *more)
        return grid.ranks(rank, grid.others(axes))

    def pipeline(self, name: str = "pipe") -> Pipeline:
        """This rank's ``stage``, its ``previous`` and ``next`` rank, and those ``before`` and ``after``."""
        grid, rank, axes = self._view(name)
        return grid.pipeline(rank, axes)

    def group(self, name: str, *more: str) -> "ProcessGroup":
        """The process group of ``ranks(name, ...)``. If it is new, its members must all ask for it."""
        return self._group(self._grid.axes([name, *more]))

    def orthogonal_group(self, name: str, *more: str) -> "ProcessGroup":
        """The process group of ``orthogonal_ranks(name, ...)``. If it is new, its members must all ask."""
        grid, _, axes = self._view(name, *more)
        return self._group(grid.others(axes))

    def name_of(self, group: "ProcessGroup") -> str:
        """The name of one of this layout's groups. Axes that have no name together are joined by ``+``."""
        grid = self._live_grid()
        import torch.distributed as dist

        from lightning_distinit.parallel import groups

        world.place_in(group)
        ranks = dist.get_process_group_ranks(groups.default_group() if group is None else group)
        # A group's first and last rank differ along every axis that it spans.
        first, last = min(ranks), max(ranks)
        spanned = [
            axis for axis in grid.sizes if grid.coordinate(first, [axis]) < grid.coordinate(last, [axis])
        ]
        for names in (*([name] for name in grid.names), spanned):
            if groups.existing(grid, grid.axes(names)) is group:
                return "+".join(names)
        raise ValueError(
            f"The group of ranks {shorten(str(ranks))} has no name in {self}. Pass one from its group()."
        )

    @property
    def mesh(self) -> "DeviceMesh":
        """A mesh of ``shape``, made of this layout's groups, on the default group's type of device."""
        grid = self._live_grid()
        from lightning_distinit.parallel import groups

        if self._mesh is None or self._mesh[0] is not groups.default_group():
            self._mesh = groups.default_group(), groups.mesh_of(grid)
        return self._mesh[1]

    @property
    def _grid(self) -> Grid:
        # This is not cached, because the world grows when Lightning starts the other ranks from this one.
        return self._axes.fitted(self.world_size)

    def _view(self, *names: str) -> tuple[Grid, int, tuple[str, ...]]:
        grid = self._grid
        return grid, self.rank, grid.axes(names)

    def _live_grid(self) -> Grid:
        """The grid, after checking that it describes this process and its group."""
        world.require_group("A layout's group or mesh")
        rank, size = world.place_in(None)
        if (rank, size) != (self.rank, self.world_size):
            raise ValueError(
                f"This layout is for rank {self.rank} of {self.world_size}, but this process is rank {rank}"
                f" of {size}. For groups and a mesh, leave out world_size and rank."
            )
        return self._grid

    def _group(self, axes: Sequence[str]) -> "ProcessGroup":
        grid = self._live_grid()
        from lightning_distinit.parallel import groups

        return groups.group_of(grid, axes)
