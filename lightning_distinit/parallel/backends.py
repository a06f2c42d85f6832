"""Finds the devices that a process group's backends work with."""

import torch
import torch.distributed as dist


def bound_device() -> torch.device | None:
    """The device that the default group was made with."""
    return getattr(dist.group.WORLD, "bound_device_id", None)


def message_device(group: dist.ProcessGroup | None) -> torch.device:
    """The device for the group's messages. The CPU is preferred, because it doesn't wait for the GPU."""
    kinds = _backends(group)
    if "cpu" in kinds:
        return torch.device("cpu")
    kind = next(iter(kinds))
    return bound_device() or torch.device(kind, torch.get_device_module(kind).current_device())


def mesh_device_type() -> str:
    if device := bound_device():
        return device.type
    backends = _backends(None)
    # Gloo and MPI list CUDA too, wherever the job runs.
    own = (kind for kind, backend in backends.items() if backend != backends.get("cpu"))
    return next((kind for kind in own if torch.get_device_module(kind).is_available()), "cpu")


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The group's backend for each device type. torch writes them as ``cpu:gloo,cuda:nccl``."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {kind: backend for kind, _, backend in pairs}
