"""What must be the same on all ranks about a loader that deals one data set out to them."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
)

from lightning_distinit.compat import lightning_samplers
from lightning_distinit.consistency.exchange import digest

_MOST_PARTS, _INDICES, _LONGEST_ORDER = 256, 1024, 2_000_000
_KNOWN_PACKAGES = ("torch", "lightning", "lightning_fabric", "pytorch_lightning")


def of_loader(loader: Any, name: str, shares: int) -> dict[str, object]:
    """Empty unless the loader takes one of ``shares`` parts of its data set. It loads no sample."""
    sampler, batches = distributed_sampler(loader, shares), getattr(loader, "batch_sampler", None)
    is_accelerates = type(batches).__name__ == "BatchSamplerShard"
    if sampler is None and not (is_accelerates and getattr(batches, "num_processes", 1) == shares > 1):
        return {}
    facts: dict[str, object] = {f"{name}:length": len((loader if sampler is None else sampler).dataset)}
    splits = [
        one for one in parts_of(loader.dataset, sampler) if isinstance(one, Subset | SubsetRandomSampler)
    ]
    if splits:
        facts[f"{name}:split"] = digest(repr([_sample(one.indices) for one in splits]))
    if sampler is not None and sampler.shuffle:
        facts[f"{name}:seed"] = int(sampler.seed)
    return facts


def of_order(loader: Any, name: str) -> dict[str, object]:
    """What a sampler has drawn for Lightning to deal out.

    Draws with replacement may well differ, so the fact is named for its indices, whatever their order.
    """
    drawn = lightning_samplers.drawn_indices(loader)
    if not 0 < len(drawn) <= _LONGEST_ORDER:
        return {}
    return {f"{name}:order {sum(map(hash, zip(drawn)))}": digest(repr(_sample(drawn)))}


def distributed_sampler(loader: Any, shares: int) -> Any:
    """The loader's, if it is known to split the data that way. A subclass of the user's may do otherwise."""
    batches = getattr(loader, "batch_sampler", None)
    for one in (getattr(batches, "sampler", None), getattr(loader, "sampler", None)):
        if isinstance(one, DistributedSampler) and one.num_replicas == shares > 1:
            return one if _is_known(one) else None
    return None


def chooser_of_order(loader: Any) -> object:
    """The iterable data set or the user's sampler, if it may itself pick this rank's share of the data."""
    if isinstance(dataset := getattr(loader, "dataset", loader), IterableDataset):
        return dataset
    batches = getattr(loader, "batch_sampler", None)
    samplers = [getattr(batches, "sampler", None), getattr(loader, "sampler", None), batches]
    if any(isinstance(one, DistributedSampler) and _is_known(one) for one in samplers):
        return None
    return next((one for one in samplers if one is not None and not _is_known(one)), None)


def _is_known(sampler: Any) -> bool:
    """Whether torch or Lightning has written it, or it is a plain sequence."""
    module = getattr(getattr(type(sampler), "__iter__", None), "__module__", "torch")
    return module.partition(".")[0] in _KNOWN_PACKAGES


def parts_of(*owners: object) -> Iterator[object]:
    """These data sets and samplers, and those that they wrap."""
    queue, seen = deque(owners), set[int]()
    while queue and len(seen) < _MOST_PARTS:
        if id(part := queue.popleft()) in seen:
            continue
        seen.add(id(part))
        yield part
        for value in getattr(part, "__dict__", {}).values():
            children = value[:_MOST_PARTS] if type(value) in (list, tuple) else [value]
            queue += [one for one in children if issubclass(type(one), Dataset | Sampler)]


def _sample(indices: Any) -> list[int]:
    return [int(one) for one in indices[:: len(indices) // _INDICES + 1]]
