"""Fixtures for real cores and for a fake NVML."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from lightning_distinit.placement.discovery import discover
from tests.support import processes
from tests.support.scripts import python


@pytest.fixture
def two_cores():
    """Two CPUs that this process may use, on different physical cores."""
    allowed = frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else ())
    cpus = [min(core & allowed) for core in discover(allowed, ()).cores if core & allowed]
    if len(cpus) < 2:
        pytest.skip("needs two cores on Linux")
    return cpus[:2]


def on_two_cores(script, a, b):
    os.sched_setaffinity(0, {a, b})
    script(a, b, frozenset({a, b}))


@pytest.fixture
def run(two_cores, monkeypatch):
    """Runs ``script(a, b, both)`` in a process that may use two cores."""
    for name in [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "KMP_"))]:
        monkeypatch.delenv(name)

    def run(script, **variables):
        finished = processes.run(python(on_two_cores, script, *two_cores), variables)
        assert finished.status == 0, finished.output

    return run


@pytest.fixture
def nvml(monkeypatch):
    """NVIDIA's library, answering for the devices that a test adds. Until then there is no driver."""
    devices, sessions = [], []

    def fail(code):
        raise pynvml.NVMLError(code)

    def affinity(device, words):
        if device.cpus is None:
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        mask = sum(1 << cpu for cpu in device.cpus)
        return [mask >> 64 * word & (2**64 - 1) for word in range(words)]

    def by_uuid(uuid):
        known = {device.uuid: device for device in devices}
        known |= {name: SimpleNamespace(parent=device) for device in devices for name in device.slices}
        return known.get(uuid) or fail(pynvml.NVML_ERROR_NOT_FOUND)

    def pci_info(device):
        return device if device in devices else fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)

    calls = {
        "nvmlInit": lambda: sessions.append(1) if devices else fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        "nvmlShutdown": sessions.pop,
        "nvmlDeviceGetCount": lambda: len(devices),
        "nvmlDeviceGetHandleByIndex": devices.__getitem__,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda handle: handle.parent,
        "nvmlDeviceGetPciInfo": pci_info,
        "nvmlDeviceGetCpuAffinity": affinity,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)

    def add(bus_id, cpus=None, uuid="", slices=()):
        devices.append(SimpleNamespace(busId=bus_id, cpus=cpus, uuid=uuid, slices=slices))

    yield add
    assert not sessions, "NVML was left open"
