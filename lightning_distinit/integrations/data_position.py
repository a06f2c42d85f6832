"""Lets a run that resumes in mid-epoch go on with the samples that it had not seen."""

import logging
import os
from collections.abc import Iterator, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_log = logging.getLogger("lightning_distinit")
_KEY = "data_position"
_REPEATABLE = (DistributedSampler, SequentialSampler)


def _order() -> dict[str, Any]:
    """What the order of the samples depends on, besides the epoch."""
    return {"world size": dist.get_world_size(), "seed": int(os.environ.get("PL_GLOBAL_SEED", 0))}


def _loader_states(checkpoint: dict[str, Any]) -> dict[str, Any]:
    states: dict[str, Any] = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return states


def shape_of(loader: Any) -> list[int] | None:
    """How a loader cuts its samples into batches, if we can tell."""
    batch_sampler = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batch_sampler) is not BatchSampler or type(batch_sampler.sampler) not in _REPEATABLE:
        return None
    return [len(cast(Sized, batch_sampler.sampler)), batch_sampler.batch_size]


def record(checkpoint: dict[str, Any], trainer: "Trainer", shapes: list[list[int]], *, is_stop: bool) -> None:
    """Add plain data that Lightning ignores. By itself it keeps only rank 0's stateful loaders."""
    if "optimizer_states" not in checkpoint:  # Weights only.
        return
    checkpoint[_KEY] = {"order": _order(), "shapes": shapes, "should_stop": is_stop and trainer.should_stop}
    if is_stop and (own := _loader_states(checkpoint).get("combined_loader")):
        checkpoint[_KEY]["loaders"] = [None] * dist.get_world_size()
        dist.all_gather_object(checkpoint[_KEY]["loaders"], own)


class Resumption:
    """From loading a checkpoint until the interrupted epoch has begun again."""

    def __init__(self, trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
        self._trainer = trainer
        position = checkpoint.get(_KEY, {})
        self._changed = [
            name for name, value in position.get("order", {}).items() if _order().get(name) != value
        ]
        if "loaders" in position and not self._changed:
            _loader_states(checkpoint)["combined_loader"] = position["loaders"][trainer.global_rank]
        self._shapes = position.get("shapes")
        trainer.should_stop |= position.get("should_stop", False)  # Early stopping had already decided.
        self._swapped: list[tuple[BatchSampler, Any]] = []

    def prepare(self, loader: Any) -> None:
        loop: Any = self._trainer.fit_loop
        epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
        is_mid_epoch = epochs.current.started > epochs.current.processed
        # Lightning starts the loader's workers before it tells the sampler the epoch.
        is_over = (
            is_mid_epoch and batches.is_last_batch and batches.current.completed < batches.current.processed
        )
        for sampler in (
            getattr(loader, "sampler", None),
            getattr(getattr(loader, "batch_sampler", None), "sampler", None),
        ):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(epochs.current.processed + is_over)
        if is_mid_epoch and batches.current.processed and not batches.is_last_batch:
            problem = self._skip(loader, batches.current.processed)
            if problem and self._trainer.is_global_zero:
                _log.warning(
                    "lightning-distinit: This epoch can't go on with just its unseen samples: %s.",
                    problem,
                )

    def finish(self) -> None:
        for batch_sampler, sampler in self._swapped:
            batch_sampler.sampler = sampler

    def _skip(self, loader: Any, batches: int) -> str | None:
        if self._changed:
            return f"the {' and the '.join(self._changed)} changed since the checkpoint"
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            try:
                len(loader)
            except (TypeError, NotImplementedError):
                return "Lightning reads one batch ahead in a loader with no length, and that batch is lost"
            return None
        if (shape := shape_of(loader)) is None:
            return "its loader has neither the default sampler nor a state_dict, so it starts over"
        if self._shapes is not None and shape not in self._shapes:
            return "the batch size or the number of samples changed since the checkpoint"
        batch_sampler = loader.batch_sampler
        self._swapped.append((batch_sampler, batch_sampler.sampler))
        # A shorter loader in a CombinedLoader has gone round more than once.
        seen = batches % max(1, len(batch_sampler)) * batch_sampler.batch_size
        batch_sampler.sampler = _Skipping(batch_sampler.sampler, seen)
        return None


class _Skipping:
    """A sampler that leaves out the first indices, once. It keeps its length, as Lightning counts them."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[int]:
        count, self._count = self._count, 0  # A generator, so an iterator that is never used doesn't count.
        yield from islice(self._sampler, count, None)

    def __len__(self) -> int:
        return len(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
