"""The CPU masks of this process's threads."""

import inspect
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

#: A thread that starts during a sweep may inherit the old mask. The next sweep finds it.
_SWEEPS = 8


def current_cpus() -> frozenset[int]:
    """The CPUs that this thread may run on now. Empty off Linux."""
    return cpus_of(0) if hasattr(os, "sched_getaffinity") else frozenset()


def cpus_of(thread: int) -> frozenset[int]:
    """The real CPUs of any thread or process, even while ``os`` is patched. Empty if it has ended."""
    with suppress(OSError):
        return frozenset(inspect.unwrap(os.sched_getaffinity)(thread))
    return frozenset()


def reachable(cpus: frozenset[int]) -> frozenset[int]:
    """Those of ``cpus`` that this process's cpuset has. Empty if there is none."""
    before = current_cpus()
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
        granted = current_cpus()
        os.sched_setaffinity(0, before)
        return granted
    return frozenset()


def move_threads(cpus: frozenset[int]) -> None:
    """Put every thread on ``cpus``. The kernel moves only one for each call."""
    os.sched_setaffinity(0, cpus)
    for thread in _sweep("self"):
        with suppress(OSError):  # It has ended, or it is one of the kernel's, which stay where they are.
            os.sched_setaffinity(thread, cpus)


def swap_masks(pid: int, old: Collection[frozenset[int]], new: frozenset[int]) -> None:
    """Move those of a process's threads that have one of the ``old`` masks."""
    for thread in _sweep(pid):
        with suppress(OSError):
            if cpus_of(thread) in old:
                os.sched_setaffinity(thread, new)


def threads(process: int | str = "self") -> set[int]:
    with suppress(OSError):
        return {int(path.name) for path in Path(f"/proc/{process}/task").iterdir()}
    return set()


def _sweep(process: int | str) -> Iterator[int]:
    seen: set[int] = set()
    for _ in range(_SWEEPS):
        unseen = threads(process) - seen
        if not unseen:
            return
        yield from unseen
        seen |= unseen
