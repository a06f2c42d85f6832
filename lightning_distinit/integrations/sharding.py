"""Finds launches in which a sharded strategy would use the wrong GPUs, because of those that a rank sees."""

from typing import Any

import torch

from lightning_distinit.compat import lightning_group
from lightning_distinit.integrations import packages

_SHOW_ALL_GPUS = (
    "Let every rank see exactly the GPUs that the job uses on its node: under Slurm, replace --gpus-per-task"
    " and --gpu-bind with --gpus-per-node; elsewhere, list them in CUDA_VISIBLE_DEVICES."
)


def problem_of(strategy: Any, device: torch.device) -> str | None:
    """Why the strategy can't work in a rank that has this device, with the fix."""
    if device.type != "cuda":
        return None
    package = packages.package_of(type(strategy))
    if isinstance(strategy, package.load("strategies", "DeepSpeedStrategy")):
        return deepspeed_problem(strategy.local_rank, device)
    if isinstance(strategy, package.load("strategies", "FSDPStrategy")):
        arguments, name = lightning_group.fsdp_arguments(strategy), strategy.sharding_strategy.name
        has_groups = arguments is None or any(
            arguments.get(key) is not None for key in ("process_group", "device_mesh")
        )
        if "HYBRID" in name and not has_groups:
            return _hybrid_problem(name, strategy.world_size, torch.cuda.device_count())
    return None


def deepspeed_problem(local_rank: int, device: torch.device) -> str | None:
    if device.index == local_rank:
        return None
    return (
        f"DeepSpeed takes the local rank for the GPU's index, and so would use cuda:{local_rank}, but this"
        f" rank's GPU is {device}. {_SHOW_ALL_GPUS}"
    )


def _hybrid_problem(name: str, world_size: int, visible: int) -> str | None:
    """FSDP shards within groups of ``visible`` ranks. Any size above 1 that divides the world works."""
    if world_size == 1 or (visible > 1 and world_size % visible == 0):
        return None
    if visible == 1:  # FSDP then falls back to NO_SHARD within that group, and drops the outer one.
        outcome = "With 1, it would neither shard the model nor average the gradients."
    else:
        outcome = f"{world_size} ranks can't form groups of {visible}."
    return (
        f"sharding_strategy={name!r} shards over as many ranks as a rank sees GPUs. {outcome}"
        f" {_SHOW_ALL_GPUS} Or pass device_mesh=(replicas, shards), or use 'FULL_SHARD'."
    )
