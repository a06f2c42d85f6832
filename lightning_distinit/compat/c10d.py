"""torch's process groups."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_distinit.compat.patching import patch


def collective_count() -> int:
    """How many collectives this rank has begun in the default group; 0 if torch doesn't say."""
    with suppress(AttributeError, RuntimeError):
        group: Any = dist.group.WORLD
        return int(group._get_sequence_number_for_group())
    return 0


def default_group_timeout(device: object) -> timedelta | None:
    """The default group's timeout on this device, or ``None``. A new group doesn't inherit it."""
    with suppress(AttributeError, RuntimeError):
        group: Any = dist.group.WORLD
        timeout: timedelta = group._get_backend(device).options._timeout
        return timeout
    return None


def supply_store(undo: ExitStack, new_store: Callable[[], dist.Store], own_rank: int, size: int) -> None:
    """Give ``init_process_group`` our store where it would open one from the environment's variables.

    Lightning, DeepSpeed and Accelerate make that call themselves, and none of them has a hook for a store.
    With torch's own store, a second group would read the first one's stale addresses.
    """
    stock: Any = getattr(distributed_c10d, "rendezvous", None)

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        if url != "env://" or world_size not in (-1, size):
            return stock(url, rank, world_size, **options)
        return iter([(new_store(), own_rank if rank == -1 else rank, size)])

    if stock is not None:
        patch(undo, distributed_c10d, "rendezvous", rendezvous)


@contextmanager
def making_group_among_members(name: str) -> Iterator[None]:
    """Let ``new_group`` work when only the new group's members call it.

    torch names a group by how many groups the rank is in already, so members that differ in that never find
    each other. And while the default group is bound to a GPU, torch splits NCCL's communicator, which needs
    every rank.
    """
    with ExitStack() as undo:
        if hasattr(distributed_c10d, "_process_group_name"):
            patch(undo, distributed_c10d, "_process_group_name", lambda *args, **kwargs: name)
        group: Any = dist.group.WORLD
        undo.callback(setattr, group, "bound_device_id", group.bound_device_id)
        group.bound_device_id = None
        yield


def default_store() -> dist.Store | None:
    with suppress(AttributeError, RuntimeError, ValueError):
        return distributed_c10d._get_default_store()
    return None
