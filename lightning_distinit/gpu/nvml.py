"""Queries NVIDIA's management library. If it is missing, every function returns an empty result.

GPUs are found by UUID or PCI id, never by index: NVML ignores ``CUDA_VISIBLE_DEVICES``, and its order can
differ from CUDA's.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_ulong, sizeof
from typing import Any

_WORD_BITS = 8 * sizeof(c_ulong)


def pci_id(uuid: str) -> str | None:
    """The PCI id of the GPU with this UUID, or of a MIG slice's parent. The UUID's prefix is optional."""
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    with suppress(Exception), _session() as nvml:
        for prefix in ("GPU-", "MIG-"):
            with suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByUUID(prefix + bare)
                if prefix == "MIG-":
                    handle = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
                return _address(nvml, handle)
    return None


def local_cpus(cpu_count: int) -> dict[str, frozenset[int]]:
    """The CPUs next to each GPU that this process may open, by PCI id. Empty where NVML can't say."""
    found: dict[str, frozenset[int]] = {}
    with suppress(Exception), _session() as nvml:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                address = _address(nvml, handle)
                found[address] = frozenset()
                words = nvml.nvmlDeviceGetCpuAffinity(handle, -(-cpu_count // _WORD_BITS))
                mask = sum(word << (_WORD_BITS * position) for position, word in enumerate(words))
                found[address] = frozenset(cpu for cpu in range(cpu_count) if mask >> cpu & 1)
    return found


def driver_version() -> str:
    with suppress(Exception), _session() as nvml:
        version = nvml.nvmlSystemGetDriverVersion()
        return version.decode() if isinstance(version, bytes) else str(version)
    return ""


@contextmanager
def _session() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()  # NVML counts these calls, so our shutdown doesn't affect another library.
    try:
        yield pynvml
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _address(nvml: Any, handle: object) -> str:
    """NVML writes ``00000000:0F:00.0`` where sysfs writes ``0000:0f:00.0``."""
    bus_id = nvml.nvmlDeviceGetPciInfo(handle).busId
    domain, _, rest = (bus_id.decode() if isinstance(bus_id, bytes) else bus_id).partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"
