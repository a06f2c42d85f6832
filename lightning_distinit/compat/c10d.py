"""torch's process groups."""

from collections.abc import Iterator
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
