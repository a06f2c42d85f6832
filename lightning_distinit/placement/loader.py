"""Moves a DataLoader's workers to their CPUs: their rank's, and those that the plan leaves to no rank."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from torch.utils.data import DataLoader

from lightning_distinit.placement.cpus import cpus_of, move_threads


@dataclass(frozen=True)
class _WorkerStart:
    """A ``worker_init_fn`` that binds the worker, and then calls the one that it replaced."""

    cpus: frozenset[int]
    rank_pid: int
    original: Callable[[int], None] | None
    seed: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        with suppress(OSError):  # The worker still has the mask that it inherited.
            move_threads(self.cpus | cpus_of(self.rank_pid))  # The rank's mask may be wide for now.
        if start := self.original or self.seed:  # Last, so that a user who binds workers wins.
            start(worker_id)


def bind_workers(loader: object, cpus: frozenset[int]) -> None:
    """Make a DataLoader's workers move to ``cpus`` when they start. With no CPUs, undo that."""
    if not isinstance(loader, DataLoader) or not getattr(loader, "num_workers", 0):
        return
    start = loader.worker_init_fn
    original = start.original if isinstance(start, _WorkerStart) else start
    if cpus:
        seed = None if original else _lightning_seeding()
        loader.worker_init_fn = _WorkerStart(cpus, os.getpid(), original, seed)
    elif start is not original:
        loader.worker_init_fn = original


def oversubscription(loader: object, cpus: frozenset[int]) -> str | None:
    """A warning, if a DataLoader has more workers than CPUs."""
    if not isinstance(loader, DataLoader) or not 0 < len(cpus) < loader.num_workers:
        return None
    return (
        f"num_workers={loader.num_workers} oversubscribes this rank's {len(cpus)} CPUs. Unless the workers"
        f" mostly wait for I/O, use num_workers={len(cpus)} or fewer, or ask for more CPUs (srun"
        " --cpus-per-task)."
    )


def _lightning_seeding() -> Callable[[int], None] | None:
    """What ``seed_everything(workers=True)`` asks for. Lightning adds it only where none is set."""
    if not int(os.environ.get("PL_SEED_WORKERS", "0")):
        return None
    seeding = import_module(
        f"{'lightning.' if 'lightning' in sys.modules else 'lightning_'}fabric.utilities.seed"
    )
    return partial(seeding.pl_worker_init_function, rank=getattr(seeding.rank_zero_only, "rank", None))
