"""Reads this process's cgroup CPU quota, as set by ``docker --cpus`` or a Kubernetes limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def cpu_quota(proc: Path = Path("/proc/self")) -> float | None:
    """The tightest limit on this process's group or one above it, in CPUs. None if there is none."""
    with suppress(OSError, ValueError):
        return min(filter(None, map(_limit, _groups(proc))), default=None)
    return None


def _groups(proc: Path) -> Iterator[Path]:
    memberships = {}
    for line in (proc / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        if kind in memberships and (kind == "cgroup2" or "cpu" in options):
            root, point = mount.split(" ")[3:5]
            group = memberships[kind]
            # A container is often shown only its own group, at the mount point.
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(point, folder) for folder in (inside, *inside.parents))


def _limit(group: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # "max" is no limit, and so is -1.
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            return quota / period if quota > 0 and period > 0 else None
    return None
