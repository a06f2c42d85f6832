"""Collectives for Python objects. A single process needs no group, and doesn't load torch."""

from typing import TYPE_CHECKING, TypeVar

from lightning_distinit.integers import check_index
from lightning_distinit.parallel import world

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from lightning_distinit.parallel.transport import Transport

_Object = TypeVar("_Object")


def barrier(group: "ProcessGroup | None" = None) -> None:
    """Wait until every rank of the group has called this."""
    if transport := _transport("barrier", group):
        transport.barrier()


def broadcast(obj: _Object, src: int = 0, group: "ProcessGroup | None" = None) -> _Object:
    """The object that ``src``, a rank within the group, passed. What the others pass is ignored."""
    if transport := _transport("broadcast", group):
        return transport.broadcast(obj, src)
    check_index("src", src, 1, "a rank of this group of 1")
    return obj


def all_gather(obj: _Object, group: "ProcessGroup | None" = None) -> list[_Object]:
    """Every rank's object, in the order of the group's ranks."""
    if transport := _transport("all_gather", group):
        return transport.all_gather(obj)
    return [obj]


def gather(obj: _Object, dst: int = 0, group: "ProcessGroup | None" = None) -> list[_Object] | None:
    """Every rank's object on ``dst``, a rank within the group, and ``None`` on the others."""
    if transport := _transport("gather", group):
        return transport.gather(obj, dst)
    check_index("dst", dst, 1, "a rank of this group of 1")
    return [obj]


def _transport(name: str, group: "ProcessGroup | None") -> "Transport | None":
    place = world.place_in(group)
    if place.size == 1:
        return None
    world.require_group(f"{name}()")
    from lightning_distinit.parallel.transport import Transport

    return Transport(group, place)
