"""Identifies the GPU behind a CUDA index. Indices differ between processes, and between CUDA and NVML."""

import torch

from lightning_distinit.gpu import hip, nvml


def identify(index: int) -> tuple[str, str]:
    """Return a name that all processes agree on and the PCI id ("" if unknown), without a CUDA context."""
    properties = torch.cuda.get_device_properties(index)
    uuid = str(getattr(properties, "uuid", ""))
    parts = [getattr(properties, f"pci_{part}_id", -1) for part in ("domain", "bus", "device")]
    if -1 in parts:
        pci = (hip.pci_id(index) if torch.version.hip else nvml.pci_id(uuid)) or ""
    else:
        pci = "{:04x}:{:02x}:{:02x}.0".format(*parts)
    # Slices of one GPU share its PCI id, and some drivers give every GPU the same UUID.
    return f"{uuid} {pci}".strip() or f"cuda:{index}", pci


def visible_pci_ids() -> set[str]:
    """The PCI ids of all GPUs that this process sees, as far as they are known."""
    return {identify(index)[1] for index in range(torch.cuda.device_count())} - {""}
