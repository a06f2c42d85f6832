"""Keeps gloo's socket thread from spinning on a rank that has one CPU.

That thread polls a lock which the sending thread holds. When a reply wakes it, it preempts the holder and
spins for the rest of its time slice. Under ``SCHED_BATCH`` a thread that wakes preempts nobody. But then it
also waits out the slice of any other process on the CPU, which costs more, so the policy follows the load.
"""

import os
from contextlib import suppress
from pathlib import Path

from lightning_distinit.placement import cpus


class GlooScheduling:
    """Switches the socket threads between the two policies. A policy that the user chose stays."""

    def __init__(self) -> None:
        self._batched: set[int] = set()

    def set_policy(self, *, is_batch: bool) -> None:
        for thread in cpus.threads() if is_batch or self._batched else ():
            with suppress(OSError):
                if Path(f"/proc/self/task/{thread}/comm").read_bytes() != b"gloo_tcp_loop\n":
                    continue
                policy = os.sched_getscheduler(thread)
                if is_batch and policy == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                    self._batched.add(thread)
                elif not is_batch and policy == os.SCHED_BATCH and thread in self._batched:
                    os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
        if not is_batch:
            self._batched.clear()
