"""What a module has logged and where, read without the collectives of ``trainer.callback_metrics``."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_distinit.compat import library_frames
from lightning_distinit.compat.patching import patch_method

#: The name that Lightning gives the barrier between restoring a checkpoint and running the loop.
BARRIER_BEFORE_LOOP = "run-stage"


def before_epoch_reductions(undo: ExitStack, trainer: Any, action: Callable[[bool], None]) -> None:
    """Call ``action(False)`` after a loader's last batch, and ``action(True)`` after the epoch's hooks.

    Lightning then reduces what has been logged there. No public hook runs before the first of these.
    """
    connector = getattr(trainer, "_logger_connector", None)

    def call(original: Callable[[], None], is_after_hooks: bool) -> None:
        action(is_after_hooks)
        original()

    for name, is_after_hooks in (("epoch_end_reached", False), ("on_epoch_end", True)):
        if original := getattr(connector, name, None):
            patch_method(undo, connector, name, partial(call, original, is_after_hooks))


def synced_names(trainer: Any, *, from_epoch_hooks: bool = False) -> dict[str, list[str]]:
    """Those that all ranks reduce together, in that order: at each step, and at the end of the epoch."""
    names: dict[str, list[str]] = {"on_step": [], "on_epoch": []}
    for _, entry in trainer._results.valid_items():
        meta, sync = entry.meta, entry.meta.sync
        is_among_all = sync.should and not sync.rank_zero_only and sync.group in (None, dist.group.WORLD)
        if entry.is_tensor and is_among_all and meta.fx.endswith("_epoch_end") == from_epoch_hooks:
            for when in filter(partial(getattr, meta), names):
                names[when].append(str(meta.name))
    return names


def loader_index(trainer: Any) -> int | None:
    index: int | None = trainer._results.dataloader_idx
    return index


def latest_value(trainer: Any, name: str) -> Any:
    """As a callback has last seen it, or ``None``."""
    return trainer._logger_connector._callback_metrics.get(name)


def synced_metrics(trainer: Any) -> tuple[str, ...]:
    """The names that this rank has logged with ``sync_dist=True``, in any loop. Any thread may ask."""
    with suppress(AttributeError):
        batches = trainer.fit_loop.epoch_loop
        loops = (batches, batches.val_loop, trainer.validate_loop, trainer.test_loop)
        entries = [entry for loop in loops for entry in list(loop._results.values())]
        return tuple(sorted({str(entry.meta.name) for entry in entries if entry.meta.sync.should}))
    return ()


def metric_being_synced(frames: Iterable[FrameType]) -> str:
    """Its name, from a stack that begins with the outermost frame."""
    for frame in frames:
        call = library_frames.hidden_collective(frame.f_code.co_filename, frame.f_code.co_name)
        with suppress(AttributeError, KeyError):
            if call == library_frames.SYNC_DIST:
                return str(frame.f_locals["self"].meta.name)
            if call == library_frames.METRIC:
                return type(frame.f_locals["self"]).__name__
    return ""


def folders_of(logger: Any) -> dict[str, str]:
    """As far as the logger knows them. Asked for its version, it might choose one or call a server."""
    found, known = {"save_dir": logger.save_dir}, vars(logger)
    if found["save_dir"] and isinstance(known.get("_name"), str):
        found["folder"] = f"{found['save_dir']}/{known['_name']}"
    # A number may be the next free one, which only rank 0 takes. Another job then fills that of another rank.
    if isinstance(known.get("_version"), str):
        found["log_dir"] = logger.log_dir
    return found
