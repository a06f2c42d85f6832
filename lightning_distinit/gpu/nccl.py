"""Knows how NCCL behaves, and explains its errors."""

import os

import torch.distributed as dist

_HIDDEN_GPUS = (
    "Slurm hid this node's other GPUs from this rank, and NCCL often can't reach a GPU that it can't see."
    " Add --gpu-bind=none to srun, or ask for GPUs with --gpus-per-node."
)


def is_in_use() -> bool:
    """Whether there is a default group that uses NCCL."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


def destroy_waits_for_peers() -> bool:
    """NCCL's destroy ends only when the node's other ranks call it too, and they may have work left."""
    return is_in_use() and dist.get_world_size() > 1 and os.environ.get("LOCAL_WORLD_SIZE") != "1"


def explain_hidden_gpus(error: BaseException) -> None:
    """Add the likely cause to an error of NCCL's, where it will be printed."""
    text = error.args[0] if error.args else None
    if isinstance(text, str) and "nccl" in text.lower() and _HIDDEN_GPUS not in text:
        error.args = (f"{text}\n{_HIDDEN_GPUS}", *error.args[1:])
