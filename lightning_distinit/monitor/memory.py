"""A rank's memory use and its limit, kept by its monitor for the case that the rank is killed."""

import os
import re
from collections import deque
from contextlib import suppress
from pathlib import Path

from lightning_distinit.cgroups import cgroup_folders

#: The files with a cgroup's limit, its use and its count of kills, in versions 2 and 1 of the interface.
_FILES = (
    ("memory.max", "memory.current", "memory.events"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control"),
)
#: The kernel counts a kill at once, and a large process takes some seconds to die.
_SAMPLES_KEPT = 10


class MemoryWatch:
    """``sample`` reads three small files."""

    def __init__(self, proc: Path) -> None:
        """``proc`` is the rank's folder in ``/proc``."""
        self._page, self._statm = os.sysconf("SC_PAGE_SIZE"), proc / "statm"
        self._limit = self._page * os.sysconf("SC_PHYS_PAGES")
        self._use_file: Path | None = None
        self._kills_file: Path | None = None
        with suppress(OSError, ValueError):
            for folder in cgroup_folders("memory", proc):
                for limit, use, kills in _FILES:
                    if self._kills_file is None and (folder / kills).exists():
                        self._kills_file = folder / kills
                    if 0 < (size := _number(folder / limit)) < self._limit:
                        self._limit, self._use_file = size, folder / use
        self._resident = self._used = 0
        self._kills: deque[int] = deque(maxlen=_SAMPLES_KEPT)

    def sample(self) -> None:
        if pages := _number(self._statm, r"\d+ (\d+)"):
            self._resident, self._used = pages * self._page, _number(self._use_file)
            self._kills.append(self._count_kills())

    def has_run_out(self) -> bool:
        """Whether the kernel has just killed a process of the rank's cgroup for lack of memory."""
        return bool(self._kills) and self._count_kills() > self._kills[0]

    def describe(self) -> str:
        if self._use_file is None:
            return f"it last used {_size(self._resident)} of the machine's {_size(self._limit)}"
        used, limit = _size(self._used), _size(self._limit)
        return f"it last used {_size(self._resident)}, and its cgroup {used} of its limit of {limit}"

    def _count_kills(self) -> int:
        return _number(self._kills_file, r"(?m)^oom_kill (\d+)")


def _number(file: Path | None, pattern: str = r"(\d+)") -> int:
    with suppress(OSError):
        if file and (found := re.search(pattern, file.read_text())):
            return int(found[1])
    return 0


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
