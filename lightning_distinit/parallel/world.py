"""This process's rank, from the process group or, before there is one, from the launch. Loads no torch."""

import os
import sys
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

from lightning_distinit import session
from lightning_distinit.errors import shorten
from lightning_distinit.launch import exports

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Place(NamedTuple):
    """A rank, and the size of its group."""

    rank: int
    size: int


def get_rank(group: "ProcessGroup | None" = None) -> int:
    """This process's rank in the group, or in the whole job."""
    return place_in(group).rank


def get_world_size(group: "ProcessGroup | None" = None) -> int:
    """The number of ranks in the group, or in the whole job."""
    return place_in(group).size


def is_main() -> bool:
    """Whether this is rank 0 of the whole job."""
    return get_rank() == 0


def is_distributed() -> bool:
    """Whether the job has several ranks, even if they have not connected yet."""
    return get_world_size() > 1


def main_only(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """Decorates a function that only rank 0 runs. On the others, a call returns ``None`` at once."""
    if not callable(function):
        raise TypeError(f"main_only got {shorten(repr(function))}. Write @main_only above a function.")

    @wraps(function)
    def on_main(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        return function(*args, **kwargs) if is_main() else None

    return on_main


def has_group() -> bool:
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def is_loader_worker() -> bool:
    """A forked worker has a copy of its rank's groups, without the threads that serve them."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def place_in(group: "ProcessGroup | None") -> Place:
    if group is not None:
        return _place_in_subgroup(group)
    if has_group():
        import torch.distributed as dist

        return Place(dist.get_rank(), dist.get_world_size())
    return _place_in_launch(os.getpid(), tuple(session.current().launch_variables().items()))


def require_group(action: str) -> None:
    """Raise unless this process can talk to the other ranks."""
    if is_loader_worker():
        raise RuntimeError(f"{action} is for a rank's own process. Move it out of the DataLoader worker.")
    if not has_group():
        rank, size = place_in(None)
        raise RuntimeError(
            f"{action} needs a process group, and rank {rank} of {size} has none. Call"
            " lightning_distinit.init() first, or move the call to after the Trainer, Fabric or Accelerator"
            " has started."
        )


def _place_in_subgroup(group: object) -> Place:
    import torch.distributed as dist

    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {get_rank()} is not in this group. Make the call only on its members.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group={shorten(repr(group))} is not a process group. Pass layout.group(name), a group from"
            " torch.distributed, or None for all ranks."
        )
    try:
        return Place(dist.get_rank(group), dist.get_world_size(group))
    except ValueError as error:
        raise ValueError("This group has been destroyed. Pass one that was made since.") from error


@lru_cache(maxsize=1)
def _place_in_launch(pid: int, variables: tuple[tuple[str, str], ...]) -> Place:
    """The arguments are the cache's key: reading the launch opens files, and a script may ask every step."""
    launch = session.current().detect_launch()
    if not launch.is_external and exports.is_exported(os.environ, "RANK"):
        # A rank's own children, such as loader workers, answer for that rank.
        rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        if rank.isdecimal() and size.isdecimal():
            return Place(int(rank), int(size))
    return Place(launch.rank, launch.world_size)
