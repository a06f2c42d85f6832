"""Reads this host's software versions, resource limits and InfiniBand adapters."""

import os
import platform
import re
import sys
import zlib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from lightning_distinit.gpu import nvml
from lightning_distinit.placement.quota import cpu_quota

_CAP_IPC_LOCK = 14


def boot_id() -> str:
    return f"{zlib.crc32(_read(Path('/proc/sys/kernel/random/boot_id')).encode()):08x}"


def versions() -> dict[str, str]:
    """The versions that can be read without importing torch or Lightning."""
    found = {"Python": platform.python_version(), "driver": nvml.driver_version()}
    for label, names in (
        ("Lightning", ("lightning", "pytorch-lightning")),
        ("lightning-distinit", ("lightning-distinit",)),
    ):
        for name in names:
            with suppress(metadata.PackageNotFoundError):
                found.setdefault(label, metadata.version(name))
    return {name: version for name, version in found.items() if version}


def processor() -> str:
    match = re.search(r"^model name\s*:\s*(.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else platform.machine()


def limits() -> dict[str, Any]:
    """The resource limits, on Linux only. Other systems' low defaults are no sign of trouble."""
    if sys.platform != "linux":
        return {}
    import resource

    def soft(kind: int) -> int | None:
        value = resource.getrlimit(kind)[0]
        return None if value == resource.RLIM_INFINITY else value

    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", _read(Path("/proc/self/status")), re.MULTILINE)
    may_lock_all = capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    shm_free: int | None = 0
    with suppress(OSError):
        shm = os.statvfs("/dev/shm")
        shm_free = shm.f_bavail * shm.f_frsize if shm.f_blocks else None  # A size of 0 means no limit.
    return {
        "open_files": soft(resource.RLIMIT_NOFILE),
        "locked_memory_bytes": None if may_lock_all else soft(resource.RLIMIT_MEMLOCK),
        "shm_free_bytes": shm_free,
        "cpu_quota": cpu_quota(),
    }


def allow_more_files(count: int) -> None:
    """Raise the open-file limit, so that the doctor's own connections don't count against the job's."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def infiniband(root: Path = Path("/sys/class/infiniband")) -> list[str]:
    """The adapters with an active InfiniBand port. sysfs also lists Ethernet cards, which are skipped."""
    return sorted(
        {
            port.parents[1].name
            for port in root.glob("*/ports/*")
            if _read(port / "state").endswith(" ACTIVE") and _read(port / "link_layer") == "InfiniBand"
        }
    )


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
