"""Finds the devices that a process group's backends work with."""

import threading

import torch
import torch.distributed as dist

from lightning_distinit import session


def bound_device() -> torch.device | None:
    """The ``device_id`` that the default group was made with, if any."""
    return getattr(dist.group.WORLD, "bound_device_id", None)


def group_device() -> torch.device | None:
    """This rank's GPU in the default group, if torch or the session knows it."""
    group = dist.group.WORLD
    return None if group is None else bound_device() or session.current().group_devices.get(group)


def current_gpu() -> torch.device:
    """The GPU that this thread means. A new thread starts on ``cuda:0``, which may be another rank's."""
    index, own = torch.cuda.current_device(), group_device() or session.current().device
    if (
        index == 0
        and own
        and own.type == "cuda"
        and threading.current_thread() is not threading.main_thread()
    ):
        return own
    return torch.device("cuda", index)


def supports(device: torch.device) -> bool:
    """Whether the default group has a backend for this kind of device."""
    return device.type in _backends(None)


def message_device(group: dist.ProcessGroup | None) -> torch.device:
    """The device for the group's messages. The CPU is preferred, because it doesn't wait for the GPU."""
    kinds = _backends(group)
    if "cpu" in kinds:
        return torch.device("cpu")
    kind = next(iter(kinds))
    if device := group_device():
        return device
    return (
        current_gpu()
        if kind == "cuda"
        else torch.device(kind, torch.get_device_module(kind).current_device())
    )


def mesh_device_type() -> str:
    if device := group_device():
        return device.type
    backends = _backends(None)
    # Gloo and MPI list CUDA too, wherever the job runs.
    own = (kind for kind, backend in backends.items() if backend != backends.get("cpu"))
    return next((kind for kind in own if torch.get_device_module(kind).is_available()), "cpu")


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The group's backend for each device type. torch writes them as ``cpu:gloo,cuda:nccl``."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {kind: backend for kind, _, backend in pairs}
