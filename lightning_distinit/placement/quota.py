"""Reads this process's cgroup CPU quota, as set by ``docker --cpus`` or a Kubernetes limit."""

from contextlib import suppress
from pathlib import Path

from lightning_distinit.cgroups import cgroup_folders


def cpu_quota(proc: Path = Path("/proc/self")) -> float | None:
    """The tightest limit on this process's group or one above it, in CPUs. None if there is none."""
    with suppress(OSError, ValueError):
        return min(filter(None, map(_limit, cgroup_folders("cpu", proc))), default=None)
    return None


def _limit(group: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # "max" is no limit, and so is -1.
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            return quota / period if quota > 0 and period > 0 else None
    return None
