"""The process groups and the mesh of a grid.

A group is made by its members alone, under a name that follows from its ranks. So ranks outside it take no
part and can't fall out of step, and a rank makes one call per axis however large the world is.
"""

import hashlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_distinit import session
from lightning_distinit.compat import c10d
from lightning_distinit.parallel import backends
from lightning_distinit.parallel.collectives import all_gather
from lightning_distinit.parallel.crossing import needless_crossing
from lightning_distinit.parallel.grid import Grid


@dataclass
class Subgroups:
    """What layouts have made under one default group. It keeps no group alive that torch has destroyed."""

    groups: WeakValueDictionary[str, dist.ProcessGroup] = field(default_factory=WeakValueDictionary)
    grids: set[str] = field(default_factory=set)


def default_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def make_named(grid: Grid) -> None:
    """On all ranks together: check that they agree on the grid, and make the group of each of its names."""
    made, own = _current(), str(grid)
    if own in made.grids:
        return
    node = os.environ.get("NODE_RANK") or socket.gethostname()
    grids, nodes = zip(*all_gather((own, node)), strict=True)
    for rank, other in enumerate(grids):
        if other != grids[0]:
            raise ValueError(f"Rank 0 has {grids[0]}, but rank {rank} has {other}. Give all the same layout.")
    if dist.get_rank() == 0 and (warning := needless_crossing(grid, nodes)):
        session.current().warn_once(warning)
    for name in grid.names:
        group_of(grid, grid.axes([name]))
    made.grids.add(own)


def mesh_of(grid: Grid) -> DeviceMesh:
    make_named(grid)
    ranks = torch.arange(grid.world_size, dtype=torch.int, device="cpu").view(*grid.sizes.values())
    groups = [group_of(grid, [axis]) for axis in grid.sizes]
    return DeviceMesh.from_group(groups, backends.mesh_device_type(), ranks, mesh_dim_names=tuple(grid.sizes))


def group_of(grid: Grid, axes: Sequence[str]) -> dist.ProcessGroup:
    """This rank's group along these axes. If it is new, this waits for its other members."""
    if (group := existing(grid, axes)) is None:
        name, ranks = _name(grid, axes), grid.ranks(dist.get_rank(), axes)
        timeout = c10d.default_group_timeout(backends.message_device(None))
        device = backends.bound_device()
        with c10d.making_group_among_members(name):
            group = dist.new_group(
                ranks, timeout, use_local_synchronization=True, group_desc="+".join(axes), device_id=device
            )
        _current().groups[name] = group
        session.current().binding.watch_load()
    return group


def existing(grid: Grid, axes: Sequence[str]) -> dist.ProcessGroup | None:
    if grid.size(axes) == grid.world_size > 1:
        return default_group()
    return _current().groups.get(_name(grid, axes))


def _current() -> Subgroups:
    return session.current().subgroups.setdefault(default_group(), Subgroups())


def _name(grid: Grid, axes: Sequence[str]) -> str:
    """Equal for the same ranks. But each axis of size 1 has its own group, so that its name can be found."""
    first, steps = grid.steps(dist.get_rank(), axes)
    return hashlib.sha256(f"{first} {steps or ' '.join(axes)}".encode()).hexdigest()[:40]
