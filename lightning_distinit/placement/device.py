"""``Device``, which describes a GPU and the CPUs next to it."""

from dataclasses import dataclass, field

import torch

from lightning_distinit.gpu.identity import identify
from lightning_distinit.integers import check_index
from lightning_distinit.placement.discovery import discover


@dataclass(frozen=True)
class Device:
    """The GPU that this process calls ``cuda:index``. Creating one starts CUDA, but makes no context."""

    index: int
    name: str = field(init=False)
    uuid: str | None = field(init=False)
    """The UUID as ``nvidia-smi -L`` writes it."""
    pci_id: str | None = field(init=False)
    """The PCI id as sysfs writes it. A MIG slice has its parent's."""
    numa_node: int | None = field(init=False)
    """``None`` if the GPU is equally near to every CPU, or its place is unknown."""
    cpus: frozenset[int] = field(init=False)
    """The CPUs next to it, whether or not this process may use them. All CPUs if it has no NUMA node."""

    def __post_init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"Device({self.index!r}) needs a GPU, but torch {torch.__version__} finds none. Check"
                " CUDA_VISIBLE_DEVICES and that torch was built with CUDA, or ask torch.cuda.is_available()"
                " first."
            )
        count = torch.cuda.device_count()
        index = check_index("index", self.index, count, f"among the {count} that CUDA shows this process")
        properties = torch.cuda.get_device_properties(index)
        _, pci = identify(index)
        machine = discover(gpus=[pci] if pci else ())
        gpu = machine.gpu(pci)
        uuid = str(getattr(properties, "uuid", ""))
        if uuid and torch.version.hip is None:
            uuid = ("MIG-" if " MIG " in properties.name else "GPU-") + uuid
        found = {
            "index": index,
            "name": properties.name,
            "uuid": uuid or None,
            "pci_id": pci or None,
            "numa_node": gpu.numa if gpu and gpu.numa >= 0 else None,
            "cpus": machine.local_cpus(gpu),
        }
        for name, value in found.items():
            object.__setattr__(self, name, value)
