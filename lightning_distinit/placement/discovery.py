"""Reads this machine's topology from sysfs, and from NVML for GPUs that sysfs doesn't list."""

import os
import platform
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lightning_distinit.gpu import nvml
from lightning_distinit.placement.machine import Gpu, Machine
from lightning_distinit.ranges import parse_ranges

#: PCI vendors and their GPUs' classes. Only the first vendor that is present counts, because a second
#: vendor's device is built-in graphics.
_GPU_CLASSES = {
    "0x10de": ("0x0300", "0x0302"),  # NVIDIA
    "0x1002": ("0x0300", "0x0380", "0x1200"),  # AMD
}
_BRIDGE_CLASS = "0x06"
#: A core rated below this fraction of the best is an efficiency core. Cores of one design differ by less.
_EFFICIENCY_CAPACITY = 0.8

SYSFS = Path("/sys")


def discover(
    allowed: frozenset[int] = frozenset(), gpus: Collection[str] | None = None, sysfs: Path = SYSFS
) -> Machine:
    """The whole machine, whatever part of it this process may use, so that all ranks see the same one.

    It includes the ``allowed`` CPUs even if sysfs is missing or a container's copy omits them. ``gpus`` are
    the PCI ids that a job uses; with None, NVML is asked for its GPUs.
    """
    machine = _processors(sysfs / "devices", allowed)
    if gpus is not None and not gpus:
        return machine
    from_nvml = nvml.local_cpus(max(machine.cpus) + 1) if gpus is None else None
    found = _pci_gpus(sysfs / "bus/pci/devices", machine, gpus or from_nvml or ())
    missing = set(gpus or ()) - found.keys()
    if missing:
        from_nvml = nvml.local_cpus(max(machine.cpus) + 1)
        # Ranks that each see only their own GPU get different answers, and would make different plans.
        if not all(from_nvml.get(pci) for pci in missing):
            from_nvml = None
    for pci, cpus in (from_nvml or {}).items():
        local = cpus & machine.cpus or machine.cpus
        found.setdefault(pci, Gpu(pci, -1 if local == machine.cpus else machine.nodes_of(local)[0], local))
    return replace(machine, gpus=tuple(found[pci] for pci in sorted(found)))


def _processors(devices: Path, allowed: frozenset[int]) -> Machine:
    root = devices / "system/cpu"
    cpus = _cpu_list(root / "online") | allowed or frozenset(range(os.cpu_count() or 1))

    def topology(name: str) -> Callable[[int], frozenset[int]]:
        return lambda cpu: _cpu_list(root / f"cpu{cpu}/topology/{name}")

    def l3(cpu: int) -> frozenset[int]:
        caches = (cache for cache in _list(root / f"cpu{cpu}/cache") if _read(cache / "level") == "3")
        return next((_cpu_list(cache / "shared_cpu_list") for cache in caches), frozenset())

    folders = {
        int(path.name[4:]): path
        for path in _list(devices / "system/node")
        if path.name.startswith("node") and path.name[4:].isdigit()
    }
    numa, unplaced = {}, cpus
    for node in sorted(folders):
        numa[node] = _cpu_list(folders[node] / "cpulist") & unplaced
        unplaced -= numa[node]
    if unplaced:  # A kernel built without NUMA has no nodes.
        first = min(numa, default=0)
        numa[first] = numa.get(first, frozenset()) | unplaced
    rows = {node: _read(folders[node] / "distance").split() for node in sorted(folders)}
    complete = all(len(row) == len(numa) and "".join(row).isdigit() for row in rows.values())

    siblings, package = topology("thread_siblings_list"), topology("core_siblings_list")
    return Machine(
        cores=_groups(cpus, lambda cpu: siblings(cpu) | {cpu}),
        packages=_groups(cpus, lambda cpu: package(cpu) | {cpu} if package(cpu) else cpus),
        numa=numa,
        l3=_groups(cpus, l3),
        distances={node: tuple(map(int, row)) for node, row in rows.items()} if complete else {},
        efficiency=cpus & (_cpu_list(devices / "cpu_atom/cpus") or _low_capacity(root, cpus)),
        name=platform.node(),
        source="distinit topology",
    )


def _groups(cpus: frozenset[int], group_of: Callable[[int], frozenset[int]]) -> tuple[frozenset[int], ...]:
    """Split ``cpus`` into disjoint groups, calling ``group_of`` for only one CPU of each."""
    groups, left = [], set(cpus)
    for cpu in sorted(cpus):
        if cpu in left and (group := group_of(cpu) & left):
            groups.append(group)
            left -= group
    return tuple(groups)


def _low_capacity(root: Path, cpus: frozenset[int]) -> frozenset[int]:
    rated = {cpu: int(text) for cpu in cpus if (text := _read(root / f"cpu{cpu}/cpu_capacity")).isdigit()}
    limit = _EFFICIENCY_CAPACITY * max(rated.values(), default=0)
    return frozenset(cpu for cpu, capacity in rated.items() if capacity < limit)


def _pci_gpus(root: Path, machine: Machine, known: Iterable[str]) -> dict[str, Gpu]:
    """The GPUs on the PCI bus, including those that a scheduler or container hides from NVML."""
    classes = {path: _read(path / "class") for path in _list(root)}
    # An integrated GPU (Jetson) has no PCI device, and the address that CUDA gives may be a bridge's.
    models = {
        path: (_read(path / "vendor"), _read(path / "device"))
        for path, kind in classes.items()
        if not kind.startswith(_BRIDGE_CLASS)
    }
    used = {models[root / pci] for pci in known if root / pci in models}
    paths = {path for path, model in models.items() if model in used}
    for vendor, kinds in _GPU_CLASSES.items():
        if made := {path for path in models if models[path][0] == vendor and classes[path].startswith(kinds)}:
            if not paths or paths & made:
                paths |= made
            break

    gpus = {}
    for path in paths:
        text = _read(path / "numa_node")
        node = int(text) if text.isdigit() and int(text) in machine.numa else -1
        cpus = machine.cpus if node < 0 else _cpu_list(path / "local_cpulist") & machine.cpus
        gpus[path.name] = Gpu(path.name, node, cpus)
    return gpus


def _read(path: Path) -> str:
    with suppress(OSError, ValueError):
        return path.read_text().strip()
    return ""


def _cpu_list(path: Path) -> frozenset[int]:
    with suppress(ValueError):
        return parse_ranges(_read(path), str(path))
    return frozenset()


def _list(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []
