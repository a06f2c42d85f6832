"""Measures who uses a rank's CPUs, and how long the rank waits for them, from the kernel's counters."""

import os
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from lightning_distinit.placement.cpus import cpus_of, threads


@dataclass(frozen=True)
class Load:
    """Averages over an interval, in CPUs: 1.0 is one CPU for the whole of it."""

    others: float = 0.0  #: The use of the rank's CPUs by all other processes.
    children: float = 0.0  #: At least the part of that which is the rank's own, such as its loader workers'.
    waiting: float = 0.0  #: The time that the rank's threads and children were ready to run, but had no CPU.


@dataclass(frozen=True)
class Counters:
    """Seconds so far. Those of threads and processes are by id, because these come and go."""

    clock: float
    not_others: float
    children: dict[int, float]
    waiting: dict[int, float]
    cpus: int

    def since(self, start: "Counters") -> Load:
        seconds = self.clock - start.clock
        return Load(
            others=(seconds * self.cpus - (self.not_others - start.not_others)) / seconds,
            children=_growth(start.children, self.children) / seconds,
            waiting=_growth(start.waiting, self.waiting) / seconds,
        )


class Descendants:
    """Finds this process's descendants. Not every kernel lists them, so it reads each process once."""

    def __init__(self) -> None:
        self.other_ranks: Collection[int] = ()
        """Children that are ranks themselves. They and their own descendants are left out."""
        self._parents: dict[int, int] = {}

    def find(self) -> list[int]:
        with suppress(OSError):
            pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208  # Faster.
            known = self._parents
            self._parents = {pid: known[pid] if pid in known else _parent(pid) for pid in pids}
        children = defaultdict(list)
        for pid, parent in self._parents.items():
            if pid not in self.other_ranks:
                children[parent].append(pid)
        found = children.pop(os.getpid(), [])
        for pid in found:
            found += children.pop(pid, [])
        return found


def read_counters(cpus: frozenset[int], descendants: Descendants | None) -> Counters:
    """Without ``descendants``, it reads only the cheap counters, which give ``Load.others``.

    All the time of a descendant that may run on ``cpus`` counts as spent there.
    """
    children, waiting = {}, {}
    if descendants:
        near = [pid for pid in descendants.find() if not cpus.isdisjoint(cpus_of(pid))]
        ticks = os.sysconf("SC_CLK_TCK")
        # The last two fields hold the time of the children that a process has waited for.
        children = {pid: sum(map(int, _status(pid)[11:15])) / ticks for pid in near}
        children[os.getpid()] = sum(os.times()[2:4])
        waiting = {task: _waited(task) for task in (*threads(), *near)}
    return Counters(time.monotonic(), time.process_time() + _unworked(cpus), children, waiting, len(cpus))


def _growth(before: dict[int, float], after: dict[int, float]) -> float:
    return sum(max(0.0, seconds - before.get(task, 0.0)) for task, seconds in after.items())


def _unworked(cpus: frozenset[int]) -> float:
    """Idle, or taken by a hypervisor. Where the kernel doesn't say, that time counts as others'."""
    names = {b"cpu%d" % cpu for cpu in cpus}
    rows = (line.split(maxsplit=9) for line in _read("/proc/stat").splitlines() if line.startswith(b"cpu"))
    ticks = sum(int(field) for row in rows if row[0] in names for field in (*row[4:6], *row[8:9]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _waited(task: int) -> float:
    """A thread's time on a run queue. Zero where the kernel doesn't count it."""
    fields = _read(f"/proc/{task}/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def _parent(pid: int) -> int:
    fields = _status(pid)
    return int(fields[1]) if fields else 0


def _status(pid: int) -> list[bytes]:
    """The fields after the process's name, or none if it has ended."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123  # Faster.
        return file.read()
    return b""
