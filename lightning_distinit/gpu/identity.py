"""Identifies the GPU behind a CUDA index. Indices differ between processes, and between CUDA and NVML."""

import torch

from lightning_distinit.gpu.nvml import pci_id


def identify(index: int) -> tuple[str, str]:
    """Return a name that all processes agree on and the PCI id ("" if unknown), without a CUDA context."""
    properties = torch.cuda.get_device_properties(index)
    uuid = str(getattr(properties, "uuid", ""))
    parts = [getattr(properties, f"pci_{part}_id", -1) for part in ("domain", "bus", "device")]
    pci = (pci_id(uuid) or "") if -1 in parts else "{:04x}:{:02x}:{:02x}.0".format(*parts)
    # Slices of one GPU share its PCI id, and some drivers give every GPU the same UUID.
    return f"{uuid} {pci}".strip() or f"cuda:{index}", pci
