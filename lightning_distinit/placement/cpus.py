"""The CPU masks of this process's threads."""

import os
from contextlib import suppress
from pathlib import Path

#: A thread that starts during a sweep may inherit the old mask. The next sweep finds it.
_SWEEPS = 8


def current_cpus() -> frozenset[int]:
    """The CPUs that this thread may run on now. Empty off Linux."""
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else frozenset()


def move_threads(cpus: frozenset[int]) -> None:
    """Put every thread on ``cpus``. The kernel moves only one for each call."""
    os.sched_setaffinity(0, cpus)
    moved: set[int] = set()
    for _ in range(_SWEEPS):
        unmoved = threads() - moved
        if not unmoved:
            return
        for thread in unmoved:
            with suppress(OSError):  # It has ended, or it is one of the kernel's, which stay where they are.
                os.sched_setaffinity(thread, cpus)
        moved |= unmoved


def threads() -> set[int]:
    with suppress(OSError):
        return {int(path.name) for path in Path("/proc/self/task").iterdir()}
    return set()
