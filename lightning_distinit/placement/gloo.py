"""Keeps gloo's socket thread from spinning on a rank that has one CPU to itself.

That thread polls a lock which the sending thread holds. When a reply wakes it, it preempts the holder and
spins for the rest of its time slice. Under ``SCHED_BATCH`` a thread that wakes preempts nobody. But then it
also waits out the slice of any other process on the CPU, which costs more, so the policy follows the load.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lightning_distinit.placement import cpus

#: Other processes may take this part of the CPU's time before it counts as shared.
_MOST_FOR_OTHERS = 0.25
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0


class GlooScheduling:
    """Switches the socket threads between the two policies. A policy that the user chose stays."""

    def __init__(self, only_cpu: Callable[[], int | None]) -> None:
        """``only_cpu`` gives the CPU that we have bound the rank to, if that is a single one."""
        self._only_cpu = only_cpu
        self._batched: set[int] = set()
        self._follower: threading.Thread | None = None

    def update(self) -> None:
        """Call when a group has been made."""
        if self._only_cpu() is None or not self._set_policy(is_alone=True):
            return
        if not (self._follower and self._follower.is_alive()):
            self._follower = threading.Thread(target=self._follow_load, name="distinit-gloo", daemon=True)
            self._follower.start()

    def _set_policy(self, *, is_alone: bool) -> bool:
        """Returns whether there is a socket thread."""
        has_found = False
        for thread in cpus.threads():
            with suppress(OSError):
                if Path(f"/proc/self/task/{thread}/comm").read_bytes() != b"gloo_tcp_loop\n":
                    continue
                has_found, policy = True, os.sched_getscheduler(thread)
                if is_alone and policy == os.SCHED_OTHER:
                    os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
                    self._batched.add(thread)
                elif not is_alone and policy == os.SCHED_BATCH and thread in self._batched:
                    os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
        return has_found

    def _follow_load(self) -> None:
        pause, was_alone = _SHORTEST_PAUSE, True
        while (cpu := self._only_cpu()) is not None:
            is_alone = _others_share(cpu, pause) < _MOST_FOR_OTHERS
            if not self._set_policy(is_alone=is_alone):
                return
            pause = min(2 * pause, _LONGEST_PAUSE) if is_alone == was_alone else _SHORTEST_PAUSE
            was_alone = is_alone
        self._set_policy(is_alone=False)


def _others_share(cpu: int, seconds: float) -> float:
    """The part of the next seconds in which the CPU works, but not for this process."""
    start, before = time.monotonic(), time.process_time() + _unworked_seconds(cpu)
    time.sleep(seconds)
    return 1 - (time.process_time() + _unworked_seconds(cpu) - before) / (time.monotonic() - start)


def _unworked_seconds(cpu: int) -> float:
    """Idle, or taken by a hypervisor. Where the kernel doesn't say, that time counts as others'."""
    with suppress(OSError, ValueError), Path("/proc/stat").open() as lines:
        for line in lines:
            if line.startswith(f"cpu{cpu} "):
                idle, waiting_for_disk, _, _, stolen = map(int, line.split()[4:9])
                return (idle + waiting_for_disk + stolen) / os.sysconf("SC_CLK_TCK")
    return 0.0
