"""The checkpoint's key ``data_position``, in each of its versions. docs/internals.md describes them."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from lightning_distinit.compat import dataloader
from lightning_distinit.resume.loaders import Method, Position, method_for, sizes_of

KEY, VERSION = "data_position", 2


@dataclass
class Record:
    """Plain data that Lightning ignores. The defaults stand for a checkpoint that doesn't have the key."""

    version: int = 1
    order: dict[str, int] = field(default_factory=dict)
    """What the order of the samples depends on, besides the epoch."""
    shapes: list[list[int]] | None = None
    should_stop: bool = False
    loaders: list[list[Any]] = field(default_factory=list)
    """Only in version 1: each rank's stateful loaders."""

    point: str | None = None
    """Where in the loop it was saved, if it can go on from there exactly."""
    pending: list[str] = field(default_factory=list)
    saved_steps: dict[str, list[Any]] = field(default_factory=dict)
    reload_epoch: float | None = None
    gradient_order: list[int] | None = None
    problems: list[str] = field(default_factory=list)
    ranks: list[torch.Tensor | None] = field(default_factory=list)
    """Each rank's packed state."""

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "Record":
        saved = checkpoint.get(KEY, {})
        if saved.get("version", 1) > VERSION:
            return cls(version=saved["version"])
        return cls(**{one.name: saved[one.name] for one in fields(cls) if one.name in saved})

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {name: value for name, value in vars(self).items() if name != "loaders"}

    def changes(self, world_size: int) -> list[str]:
        now = order_now(world_size)
        return [name for name, value in self.order.items() if now.get(name) != value]


def order_now(world_size: int) -> dict[str, int]:
    return {"world size": world_size, "seed": int(os.environ.get("PL_GLOBAL_SEED", 0))}


def shape_of(loader: Any) -> list[int] | None:
    """How a loader cuts its samples into batches, if its order depends on the seed and the epoch alone."""
    batches = loader.batch_sampler if dataloader.is_plain(loader) else None
    if type(batches) is not BatchSampler or type(batches.sampler) not in (
        DistributedSampler,
        SequentialSampler,
    ):
        return None
    return [len(batches.sampler), batches.batch_size]  # type: ignore[arg-type]


def inferred_position(
    loader: Any, batches: int, shapes: list[list[int]] | None, *, is_cycling: bool
) -> tuple[Position, str | None]:
    """A loader's position after ``batches`` steps, for a rank that saved none, and why that may be wrong."""
    start, length = Position(method_for(loader).value), sizes_of(loader)[0]
    if start.method == Method.OWN_STATE:
        is_ahead = length is None
        return start, "Lightning reads one batch ahead in a loader with no length" if is_ahead else None
    if (shape := shape_of(loader)) is None or not length:
        return start, "its loader has neither the default sampler nor a state_dict"
    if shapes is not None and shape not in shapes:
        return start, "the batch size or the number of samples changed since the checkpoint"
    return Position(start.method, batches % length if is_cycling else min(batches, length)), None
