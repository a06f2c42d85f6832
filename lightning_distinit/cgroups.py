"""Finds the folders of a process's control groups, in either version of the interface."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(controller: str, proc: Path) -> Iterator[Path]:
    """Those of the process's own group and of each above it. ``proc`` is its folder in ``/proc``."""
    memberships = {}
    for line in (proc / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        if kind in memberships and (kind == "cgroup2" or controller in options):
            root, point = mount.split(" ")[3:5]
            group = memberships[kind]
            # A container is often shown only its own group, at the mount point.
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(point, folder) for folder in (inside, *inside.parents))
