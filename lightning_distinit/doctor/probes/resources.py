"""Reads torch's versions, and the device, CPUs and memory nodes that this rank was given."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_distinit.doctor.probes import host
from lightning_distinit.gpu import identity, nvml
from lightning_distinit.placement.advice import UNKNOWN_GPUS
from lightning_distinit.placement.discovery import discover
from lightning_distinit.placement.machine_file import to_json
from lightning_distinit.ranges import format_ranges, parse_ranges
from lightning_distinit.session import Session


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__), "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    with suppress(AttributeError, RuntimeError):  # A build without NCCL.
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    return {name: version for name, version in found.items() if version}


def unusable_gpus() -> int:
    is_hidden = not re.match("[0-9]|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    return 0 if is_hidden or torch.cuda.is_available() else len(nvml.local_cpus(1))


def describe(session: Session) -> dict[str, Any]:
    launch, report, device = session.launch, session.report, session.device
    assert launch is not None and report is not None and device is not None
    name, pci = identity.identify(device.index) if device.type == "cuda" else ("", None)
    allowed, cpus = session.binding.allowed_cpus(), parse_ranges(report.cpus, "CPUs")
    machine = discover(allowed, {pci} if pci else ())
    gpu = machine.gpu(pci)
    has_far_cpus = len(machine.nodes_of(machine.cpus)) > 1
    return {
        "local_rank": launch.local_rank,
        "node_rank": launch.node_rank,
        "num_nodes": launch.num_nodes,
        "port": launch.main_port,
        "has_arrived": True,
        "notices": [notice for notice in report.notices if has_far_cpus or notice != UNKNOWN_GPUS],
        "device": str(device),
        "model": host.processor() if pci is None else torch.cuda.get_device_properties(device.index).name,
        "gpu": name,
        "gpu_pci": pci,
        "machine": "" if launch.local_rank else to_json(replace(machine, name="", source="")),
        "allowed": format_ranges(allowed),
        "cpus": report.cpus,
        "cores": format_ranges(machine.layout[core].cpus[0] for core in machine.cores_of(cpus)),
        "gpu_cpus": format_ranges(machine.local_cpus(gpu)) if gpu else "",
        "loader_cores": len(machine.cores_of(session.binding.worker_cpus() or cpus)) or None,
        "is_hybrid": bool(machine.efficiency) or not cpus,  # Off Linux we can't tell, so assume it is.
        "numa": list(report.numa),
        "threads": report.threads,
    }
