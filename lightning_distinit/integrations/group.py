"""Lets a strategy make the process group as it would without us, but on the rendezvous store."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from lightning_distinit import session, startup
from lightning_distinit.compat import lightning_group, lightning_setup
from lightning_distinit.integrations import packages


@contextmanager
def making_group(strategy: object, backend: str) -> Iterator[None]:
    """Surrounds the strategy's own code, whose arguments for torch differ between versions of Lightning."""
    own, timeout = session.current(), lightning_setup.timeout_of(strategy)
    if own.launch is None or own.device is None:  # The user has called the hook outside a run.
        yield
        return
    if own.launch.world_size == 1:
        # Lightning would bind the group to this GPU for good, and the next Trainer may ask for another.
        startup.make_group(own, backend, timeout)
    if dist.is_initialized():
        if own.teardown.owns_group:
            startup.adopt_group(own, timeout)  # The device may be a new one.
        yield
        return
    fabric_package = packages.package_of(type(strategy)).fabric
    with startup.making_group(own, timeout), lightning_group.without_side_effects(fabric_package):
        yield
    startup.make_group(own, backend, timeout)  # For a strategy that has made none.
