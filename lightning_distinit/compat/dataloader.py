"""torch's DataLoader with its iterators and workers, and torchdata's subclass of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler, _utils

from lightning_distinit.compat.patching import patch


def after_worker_signal_handlers(undo: ExitStack, action: Callable[[], None]) -> None:
    """In a worker that is starting, call ``action`` as soon as torch has set its own signal handlers.

    ``worker_init_fn`` comes too late: a signal before it would kill the worker.
    """
    handling: Any = getattr(_utils, "signal_handling", None)
    original = getattr(handling, "_set_worker_signal_handlers", None)
    if original is None:
        action()
        return

    def set_both() -> None:
        original()
        action()

    patch(undo, handling, "_set_worker_signal_handlers", set_both)


def is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_map_style(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_plain(loader: object) -> bool:
    """Whether torch's own iterator runs it, so that we know how it uses its sampler and workers."""
    return _iterators_module(loader) == DataLoader.__module__


def is_torchdata(loader: object) -> bool:
    return _iterators_module(loader).startswith("torchdata.")


def has_known_workers(loader: object) -> bool:
    return is_plain(loader) or is_torchdata(loader)


def state_lacks_order(loader: Any) -> bool:
    """Whether it is torchdata's loader with a sampler that has no state, and may be random.

    On resuming, torchdata would draw a new order from such a sampler, and skip the start of that.
    """
    if not (is_torchdata(loader) and is_map_style(loader)):
        return False
    sampler = index_sampler_of(loader)
    if type(sampler).__module__.startswith("torchdata."):  # Its BatchSampler keeps the sampler's state.
        sampler = getattr(sampler, "sampler", sampler)
    is_known = type(sampler) in (DistributedSampler, SequentialSampler)
    return not (is_known or is_stateful(sampler) or type(sampler).__module__.startswith("torchdata."))


def resumes_at_next_batch(loader: Any) -> bool:
    """Whether a resumed worker's first work is the next batch. torchdata may first redo earlier ones."""
    return is_map_style(loader) and getattr(loader, "snapshot_every_n_steps", 1) == 1


def index_sampler_of(loader: Any) -> Any:
    return loader._index_sampler


def iterate(loader: Any, index_sampler: object | None, workers: Any | None) -> Iterator[Any]:
    """``iter(loader)``, with another sampler, and with the two functions that ``workers`` has for workers.

    An iterator takes these from its loader when it is made, so the loader is changed only for that moment.
    """
    replaced: dict[str, object] = {}
    if index_sampler is not None:
        replaced["sampler" if loader.batch_sampler is None else "batch_sampler"] = index_sampler
    if workers is not None:
        replaced |= {"worker_init_fn": workers.worker_init_fn, "collate_fn": workers.collate_fn}
    attributes = vars(loader) if replaced else {}  # DataLoader refuses to have a sampler assigned.
    own = {name: attributes[name] for name in replaced if name in attributes}
    attributes.update({name: replaced[name] for name in own})
    try:
        batches: Iterator[Any] = iter(loader)
        return batches
    finally:
        attributes.update(own)


def use_own_sampler(loader: Any) -> None:
    """For later epochs of persistent workers that were started with another."""
    loader._iterator._index_sampler = index_sampler_of(loader)


def start_prefetching(iterator: Any, first_worker: int) -> None:
    """Give work to the workers of an iterator whose sampler was empty at first."""
    for _ in range(first_worker):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


def has_persistent_workers(loader: Any) -> bool:
    """torchdata keeps its iterator even if there are none."""
    return (
        bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None
    )


def drop_persistent_workers(loader: Any) -> None:
    if has_known_workers(loader) and has_persistent_workers(loader):
        loader._iterator._shutdown_workers()
        loader._iterator = None


def _iterators_module(loader: object) -> str:
    """The module whose code makes this DataLoader's iterators, if one module has all of it."""
    if not isinstance(loader, DataLoader):
        return ""
    modules = {getattr(type(loader), name).__module__ for name in ("__iter__", "_get_iterator")}
    return modules.pop() if len(modules) == 1 else ""
